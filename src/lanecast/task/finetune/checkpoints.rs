//! What a run needs to go on after it has been stopped. docs/adapters.md specifies the format.
//!
//! Users keep what is written here across releases: a change needs a new `VERSION`, and a reader for this one.

use std::rc::Rc;

use lanecast_base::{Reporter, Result, bail, ensure, error, sort};
use lanecast_io::source::{Store, TRAINING, crc32, digest};
use lanecast_models::adapter::{Adapter, Update};
use serde_json::{Value, json};

const VERSION: &str = "1";

/// After the name of a matrix: itself, and AdamW's two moments by torch's names.
const KINDS: [&str; 3] = ["", ".exp_avg", ".exp_avg_sq"];

/// All that changes during a run.
pub struct State {
    /// How many have been taken.
    pub step: usize,
    pub adapter: Adapter,
    pub moments: [Vec<f32>; 2],
}

/// The folder of one run. It has the latest checkpoint and the one before, should that turn out damaged.
pub struct Checkpoints {
    store: Rc<dyn Store>,
    /// With its `/`. `None` until the settings are known, if it is to be named after those.
    folder: Option<String>,
    /// All that the run's result depends on.
    settings: Value,
}

impl Checkpoints {
    /// In the store's own folder.
    pub fn in_folder(store: Rc<dyn Store>) -> Self {
        Self { store, folder: Some(String::new()), settings: Value::Null }
    }

    /// In the cache, where each run has a folder.
    pub fn in_cache(store: Rc<dyn Store>) -> Self {
        Self { store, folder: None, settings: Value::Null }
    }

    pub(super) fn of_run(self, settings: Value) -> Self {
        let folder = self.folder.unwrap_or_else(|| format!("{TRAINING}/{}/", digest(&settings.to_string())));
        Self { folder: Some(folder), settings, ..self }
    }

    fn folder(&self) -> &str {
        self.folder.as_deref().unwrap_or_default()
    }

    fn path(&self, step: usize) -> String {
        format!("{}checkpoint-{step}.safetensors", self.folder())
    }

    /// Those that have a checkpoint, the latest last.
    pub async fn steps(&self) -> Vec<usize> {
        let step = |name: String| name.strip_prefix("checkpoint-")?.strip_suffix(".safetensors")?.parse().ok();
        sort::distinct(
            self.store.list(self.folder().trim_end_matches('/')).await.into_iter().filter_map(|it| step(it.0)),
        )
    }

    pub(super) async fn save(&self, State { step, adapter, moments }: &State) -> Result<()> {
        let kinds = Vec::from_iter(KINDS.into_iter().zip([&adapter.values[..], &moments[0], &moments[1]]));
        let metadata = json!({"lanecast_checkpoint": VERSION, "settings": self.settings.to_string(), "crc32": BLANK});
        let mut file = adapter.to_safetensors(&kinds, metadata);
        let checksum = format!("{:08x}", crc32(split(&file).unwrap_or_default().1));
        let place = file.windows(BLANK.len()).position(|run| run == BLANK.as_bytes()).unwrap_or_default();
        file[place..][..BLANK.len()].copy_from_slice(checksum.as_bytes());
        self.store.put(&self.path(*step), &[&file]).await.map_err(|error| error.within("the checkpoint"))?;

        let mut others = self.steps().await;
        let before = others.iter().copied().filter(|other| other < step).max();
        others.retain(|&other| other != *step && Some(other) != before);
        for other in others {
            self.store.remove(&self.path(other)).await?;
        }
        Ok(())
    }

    /// Puts the latest checkpoint that is whole into `state`. False if there is none.
    pub(super) async fn restore(&self, state: &mut State, reporter: &Reporter) -> Result<bool> {
        for step in self.steps().await.into_iter().rev() {
            let path = self.path(step);
            match self.read(&self.store.get(&path).await.unwrap_or_default(), state).map_err(|it| it.within(&path))? {
                true => {
                    state.step = step;
                    return Ok(true);
                }
                false => reporter.warn(format!("{path} is damaged, so it is passed over")),
            }
        }
        Ok(false)
    }

    /// False if the file is damaged.
    fn read(&self, file: &[u8], State { adapter, moments: [means, squares], .. }: &mut State) -> Result<bool> {
        let Some((header, data)) = split(file) else { return Ok(false) };
        let Ok(header) = serde_json::from_slice::<Value>(header) else { return Ok(false) };
        let field = |name: &str| header["__metadata__"][name].as_str().unwrap_or_default();
        let version = field("lanecast_checkpoint");
        ensure!(version == VERSION, InvalidModel, "its version is {version:?}, and this lanecast reads {VERSION}");
        if field("crc32") != format!("{:08x}", crc32(data)) {
            return Ok(false);
        }
        let stored: Value = serde_json::from_str(field("settings")).unwrap_or_default();
        if let Some((key, own)) =
            self.settings.as_object().into_iter().flatten().find(|(key, own)| stored[key] != **own)
        {
            let values = if own.is_number() { format!(": {}, and not {own}", stored[key]) } else { String::new() };
            bail!(InvalidArgument, "it is of a run with another value of {key}{values}");
        }
        for matrix in adapter.updates.iter().flat_map(Update::peft_matrices) {
            for (kind, all) in KINDS.into_iter().zip([&mut adapter.values, &mut *means, &mut *squares]) {
                let name = matrix.name.clone() + kind;
                let start =
                    header[&name]["data_offsets"][0].as_u64().filter(|_| header[&name]["shape"] == json!(matrix.shape));
                let bytes = start.and_then(|start| data.get(start.try_into().ok()?..)?.get(..4 * matrix.places.len()));
                let bytes = bytes.ok_or_else(|| error!(InvalidModel, "it has no {name} of {:?}", matrix.shape))?;
                matrix
                    .places
                    .iter()
                    .zip(bytes.as_chunks().0)
                    .for_each(|(&at, value)| all[at] = f32::from_le_bytes(*value));
            }
        }
        Ok(true)
    }
}

/// Holds the place of the checksum, which is known only once the file has been laid out.
const BLANK: &str = "________";

/// The header of a safetensors file, and what follows it.
fn split(file: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = file.split_first_chunk()?;
    rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)
}
