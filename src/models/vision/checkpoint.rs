//! Finds the family, the configurations and the tensors of a vision encoder.

use lanecast_base::{Result, bail};
use lanecast_io::format::gguf::{Gguf, Metadata};
use lanecast_io::format::{Content, ModelFile, Tensors};
use lanecast_io::source::Location;
use lanecast_nn::{Activation, Aliases, FromKey, Keys, Scope, Weights, gguf};
use serde_json::Value as Json;

use super::{FAMILIES, VisionFamily, VisionModel};
use crate::VISION_PARTS;

/// The first steps of a name, in which checkpoints differ. Families leave them out.
const WRAPPERS: &[&str] =
    &["model", "v", "vision_tower", "vision_model", "visual", "timm_model", "encoder", "transformer", "embeddings"];

const SYNONYMS: Aliases =
    &[("num_attention_heads", "num_heads"), ("layer_norm_eps", "rms_norm_eps"), ("hidden_act", "hidden_activation")];

const MAX_PATCH: usize = 256;

/// What a family reads its configuration from. An `mmproj` has one set of keys for all four.
pub struct VisionCheckpoint<'a> {
    pub family: &'static VisionFamily,
    /// `config.json`, and its `vision_config`.
    pub config: Keys<'a>,
    pub vision: Keys<'a>,
    /// The image processor's, and its `size`.
    pub processor: Keys<'a>,
    pub size: Keys<'a>,
    pub weights: Scope<'a>,
}

impl VisionModel {
    /// From an `mmproj` or a checkpoint in which one [is present](is_present).
    pub async fn open(file: &ModelFile, location: &Location) -> Result<Self> {
        let json = |name| location.companion_json(&file.path, name);
        match &file.content {
            Content::Gguf(gguf) => from_gguf(gguf),
            Content::Safetensors(tensors) => {
                let processor = match json("processor_config.json").await?["image_processor"].take() {
                    Json::Null => json("preprocessor_config.json").await?,
                    nested => nested,
                };
                from_safetensors(&file.config(location).await?, &processor, tensors)
            }
            Content::Onnx(_) => bail!(UnsupportedArchitecture, "an ONNX graph cannot be a vision encoder"),
        }
    }
}

/// Whether a file has a vision encoder. Telling that needs no family's code.
pub async fn is_present(file: &ModelFile, location: &Location) -> Result<bool> {
    Ok(match &file.content {
        Content::Gguf(gguf) => projector_type(&gguf.metadata)?.is_some(),
        Content::Safetensors(_) => file.config(location).await?["vision_config"].is_object(),
        Content::Onnx(_) => false,
    })
}

fn projector_type(metadata: &Metadata) -> Result<Option<&str>> {
    let has_audio = metadata.number("clip.has_audio_encoder")? == Some(1.0);
    let shared = metadata.text("clip.projector_type")?.filter(|_| !has_audio);
    let implied = metadata.number("clip.has_llava_projector")?.map(|_| "mlp");
    Ok(metadata.text("clip.vision.projector_type")?.or(shared).or(implied))
}

fn from_gguf(Gguf { metadata, tensors, .. }: &Gguf) -> Result<VisionModel> {
    let name = projector_type(metadata)?.unwrap_or_default();
    let Some(family) = FAMILIES.iter().find(|family| family.projector_type == name) else {
        let known = FAMILIES.iter().map(|family| family.projector_type).collect::<Vec<_>>().join(", ");
        bail!(UnsupportedArchitecture, "the projector {name} is not supported; those that are: {known}");
    };
    let keys = Keys::gguf(metadata, "clip").aliased(gguf::VISION_KEYS);
    let weights = Weights::part("vision", &unswapped(tensors), true, VISION_PARTS, WRAPPERS);
    read(family, std::array::from_fn(|_| keys.clone()), weights)
}

/// Older converters called `ffn_up` and `ffn_down` each by the other's name.
fn unswapped(tensors: &Tensors) -> Tensors {
    let inputs = |name: &str| tensors.get(name).and_then(|tensor| tensor.shape.last());
    let is_swapped = inputs("v.blk.0.ffn_up.weight") != inputs("v.blk.0.ln1.weight");
    let rename = |name: &String| match is_swapped && name.starts_with("v.blk.") {
        true if name.contains("ffn_up") => name.replace("ffn_up", "ffn_down"),
        true => name.replace("ffn_down", "ffn_up"),
        false => name.clone(),
    };
    tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
}

fn from_safetensors(config: &Json, processor: &Json, tensors: &Tensors) -> Result<VisionModel> {
    let tower = &config["vision_config"];
    let name = if tower["model_type"] == "pixtral" { "pixtral" } else { config["model_type"].as_str().unwrap_or("") };
    let Some(family) = FAMILIES.iter().find(|family| family.model_types.contains(&name)) else {
        bail!(UnsupportedArchitecture, "the vision encoder of {name} is not supported");
    };
    let mut vision = Keys::json("config.json: vision_config", tower).aliased(SYNONYMS);
    for key in ["patch_size", "image_size"] {
        // Some give the height and the width of these squares.
        if let Some(side) = tower[key].get(0) {
            vision = vision.with(key, side.clone());
        }
    }
    let size = Keys::json("the image processor: size", &processor["size"]);
    let keys = [Keys::json("config.json", config), vision, Keys::json("the image processor", processor), size];
    read(family, keys, Weights::part("vision", tensors, false, VISION_PARTS, WRAPPERS))
}

fn read(family: &'static VisionFamily, keys: [Keys; 4], weights: Weights) -> Result<VisionModel> {
    // Null is no value here, since processors save it for what they were not given.
    let [config, vision, processor, size] = keys.map(|keys| {
        let defaults = family.defaults.iter();
        defaults.fold(keys, |keys, &(key, value)| if keys.has(key) { keys } else { keys.with(key, value.into()) })
    });
    let checkpoint = VisionCheckpoint { family, config, vision, processor, size, weights: root(family, &weights) };
    VisionModel::new(family, (family.read)(&checkpoint)?, weights)
}

pub fn root<'a>(family: &VisionFamily, weights: &'a Weights) -> Scope<'a> {
    let root = weights.root();
    let aliases = if root.is_gguf() { gguf::VISION_TENSORS } else { family.tensors };
    root.aliased(aliases)
}

impl VisionCheckpoint<'_> {
    pub fn patch_size(&self) -> Result<usize> {
        self.vision.count("patch_size", MAX_PATCH)
    }

    pub fn epsilon(&self) -> Result<f32> {
        Ok(self.vision.positive("layer_norm_eps")?.unwrap_or(1e-6))
    }

    pub fn projector_activation(&self) -> Result<Activation> {
        Ok(Activation::read(&self.config, "projector_hidden_act")?.unwrap_or(Activation::Gelu))
    }
}

/// One number is a list of one, lists within a list are laid flat, and an absent key has none.
pub fn numbers(keys: &Keys, key: &str) -> Result<Vec<f64>> {
    Ok(keys.get(key)?.map_or(Vec::new(), |Flattened(numbers)| numbers))
}

struct Flattened(Vec<f64>);

impl FromKey for Flattened {
    fn wanted() -> String {
        "numbers".into()
    }

    fn from_key(value: &Json, is_gguf: bool) -> Option<Self> {
        match value.as_f64() {
            Some(number) => Some(Self(vec![number])),
            None => Some(Self(Vec::<Self>::from_key(value, is_gguf)?.into_iter().flat_map(|inner| inner.0).collect())),
        }
    }
}
