//! Finds the family, the configurations and the tensors of a vision encoder.

use lanecast_base::{Result, bail};
use lanecast_io::format::gguf::{Gguf, Metadata};
use lanecast_io::format::{Content, ModelFile, Tensors};
use lanecast_io::source::Location;
use lanecast_nn::{Activation, Aliases, FromKey, Keys, Scope, Weights, gguf};
use serde_json::Value as Json;

use super::{FAMILIES, MORE_FAMILIES, VisionFamily, VisionModel};
use crate::{Shelf, VISION_PARTS, column_of, thinker};

const PROJECTORS: &[&str] = &column_of!(FAMILIES.projector_type);
const MORE_PROJECTORS: &[&str] = &column_of!(MORE_FAMILIES.projector_type);
const MORE_MODEL_TYPES: &[&[&str]] = &column_of!(MORE_FAMILIES.model_types);

/// The first steps of a name, in which checkpoints differ. Families leave them out.
const WRAPPERS: &[&str] = &[
    "model",
    "v",
    "vision_tower",
    "vision_model",
    "vision_encoder",
    "visual",
    "vit",
    "thinker",
    "timm_model",
    "radio_model",
    "encoder",
    "transformer",
    "embeddings",
];

const SYNONYMS: Aliases =
    &[("num_attention_heads", "num_heads"), ("layer_norm_eps", "rms_norm_eps"), ("hidden_act", "hidden_activation")];

const PROCESSOR_SYNONYMS: Aliases = &[("image_mean", "norm_mean"), ("image_std", "norm_std")];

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
    /// From an `mmproj` or a checkpoint that has one, with the `families` of its [`shelf`]. `upscales` overrules what
    /// the file says of that.
    pub async fn open(
        families: &'static [VisionFamily],
        (file, location): (&ModelFile, &Location),
        upscales: Option<bool>,
    ) -> Result<Self> {
        let json = |name| location.companion_json(&file.path, name);
        match &file.content {
            Content::Gguf(gguf) => from_gguf(families, gguf, upscales),
            Content::Safetensors(tensors) => {
                let mut processor = json("processor_config.json").await?;
                let processor = match processor["image_processor"].take() {
                    // DeepSeek-OCR has only the first file.
                    Json::Null => {
                        Some(json("preprocessor_config.json").await?).filter(Json::is_object).unwrap_or(processor)
                    }
                    nested => nested,
                };
                from_safetensors(families, thinker(&file.config(location).await?), &processor, tensors)
            }
            Content::Onnx(_) => bail!(UnsupportedArchitecture, "an ONNX graph cannot be a vision encoder"),
        }
    }
}

/// Which table has the family of a file's vision encoder, if it has one. Telling that needs no family's code.
pub async fn shelf(file: &ModelFile, location: &Location) -> Result<Option<Shelf>> {
    let is_more = match &file.content {
        Content::Gguf(gguf) => projector_type(&gguf.metadata)?.map(|name| MORE_PROJECTORS.contains(&name)),
        Content::Safetensors(_) => {
            let config = file.config(location).await?;
            let name = thinker(&config)["vision_config"].is_object().then(|| model_type(thinker(&config)));
            name.map(|name| MORE_MODEL_TYPES.iter().any(|names| names.contains(&name)))
        }
        Content::Onnx(_) => None,
    };
    Ok(is_more.map(|is_more| if is_more { Shelf::More } else { Shelf::Usual }))
}

fn projector_type(metadata: &Metadata) -> Result<Option<&str>> {
    let has = |encoder| metadata.number(encoder).map(|flag| flag == Some(1.0));
    let is_for_audio = has("clip.has_audio_encoder")? && !has("clip.has_vision_encoder")?;
    let shared = metadata.text("clip.projector_type")?.filter(|_| !is_for_audio);
    let implied = metadata.number("clip.has_llava_projector")?.map(|_| "mlp");
    Ok(match metadata.text("clip.vision.projector_type")?.or(shared).or(implied) {
        // Its first files have a name that any model might.
        Some("custom") if metadata.text("general.name")? == Some("VisionPsyNano") => Some("visionpsy"),
        name => name,
    })
}

fn model_type(config: &Json) -> &str {
    match config["model_type"].as_str().unwrap_or("") {
        "llava" if config["vision_config"]["model_type"] == "pixtral" => "pixtral",
        // The first LightOnOCR was published as a Mistral.
        "mistral3" if config["architectures"][0].as_str().is_some_and(|class| class.starts_with("LightOn")) => {
            "lighton_ocr"
        }
        name => name,
    }
}

fn from_gguf(
    families: &'static [VisionFamily],
    Gguf { metadata, tensors, .. }: &Gguf,
    upscales: Option<bool>,
) -> Result<VisionModel> {
    let name = projector_type(metadata)?.unwrap_or_default();
    let Some(family) = families.iter().find(|family| family.projector_type == name) else {
        let known = [PROJECTORS, MORE_PROJECTORS].concat().join(", ");
        bail!(UnsupportedArchitecture, "the projector {name} is not supported; those that are: {known}");
    };
    let mut keys = Keys::gguf(metadata, "clip").aliased(gguf::VISION_KEYS);
    if let Some(upscales) = upscales {
        keys = keys.with("vision.preproc_no_upscale", (!upscales).into());
    }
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

fn from_safetensors(
    families: &'static [VisionFamily],
    config: &Json,
    processor: &Json,
    tensors: &Tensors,
) -> Result<VisionModel> {
    let tower = &config["vision_config"];
    let name = model_type(config);
    let Some(family) = families.iter().find(|family| family.model_types.contains(&name)) else {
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
    let processor = Keys::json("the image processor", processor).aliased(PROCESSOR_SYNONYMS);
    let keys = [Keys::json("config.json", config), vision, processor, size];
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
    if root.is_gguf() {
        root.aliased(gguf::VISION_TENSORS).aliased(family.gguf_tensors)
    } else {
        root.aliased(family.tensors)
    }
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
