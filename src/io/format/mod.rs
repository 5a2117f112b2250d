//! Readers for the three file formats. They read headers only: a tensor comes back as a reference.

mod choose;
pub mod config;
pub mod gguf;
mod mxfp4;
#[cfg(feature = "npy")]
pub mod npy;
pub mod onnx;
pub mod safetensors;

use std::collections::HashMap;
use std::rc::Rc;

pub use choose::{mmproj_path, mtp_path};
use lanecast_base::{Code, Error, Reporter, Result, bail, ensure, parts};

use crate::source::{File, Location};
use crate::weight::Weight;

#[derive(Clone)]
pub struct TensorInfo {
    /// Outermost axis first.
    pub shape: Vec<u64>,
    /// A tensor in a format that we cannot decode is an error only if the model uses it.
    pub weight: Result<Weight>,
    /// Its elements if they are I32 or I64, which are no weights but may be a table.
    pub integers: Option<Weight>,
}

/// Of one model. With the other limits of docs/loading.md, they keep a damaged file from exhausting memory.
const MAX_TENSORS: u64 = 1 << 18;
const MAX_FILES: usize = 1024;

pub type Tensors = HashMap<String, TensorInfo>;

pub enum Content {
    Gguf(gguf::Gguf),
    Safetensors(Tensors),
    Onnx(Rc<onnx::OnnxHeader>),
}

/// A model's main file.
pub struct ModelFile {
    pub path: String,
    pub content: Content,
}

impl ModelFile {
    /// The `config.json` beside it, or null.
    pub async fn config(&self, location: &Location) -> Result<serde_json::Value> {
        location.companion_json(&self.path, "config.json").await
    }
}

/// Finds the model at `location` and reads its header. `is_known` judges a `config.json`.
pub async fn open(
    location: &Location,
    is_known: fn(&serde_json::Value) -> bool,
    reporter: &Reporter,
) -> Result<ModelFile> {
    let choice = choose::model(location, is_known).await?;
    let mut file = read(location, choice.path).await;
    // Only its header tells what a GGUF is for.
    if let (Ok(ModelFile { content: Content::Gguf(gguf), .. }), Some(precise)) = (&file, choice.precise)
        && is_embedder(gguf)
    {
        file = read(location, precise).await;
    }
    if let (Ok(file), true) = (&file, choice.has_rivals) {
        note_choice(location, &file.path, reporter);
    }
    file
}

/// As `open`, for a graph. A module that calls only this links no other reader.
pub async fn open_onnx(location: &Location, reporter: &Reporter) -> Result<Rc<onnx::OnnxHeader>> {
    let choose::ChosenModel { path, has_rivals, .. } = choose::model(location, |_| false).await?;
    let file = location.require(&path).await?;
    let is_onnx = matches!(identify(&file).await?, FileKind::Onnx);
    ensure!(
        is_onnx,
        UnsupportedArchitecture,
        "{path} is not ONNX, so it has no graph to run; use load from 'lanecast', or another command"
    );
    let header = onnx::read(file, &path).await?;
    if has_rivals {
        note_choice(location, &path, reporter);
    }
    Ok(header.into())
}

fn note_choice(location: &Location, path: &str, reporter: &Reporter) {
    reporter.note(format!("taking {path} from {}", location.name()));
}

fn is_embedder(gguf: &gguf::Gguf) -> bool {
    let architecture = gguf.metadata.text("general.architecture").ok().flatten().unwrap_or_default();
    let pooling = gguf.metadata.number(&format!("{architecture}.pooling_type")).ok().flatten();
    architecture.contains("bert") || pooling.is_some_and(|pooling| pooling > 0.0)
}

/// Whether the error says that a file is not what it should be.
pub fn is_damage(error: &Error) -> bool {
    matches!(error.code, Code::EmptyFile | Code::TruncatedFile | Code::UnknownFormat | Code::InvalidModel)
}

/// A damaged file leaves the cache, also where the load goes on without it.
pub async fn read(location: &Location, path: String) -> Result<ModelFile> {
    let file = read_header(location, path.clone()).await;
    if file.as_ref().is_err_and(is_damage) {
        location.forget_file(&path).await;
    }
    file
}

async fn read_header(location: &Location, mut path: String) -> Result<ModelFile> {
    // The only shard needs no index.
    if let Some(index) = safetensors::index_of_shard(&path).filter(|_| !path.ends_with("-of-00001.safetensors")) {
        // Some writers number the whole name, as in `model.safetensors-00001-of-00002.safetensors`.
        path = index.replace(".safetensors.safetensors.", ".safetensors.");
    }
    let (file, ()) = futures::future::join(location.require(&path), prefetch_reader(&path)).await;
    let file = file?;
    let content = match identify(&file).await? {
        FileKind::Gguf => Content::Gguf(parts::gguf(async || gguf::read_parts(location, &path).await).await?),
        FileKind::Safetensors => {
            Content::Safetensors(parts::safetensors(async || safetensors::read(file).await).await?)
        }
        FileKind::Index => {
            Content::Safetensors(parts::safetensors(async || safetensors::read_index(location, &path).await).await?)
        }
        FileKind::Onnx => Content::Onnx(parts::onnx(async || onnx::read(file, &path).await).await?.into()),
    };
    Ok(ModelFile { path, content })
}

/// Lets a page fetch a format's part while the file is opened. The name is only a guess, so a failure can wait.
async fn prefetch_reader(path: &str) {
    let nothing = async || Ok(());
    _ = match path.rsplit('.').next() {
        Some("gguf") => parts::gguf(nothing).await,
        Some("safetensors" | "json") => parts::safetensors(nothing).await,
        Some("onnx") => parts::onnx(nothing).await,
        _ => Ok(()),
    };
}

enum FileKind {
    Gguf,
    Safetensors,
    /// Of safetensors shards.
    Index,
    Onnx,
}

async fn identify(file: &Rc<dyn File>) -> Result<FileKind> {
    let name = file.name();
    ensure!(file.size() > 0, EmptyFile, "{name} is empty");
    Ok(match file.read(0, file.size().min(64) as usize).await?.as_slice() {
        start if start.iter().zip(b"GGUF").all(|(a, b)| a == b) => FileKind::Gguf,
        [_, _, _, _, 0, 0, 0, 0] | [_, _, _, _, 0, 0, 0, 0, b'{', ..] => FileKind::Safetensors,
        [b'{', ..] | [0xef, 0xbb, 0xbf, b'{', ..] | [0xff, 0xfe, b'{', ..] | [0xfe, 0xff, 0, b'{', ..] => {
            FileKind::Index
        }
        // Every ONNX writer starts with field 1, the IR version.
        [0x08, ..] => FileKind::Onnx,
        start if start.len() < 8 => bail!(TruncatedFile, "{name} is truncated: it has only {} bytes", start.len()),
        start => bail!(
            UnknownFormat,
            "{name} is not GGUF, safetensors or ONNX: it starts with \"{}\"",
            start[..start.len().min(16)].escape_ascii()
        ),
    })
}

/// Adds the tensors of one more file of a model.
fn join(tensors: &mut Tensors, more: impl IntoIterator<Item = (String, TensorInfo)>) -> Result<()> {
    for (name, tensor) in more {
        ensure!(!tensors.contains_key(&name), InvalidModel, "there are two tensors called {name}");
        ensure!((tensors.len() as u64) < MAX_TENSORS, InvalidModel, "there are more than {MAX_TENSORS} tensors");
        tensors.insert(name, tensor);
    }
    Ok(())
}

/// The stem, the number and the count of a name such as `model-00001-of-00002`.
fn numbered(name: &str) -> Option<(&str, usize, usize)> {
    let (rest, count) = name.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    Some((stem, number.parse().ok()?, count.parse().ok()?))
}
