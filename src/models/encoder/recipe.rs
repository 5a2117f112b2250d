//! What a model's files say to do before and after its network: sentence-transformers' modules, or GGUF's metadata.

use serde::Deserialize;
use serde_json::Value as Json;

use super::{Pooling, export};
use crate::error::{Result, bail, ensure, error};
use crate::format::gguf::{Gguf, Metadata};
use crate::format::{Content, ModelFile};
use crate::report::Reporter;
use crate::source::{Location, sibling};

pub struct Recipe {
    /// What goes before each text.
    prompt: String,
    lowercases: bool,
    pub pooling: Pooling,
    pub normalizes: bool,
}

#[derive(Deserialize)]
struct Module {
    #[serde(default)]
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Module {
    fn kind(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }
}

impl Recipe {
    /// Whether the files name a pooling.
    pub async fn is_stated(file: &ModelFile, location: &Location) -> Result<bool> {
        Ok(match &file.content {
            Content::Gguf(gguf) => pooling_type(&gguf.metadata)? != 0,
            _ => modules(file, location).await?.iter().any(|module| module.kind() == "Pooling"),
        })
    }

    pub async fn of(file: &ModelFile, location: &Location, reporter: &Reporter) -> Result<Self> {
        let stated = match &file.content {
            Content::Gguf(gguf) => gguf_pooling(gguf)?.map(|pooling| Self::plain(pooling, true)),
            Content::Onnx(header) if export::is_pooled(header) => Some(Self::plain(Pooling::Done, false)),
            _ => Self::from_modules(file, location).await?,
        };
        let mut recipe = stated.unwrap_or_else(|| {
            reporter.note(format!("{} names no pooling: taking the mean, normalized", location.name()));
            Self::plain(Pooling::Mean, true)
        });
        if !matches!(file.content, Content::Gguf(_)) {
            let settings = location.companion_json(&file.path, "sentence_bert_config.json").await?;
            recipe.lowercases = settings.is_some_and(|settings| settings["do_lower_case"] == true);
            recipe.prompt = default_prompt(file, location).await?;
        }
        Ok(recipe)
    }

    /// What the tokenizer gets for `text`.
    pub fn input(&self, text: &str) -> String {
        let text = [&self.prompt, text].concat();
        if self.lowercases { text.to_lowercase() } else { text }
    }

    fn plain(pooling: Pooling, normalizes: bool) -> Self {
        Self { prompt: String::new(), lowercases: false, pooling, normalizes }
    }

    async fn from_modules(file: &ModelFile, location: &Location) -> Result<Option<Self>> {
        let modules = modules(file, location).await?;
        let normalizes = match modules.iter().map(Module::kind).collect::<Vec<_>>()[..] {
            [] => return Ok(None),
            ["Transformer", "Pooling"] => false,
            ["Transformer", "Pooling", "Normalize"] => true,
            ref kinds => bail!(
                UnsupportedArchitecture,
                "modules.json lists {}; only Transformer, Pooling and then Normalize are supported",
                kinds.join(", ")
            ),
        };
        let path = sibling("modules.json", &format!("{}/config.json", modules[1].path))?;
        let config = location.companion_json(&file.path, &path).await?;
        let config = config.ok_or_else(|| error!(NotFound, "{path} was not found in {}", location.name()))?;
        ensure!(
            config["include_prompt"] != false || default_prompt(file, location).await?.is_empty(),
            UnsupportedArchitecture,
            "{path}: leaving the default prompt out of the pooling (include_prompt) is not supported"
        );
        Ok(Some(Self::plain(json_pooling(&config).map_err(|error| error.within(path))?, normalizes)))
    }
}

async fn modules(file: &ModelFile, location: &Location) -> Result<Vec<Module>> {
    let Some(json) = location.companion_json(&file.path, "modules.json").await? else { return Ok(Vec::new()) };
    serde_json::from_value(json).map_err(|cause| error!(InvalidModel, "modules.json: {cause}"))
}

async fn default_prompt(file: &ModelFile, location: &Location) -> Result<String> {
    const FILE: &str = "config_sentence_transformers.json";
    let config = location.companion_json(&file.path, FILE).await?.unwrap_or_default();
    let Some(name) = config["default_prompt_name"].as_str() else { return Ok(String::new()) };
    let prompt = config["prompts"][name].as_str();
    prompt.map(String::from).ok_or_else(|| error!(InvalidModel, "{FILE} has no prompt called {name}"))
}

/// Older files have a flag for each mode.
fn json_pooling(config: &Json) -> Result<Pooling> {
    let modes: Vec<_> = match &config["pooling_mode"] {
        Json::String(mode) => vec![mode.as_str()],
        Json::Array(modes) => modes.iter().filter_map(Json::as_str).collect(),
        _ => {
            let flags = config.as_object().into_iter().flatten().filter(|(_, flag)| **flag == true);
            flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).collect()
        }
    };
    Ok(match modes[..] {
        ["mean" | "mean_tokens"] => Pooling::Mean,
        ["max" | "max_tokens"] => Pooling::Max,
        ["cls" | "cls_token"] => Pooling::First,
        ["lasttoken"] => Pooling::Last,
        _ => {
            bail!(UnsupportedArchitecture, "the pooling is {modes:?}; one of mean, max, cls and lasttoken is supported")
        }
    })
}

/// 0 stands for none.
fn pooling_type(metadata: &Metadata) -> Result<u32> {
    let architecture = metadata.text("general.architecture")?.unwrap_or_default();
    Ok(metadata.count(&format!("{architecture}.pooling_type"))?.unwrap_or(0))
}

fn gguf_pooling(Gguf { metadata, tensors }: &Gguf) -> Result<Option<Pooling>> {
    if let Some(name) = tensors.keys().filter(|name| name.starts_with("dense_")).min() {
        bail!(UnsupportedArchitecture, "tensor {name} belongs to a Dense module, which is not supported");
    }
    Ok(match pooling_type(metadata)? {
        0 => None,
        1 => Some(Pooling::Mean),
        2 => Some(Pooling::First),
        3 => Some(Pooling::Last),
        other => bail!(
            UnsupportedArchitecture,
            "the pooling_type is {other}; 1 (mean), 2 (cls) and 3 (last) are supported, and 4 is a reranker's"
        ),
    })
}
