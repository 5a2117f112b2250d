//! Finds an adapter's files, wherever a model could be.

use lanecast_base::{Result, bail, ensure, sort};
use lanecast_io::format::gguf::Gguf;
use lanecast_io::format::{self, Content, Tensors};
use lanecast_io::source::{Location, has_tag};

use super::peft::{CONFIG_FILE, PeftConfig, WEIGHTS_FILE};
use super::{Adapter, gguf};
use crate::Linears;

/// Of one adapter in several precisions, best first.
const TAGS: [&str; 4] = ["F32", "F16", "BF16", "Q8_0"];

/// An adapter whose headers have been read, and which is of a kind that is supported.
pub struct AdapterFiles {
    pub location: Location,
    name: String,
    content: AdapterContent,
}

enum AdapterContent {
    Peft(Box<PeftConfig>, Tensors),
    Gguf(Gguf),
}

impl AdapterFiles {
    pub async fn open(location: Location) -> Result<Self> {
        let path = find(&location).await?;
        let name = format!("the adapter {}", location.require(&path).await?.name());
        let read = async {
            match format::read(&location, path.clone()).await?.content {
                Content::Gguf(file) => gguf::check(&file.metadata).map(|()| AdapterContent::Gguf(file)),
                Content::Safetensors(tensors) => {
                    let config = location.companion_json(&path, CONFIG_FILE).await?;
                    ensure!(!config.is_null(), NotFound, "there is no {CONFIG_FILE} beside it");
                    Ok(AdapterContent::Peft(PeftConfig::read(&config)?.into(), tensors))
                }
                Content::Onnx(_) => bail!(UnknownFormat, "it is ONNX, and neither PEFT's safetensors nor GGUF"),
            }
        };
        let content = read.await.map_err(|error| error.within(&name))?;
        Ok(Self { location, name, content })
    }

    /// Fails if it is for another model.
    pub async fn read(&self, linears: &Linears) -> Result<Adapter> {
        let adapter = match &self.content {
            AdapterContent::Peft(config, tensors) => config.adapter(tensors, linears).await,
            AdapterContent::Gguf(file) => gguf::read(file, linears).await,
        };
        adapter.map_err(|error| error.within(&self.name))
    }
}

/// The path of its weights.
async fn find(location: &Location) -> Result<String> {
    let selector = location.selector.as_deref().unwrap_or_default();
    let (folder, tag) = match selector.strip_suffix(CONFIG_FILE) {
        Some(folder) => (folder, None),
        None if selector.is_empty() || selector.ends_with('/') => (selector, None),
        None if selector.contains(['.', '/']) || location.open(selector).await?.is_some() => return Ok(selector.into()),
        None => ("", Some(selector)),
    };
    let [weights, pickled] = [WEIGHTS_FILE, "adapter_model.bin"].map(|name| format!("{folder}{name}"));
    if tag.is_none() && location.open(&weights).await?.is_some() {
        return Ok(weights);
    }
    let name = location.name();
    let mut paths = if location.can_list() { location.list().await? } else { Vec::new() };
    paths
        .retain(|path| path.starts_with(folder) && path.ends_with(".gguf") && tag.is_none_or(|tag| has_tag(path, tag)));
    sort::by_key(&mut paths, |path| (TAGS.iter().take_while(|tag| !has_tag(path, tag)).count(), path.clone()));
    let stem = |path: &String| TAGS.iter().rev().fold(path.to_uppercase(), |path, tag| path.replace(tag, ""));
    match paths.first() {
        Some(best) if paths.iter().all(|path| stem(path) == stem(best)) => Ok(best.clone()),
        Some(_) => bail!(InvalidArgument, "{name} has several files that could be the adapter; name one of {paths:?}"),
        None if location.open(&pickled).await?.is_some() => {
            bail!(UnknownFormat, "{name} has {pickled}, which is a pickle; save the adapter again as safetensors")
        }
        None => bail!(NotFound, "{name} has no adapter: neither {weights} nor a .gguf file"),
    }
}
