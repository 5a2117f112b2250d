//! What a model's files say to do before and after its network: sentence-transformers' modules, or GGUF's metadata.

use lanecast_base::{Code, Error, Result, bail, ensure, error};
use lanecast_io::format::gguf::{Gguf, Metadata};
use lanecast_io::format::{Content, ModelFile};
use lanecast_io::source::{Location, sibling};
use lanecast_nn::Keys;
use serde_json::Value as Json;

use super::{Pooling, export, source};

const REMEDY: &str = "set the pooling option (--pooling) to mean, cls, max or last, as the model's card says";

#[derive(Default)]
pub struct EmbeddingRecipe {
    /// What goes before each text.
    prompt: String,
    /// How many of a vector's elements are kept, if not all.
    truncate_dim: Option<usize>,
    lowercases: bool,
    /// `None` if the graph pools by itself.
    pub pooling: Option<Pooling>,
    pub normalizes: bool,
}

/// An entry of `modules.json`.
struct Module {
    path: String,
    /// Its Python class, without the package.
    kind: String,
}

impl EmbeddingRecipe {
    /// Whether the files name a pooling.
    pub async fn is_stated(file: &ModelFile, location: &Location) -> Result<bool> {
        Ok(match &file.content {
            Content::Gguf(gguf) => pooling_type(&gguf.metadata)? != 0,
            _ => modules(&file.path, location).await?.iter().any(|module| module.kind == "Pooling"),
        })
    }

    /// `pooling` is the user's, which overrules the files'.
    pub async fn of(file: &ModelFile, location: &Location, pooling: Option<Pooling>) -> Result<Self> {
        let stated = match &file.content {
            Content::Gguf(gguf) => {
                let pooling = pooling.or(gguf_pooling(gguf)?);
                pooling.is_some().then(|| Self { pooling, normalizes: true, ..Self::default() })
            }
            Content::Onnx(header) if export::is_pooled(header) => {
                ensure!(pooling.is_none(), InvalidArgument, "{} pools by itself, so it takes no pooling", file.path);
                Some(Self::from_settings(&file.path, location).await?)
            }
            content => match Self::from_modules(&file.path, location, pooling).await? {
                None if matches!(content, Content::Onnx(_)) => Self::of_source(file, location).await?,
                own => own,
            },
        };
        stated
            .ok_or_else(|| error!(InvalidArgument, "nothing tells how {} pools its tokens; {REMEDY}", location.name()))
    }

    async fn of_source(file: &ModelFile, location: &Location) -> Result<Option<Self>> {
        let mut failure = None;
        for name in source::names(file, location).await? {
            let stated = async {
                let source = location.repository(&name).await?;
                let recipe = Self::from_modules("", &source, None).await?;
                source.keep().await.map(|()| recipe)
            };
            match stated.await {
                Ok(None) => {}
                // A folder on the exporter's machine can look like a repository.
                Err(error) if matches!(error.code, Code::NotFound | Code::AccessDenied) => {
                    failure = Some((name, error))
                }
                Err(error) => {
                    failure = Some((name, error));
                    break;
                }
                found => return found,
            }
        }
        let Some((name, error)) = failure else { return Ok(None) };
        let code = error.code;
        let message = &error.message;
        Err(Error::new(code, format!("its source model {name} does not tell how to pool ({message}); {REMEDY}")))
    }

    /// Of an embedding, where the network gives `whole`.
    pub fn width(&self, whole: usize) -> usize {
        self.truncate_dim.map_or(whole, |kept| kept.min(whole))
    }

    /// What the tokenizer gets for `text`.
    pub fn input(&self, text: &str) -> String {
        let text = [&self.prompt, text].concat();
        if self.lowercases { text.to_lowercase() } else { text }
    }

    /// All but the pooling and the normalization.
    async fn from_settings(model: &str, location: &Location) -> Result<Self> {
        let lowercases = companion(model, "sentence_bert_config.json", location).await?.or("do_lower_case", false)?;
        let keys = companion(model, "config_sentence_transformers.json", location).await?;
        let truncate_dim = keys.has("truncate_dim").then(|| keys.count("truncate_dim", usize::MAX)).transpose()?;
        let name = keys.get::<String>("default_prompt_name")?;
        let prompt = name.map_or(Ok(String::new()), |name| keys.at("prompts")?.need(&name))?;
        Ok(Self { prompt, truncate_dim, lowercases, ..Self::default() })
    }

    /// From the files beside the one at `model`.
    async fn from_modules(model: &str, location: &Location, pooling: Option<Pooling>) -> Result<Option<Self>> {
        let modules = modules(model, location).await?;
        let normalizes = match modules.iter().map(|module| &module.kind[..]).collect::<Vec<_>>()[..] {
            [] if pooling.is_none() => return Ok(None),
            [] => true,
            ["Transformer", "Pooling"] => false,
            ["Transformer", "Pooling", "Normalize"] => true,
            ref kinds => bail!(
                UnsupportedArchitecture,
                "modules.json lists {}; only Transformer, Pooling and then Normalize are supported",
                kinds.join(", ")
            ),
        };
        let own = Self::from_settings(model, location).await?;
        let pooling = match pooling {
            Some(pooling) => pooling,
            None => own.module_pooling(&modules[1], model, location).await?,
        };
        Ok(Some(Self { pooling: Some(pooling), normalizes, ..own }))
    }

    async fn module_pooling(&self, module: &Module, model: &str, location: &Location) -> Result<Pooling> {
        let path = sibling("modules.json", &format!("{}/config.json", module.path))?;
        let config = location.companion_json(model, &path).await?;
        ensure!(!config.is_null(), NotFound, "{path} was not found in {}; {REMEDY}", location.name());
        ensure!(
            config["include_prompt"] != false || self.prompt.is_empty(),
            UnsupportedArchitecture,
            "{path}: leaving the default prompt out of the pooling (include_prompt) is not supported"
        );
        json_pooling(&config).map_err(|error| error.within(path))
    }
}

/// A file that is absent has no keys.
async fn companion(model: &str, file: &str, location: &Location) -> Result<Keys<'static>> {
    Ok(Keys::json(file, &location.companion_json(model, file).await?))
}

async fn modules(model: &str, location: &Location) -> Result<Vec<Module>> {
    let entries = match location.companion_json(model, "modules.json").await? {
        Json::Null => Vec::new(),
        Json::Array(entries) => entries,
        _ => bail!(InvalidModel, "modules.json is not a list"),
    };
    let module = |entry| {
        let keys = Keys::json("modules.json", entry);
        let kind = keys.need::<String>("type")?.rsplit('.').next().unwrap_or_default().into();
        Ok(Module { path: keys.or("path", String::new())?, kind })
    };
    entries.iter().map(module).collect()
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
        ["cls" | "cls_token"] => Pooling::Cls,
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
        2 => Some(Pooling::Cls),
        3 => Some(Pooling::Last),
        other => bail!(
            UnsupportedArchitecture,
            "the pooling_type is {other}; 1 (mean), 2 (cls) and 3 (last) are supported, and 4 is a reranker's"
        ),
    })
}
