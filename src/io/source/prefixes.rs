//! The layout of stored prefixes, the same on disk and in OPFS. docs/loading.md specifies it.
//!
//! Users keep what is written here across releases: a change of layout needs a new version in `ROOT`, and a migration.

use lanecast_base::{Result, ensure, error};
use serde::{Deserialize, Serialize};

use super::{Cache, digest};

pub const ROOT: &str = "prefixes/v1";

/// For each model. A server's clients cannot fill its disk without end.
pub const MAX_PREFIXES: usize = 64;

/// What a prefix's states were computed from.
#[derive(Clone, Serialize, Deserialize)]
pub struct PrefixAbout {
    /// A digest of the model's files and settings, and of the client.
    pub key: String,
    pub tokens: Vec<u32>,
    /// The position and a digest of each run of tokens that come from an image or a recording.
    pub attachments: Vec<(usize, String)>,
    /// The bytes of each state.
    pub sizes: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
struct ModelAbout {
    model: String,
}

/// One model's prefixes.
pub struct PrefixStore {
    cache: Cache,
    folder: String,
    model: String,
}

pub(super) fn folder_of(model: &str) -> String {
    format!("{ROOT}/{}", digest(model))
}

/// The folder of each prefix that a model's folder has.
pub(super) async fn folders_in(cache: &Cache, folder: &str) -> Vec<String> {
    let names = cache.list(folder).await.into_iter().filter(|(name, _)| name != "about" && !name.starts_with('.'));
    names.map(|(name, _)| format!("{folder}/{name}")).collect()
}

/// The name of each model that has a folder, with that. One whose `about` is lost goes by the folder's own name.
pub(super) async fn models(cache: &Cache) -> Vec<(String, String)> {
    let mut models = Vec::new();
    for folder in folders_in(cache, ROOT).await {
        let about: Option<ModelAbout> = cache.about(&folder).await;
        models.push((about.map_or(folder.clone(), |about| about.model), folder));
    }
    models
}

impl PrefixStore {
    pub fn new(cache: Cache, model: &str) -> Self {
        Self { cache, folder: folder_of(model), model: model.into() }
    }

    /// Their folders. What a folder's `about` says never changes.
    pub async fn list(&self) -> Vec<String> {
        folders_in(&self.cache, &self.folder).await
    }

    pub fn folder_for(&self, about: &PrefixAbout) -> String {
        format!("{}/{}", self.folder, digest(&serde_json::to_string(about).unwrap_or_default()))
    }

    /// `None` if it is damaged, or has not been written to its end.
    pub async fn about(&self, folder: &str) -> Option<PrefixAbout> {
        self.cache.about(folder).await.filter(|about| self.folder_for(about) == folder)
    }

    pub async fn state(&self, folder: &str, index: usize) -> Option<Vec<u8>> {
        self.cache.get(&format!("{folder}/{index}")).await
    }

    /// `state` gives each state's bytes by its index. A prefix that cannot be stored whole leaves nothing behind.
    pub async fn store(&self, about: &PrefixAbout, mut state: impl AsyncFnMut(usize) -> Result<Vec<u8>>) -> Result<()> {
        let folder = self.folder_for(about);
        let others = self.list().await.into_iter().filter(|other| *other != folder).count();
        ensure!(others < MAX_PREFIXES, Io, "the model has {MAX_PREFIXES} stored prefixes, which is the limit");
        let write = async {
            self.write_about(&self.folder, &ModelAbout { model: self.model.clone() }).await?;
            for index in 0..about.sizes.len() {
                self.cache.write(&format!("{folder}/{index}"), &state(index).await?).await?;
            }
            // Last, so that nobody takes a part for the whole.
            self.write_about(&folder, about).await
        };
        let written = write.await;
        if written.is_err() {
            self.remove(&folder).await;
        }
        written
    }

    pub async fn remove(&self, folder: &str) {
        _ = self.cache.remove(folder).await;
    }

    async fn write_about(&self, folder: &str, about: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(about).map_err(|cause| error!(Internal, "{cause}"))?;
        self.cache.write(&format!("{folder}/about"), &json).await
    }
}
