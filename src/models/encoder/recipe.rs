//! What a model's files say to do before and after its network: sentence-transformers' modules, or GGUF's metadata.

use lanecast_base::{Code, Error, Result, bail, ensure, error};
use lanecast_io::format::gguf::Metadata;
use lanecast_io::format::{Content, ModelFile};
use lanecast_io::source::Location;
use lanecast_nn::Keys;
use serde_json::Value as Json;

use super::{Dense, InputSettings, Pooling, embedding_gemma, export, model_type, modules, pooling_type, source};

const REMEDY: &str = "set the pooling option (--pooling) to mean, cls, max or last, as the model's card says";

#[derive(Default)]
pub struct EmbeddingRecipe {
    pub settings: InputSettings,
    /// `None` if the graph pools by itself.
    pub pooling: Option<Pooling>,
    pub dense: Vec<Dense>,
    pub normalizes: bool,
    /// The other repository that it is from, whose Dense modules are still to be read.
    pub source: Option<Location>,
}

impl EmbeddingRecipe {
    /// `pooling` is the user's, which overrules the files'. The tensors of Dense modules are taken out of `file`.
    pub async fn of(file: &mut ModelFile, location: &Location, pooling: Option<Pooling>) -> Result<Self> {
        let stated = match &file.content {
            Content::Gguf(gguf) => pooling.or(gguf_pooling(&gguf.metadata)?).map(|pooling| Self {
                pooling: Some(pooling),
                dense: ["dense_2", "dense_3"].into_iter().filter_map(|name| Dense::take(file, name)).collect(),
                normalizes: true,
                ..Self::default()
            }),
            Content::Onnx(header) if export::is_pooled(header) => {
                ensure!(pooling.is_none(), InvalidArgument, "{} pools by itself, so it takes no pooling", file.path);
                Some(Self { settings: InputSettings::read(&file.path, location).await?, ..Self::default() })
            }
            content => match Self::from_modules(&file.path, location, pooling).await? {
                None if matches!(content, Content::Onnx(_)) => Self::of_source(file, location).await?,
                own => own,
            },
        };
        let unknown = || error!(InvalidArgument, "nothing tells how {} pools its tokens; {REMEDY}", location.name());
        let mut recipe = stated.ok_or_else(unknown)?;
        if recipe.settings.prompts.is_empty() && is_converted_gemma(file, location).await? {
            recipe.settings.prompts = embedding_gemma::PROMPTS.map(|(name, text)| (name.into(), text.into())).into();
        }
        recipe.settings.prompt(None)?;
        Ok(recipe)
    }

    async fn of_source(file: &ModelFile, location: &Location) -> Result<Option<Self>> {
        let mut failure = None;
        for name in source::names(file, location).await? {
            let stated = async {
                let source = location.repository(&name).await?;
                let recipe = Self::from_modules("", &source, None).await?;
                Result::<_>::Ok(recipe.map(|recipe| Self { source: Some(source), ..recipe }))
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

    /// From the files beside the one at `model`.
    async fn from_modules(model: &str, location: &Location, pooling: Option<Pooling>) -> Result<Option<Self>> {
        let modules = modules(model, location).await?;
        let kinds = Vec::from_iter(modules.iter().map(|module| &module.kind[..]));
        let (dense_count, normalizes) = match kinds.strip_suffix(&["Normalize"]).unwrap_or(&kinds) {
            [] if pooling.is_none() => return Ok(None),
            [] => (0, true),
            ["Transformer", "Pooling", rest @ ..] if rest.iter().all(|&kind| kind == "Dense") => {
                (rest.len(), kinds.ends_with(&["Normalize"]))
            }
            _ => bail!(
                UnsupportedArchitecture,
                "modules.json lists {}; only Transformer, Pooling, any Dense and then Normalize are supported",
                kinds.join(", ")
            ),
        };
        let mut settings = InputSettings::read(model, location).await?;
        let pooling = match pooling {
            Some(pooling) => pooling,
            None => {
                let config = modules[1].config(model, location).await;
                let config = config.map_err(|error| Error::new(error.code, format!("{}; {REMEDY}", error.message)))?;
                settings.excludes_prompts = !config.or("include_prompt", true)?;
                module_pooling(&config)?
            }
        };
        let mut dense = Vec::new();
        for module in modules.iter().skip(2).take(dense_count) {
            dense.push(Dense::of(module, model, location).await?);
        }
        Ok(Some(Self { settings, pooling: Some(pooling), dense, normalizes, source: None }))
    }
}

/// Whether it is EmbeddingGemma in a form that has lost its prompts.
async fn is_converted_gemma(file: &ModelFile, location: &Location) -> Result<bool> {
    Ok(match &file.content {
        Content::Gguf(gguf) => gguf.metadata.text("general.architecture")? == Some(embedding_gemma::NAME),
        Content::Onnx(_) => model_type(&file.config(location).await?) == embedding_gemma::NAME,
        Content::Safetensors(_) => false,
    })
}

/// Older files have a flag for each mode.
fn module_pooling(config: &Keys) -> Result<Pooling> {
    let mode = config.or("pooling_mode", Json::Null)?;
    let modes: Vec<_> = match &mode {
        Json::String(mode) => vec![mode.as_str()],
        Json::Array(modes) => modes.iter().filter_map(Json::as_str).collect(),
        _ => {
            let flags =
                config.names().into_iter().filter(|key| config.get::<bool>(key).is_ok_and(|it| it == Some(true)));
            flags.filter_map(|key| key.strip_prefix("pooling_mode_")).collect()
        }
    };
    Ok(match modes[..] {
        ["mean" | "mean_tokens"] => Pooling::Mean,
        ["max" | "max_tokens"] => Pooling::Max,
        ["cls" | "cls_token"] => Pooling::Cls,
        ["lasttoken"] => Pooling::Last,
        _ => bail!(
            UnsupportedArchitecture,
            "the Pooling module has the modes {modes:?}; one of mean, max, cls and lasttoken is supported"
        ),
    })
}

fn gguf_pooling(metadata: &Metadata) -> Result<Option<Pooling>> {
    Ok(match pooling_type(metadata)? {
        0 => None,
        1 => Some(Pooling::Mean),
        2 => Some(Pooling::Cls),
        3 => Some(Pooling::Last),
        other => {
            bail!(UnsupportedArchitecture, "the pooling_type is {other}; 1 (mean), 2 (cls) and 3 (last) are supported")
        }
    })
}
