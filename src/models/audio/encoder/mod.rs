//! Audio encoders, which turn a recording into input embeddings for a decoder. One graph serves all lengths.
//!
//! A family is a file with a [`AudioFamily`], and a row of `FAMILIES` or `MORE_FAMILIES`. It is written once, for safetensors and `mmproj` files.

mod conformer;
mod flamingo;
mod gemma4;
mod gemma4_unified;
mod glm_asr;
mod granite_speech;
mod lfm2_audio;
mod meralion;
mod mimo_audio;
mod parakeet;
mod piece;
mod qwen2_audio;
mod qwen3_asr;
mod qwen_omni;
mod ultravox;
mod voxtral;
mod whisper_like;

use lanecast_base::{Result, bail};
use lanecast_io::format::gguf::Gguf;
use lanecast_io::format::{Content, ModelFile, Tensors};
use lanecast_io::source::Location;
use lanecast_ir::{Expr, Graph, Math};
use lanecast_media::audio::{HOP_LENGTH, SAMPLE_RATE};
use lanecast_nn::{self as nn, Aliases, Keys, Scope, Value, Weights, gguf};
use serde_json::Value as Json;

use super::{MAX_HEADS, MAX_MELS};
use crate::{Shelf, column_of};
pub use piece::AudioPiece;

pub const FAMILIES: &[AudioFamily] = &[
    ultravox::ULTRAVOX,
    qwen2_audio::QWEN2_AUDIO,
    voxtral::VOXTRAL,
    qwen3_asr::QWEN3_ASR,
    lfm2_audio::LFM2_AUDIO,
    parakeet::PARAKEET,
    gemma4::GEMMA4,
    gemma4_unified::GEMMA4_UNIFIED,
];

/// Those that few pages use.
pub const MORE_FAMILIES: &[AudioFamily] = &[
    flamingo::AUDIO_FLAMINGO,
    flamingo::MUSIC_FLAMINGO,
    glm_asr::GLM_ASR,
    granite_speech::GRANITE_SPEECH,
    meralion::MERALION,
    mimo_audio::MIMO_AUDIO,
    qwen_omni::QWEN_OMNI,
];

const PROJECTOR_TYPES: [&[&str]; 2] = [&column_of!(FAMILIES.projector_type), &column_of!(MORE_FAMILIES.projector_type)];
const MORE_MODEL_TYPES: &[&[&str]] = &column_of!(MORE_FAMILIES.model_types);

/// The first steps of names that only wrap an encoder.
const WRAPPERS: &[&str] = &["thinker", "model", "a", "audio_tower", "encoder"];

/// Some configurations have Whisper's names for these.
const JSON_KEYS: Aliases = &[("num_attention_heads", "encoder_attention_heads"), ("hidden_act", "activation_function")];

const AUDIO_CONFIG: &[&str] = &["/audio_config"];

pub struct AudioFamily {
    /// What an `mmproj` calls it.
    projector_type: &'static str,
    /// What `config.json` calls the models that have it.
    model_types: &'static [&'static str],
    /// Where `config.json` may have the encoder's keys, as JSON pointers.
    configs: &'static [&'static str],
    /// The first steps of its tensors' names.
    parts: &'static [&'static str],
    pub sample_rate: usize,
    /// What stands for a recording in a text, and what a chat template puts around that.
    pub placeholder: &'static str,
    pub around: [&'static str; 2],
    /// The tokens that its processor puts around the embeddings.
    pub special_tokens: [&'static str; 2],
    read: Read,
}

type Read = fn(&AudioCheckpoint) -> Result<Box<dyn AudioNetwork>>;

impl AudioFamily {
    const fn new(projector_type: &'static str, model_types: &'static [&'static str], read: Read) -> Self {
        Self {
            projector_type,
            model_types,
            configs: AUDIO_CONFIG,
            parts: &["a", "mm", "audio_tower", "multi_modal_projector", "embed_audio", "encoder", "projector"],
            sample_rate: SAMPLE_RATE,
            placeholder: "<|audio|>",
            around: [""; 2],
            special_tokens: [""; 2],
            read,
        }
    }
}

/// What a family's configuration can do.
trait AudioNetwork {
    /// Cuts a recording into the runs of the graph, and pads each as the model's processor does.
    fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece>;

    /// The size of a piece for which a plan serves most others.
    fn usual_size(&self) -> usize {
        128
    }

    /// From a piece's inputs to `[1, rows, width]`, of which its tokens are the first.
    fn forward(&self, weights: &Scope) -> Result<Value>;
}

/// What a family reads its configuration from. An `mmproj` has one set of keys for all three.
struct AudioCheckpoint<'a> {
    weights: Scope<'a>,
    /// The encoder's own.
    keys: Keys<'a>,
    /// The whole model's, which has those of the projector.
    model_keys: Keys<'a>,
    /// The feature extractor's.
    extractor_keys: Keys<'a>,
}

impl AudioCheckpoint<'_> {
    fn heads(&self) -> Result<usize> {
        self.keys.count("num_attention_heads", MAX_HEADS)
    }

    fn mels(&self) -> Result<usize> {
        match self.keys.has("num_mel_bins") {
            true => self.keys.count("num_mel_bins", MAX_MELS),
            false if self.extractor_keys.has("feature_size") => self.extractor_keys.count("feature_size", MAX_MELS),
            false => Ok(128),
        }
    }
}

pub struct AudioEncoder {
    pub family: &'static AudioFamily,
    /// Of a token's embedding.
    pub width: usize,
    weights: Weights,
    network: Box<dyn AudioNetwork>,
}

impl AudioEncoder {
    /// Which table may have the file's encoder. It rules out a plain text model without any family's code.
    pub async fn shelf(file: &ModelFile, location: &Location) -> Result<Option<Shelf>> {
        let (may_be_there, is_more) = match &file.content {
            Content::Gguf(gguf) => {
                let has_one = gguf.metadata.number("clip.has_audio_encoder")? == Some(1.0);
                (has_one, has_one && PROJECTOR_TYPES[1].contains(&projector_type(gguf)?))
            }
            Content::Safetensors(_) => {
                let config = file.config(location).await?;
                let name = config["model_type"].as_str().unwrap_or_default();
                let is_unknown = config.is_object() && !crate::decoder::is_known(&config);
                (
                    config["audio_config"].is_object() || is_unknown,
                    MORE_MODEL_TYPES.iter().any(|names| names.contains(&name)),
                )
            }
            Content::Onnx(_) => (false, false),
        };
        Ok(if is_more { Some(Shelf::More) } else { may_be_there.then_some(Shelf::Usual) })
    }

    /// From an `mmproj`, or from a checkpoint. `None` if that has no audio encoder.
    pub async fn open(families: &'static [AudioFamily], file: &ModelFile, location: &Location) -> Result<Option<Self>> {
        let json = |name| location.companion_json(&file.path, name);
        match &file.content {
            Content::Gguf(gguf) if gguf.metadata.number("clip.has_audio_encoder")? == Some(1.0) => {
                Self::from_mmproj(families, gguf).map(Some)
            }
            Content::Safetensors(tensors) => {
                let config = file.config(location).await?;
                let Some((family, keys)) = family_of(families, &config)? else { return Ok(None) };
                let extractor_keys = match &json("processor_config.json").await?["feature_extractor"] {
                    Json::Null => Keys::json("preprocessor_config.json", &json("preprocessor_config.json").await?),
                    nested => Keys::json("processor_config.json: feature_extractor", nested),
                };
                Self::new(family, tensors, [keys, Keys::json("config.json", &config), extractor_keys]).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn from_mmproj(families: &'static [AudioFamily], gguf: &Gguf) -> Result<Self> {
        let name = projector_type(gguf)?;
        let Some(family) = families.iter().find(|family| family.projector_type == name) else { return unknown(name) };
        let keys = Keys::gguf(&gguf.metadata, "clip.audio");
        Self::new(family, &gguf.tensors, [keys.clone(), keys.clone(), keys])
    }

    fn new(
        family: &'static AudioFamily,
        tensors: &Tensors,
        [keys, model_keys, extractor_keys]: [Keys; 3],
    ) -> Result<Self> {
        extractor_keys.expect("sampling_rate", SAMPLE_RATE as f64)?;
        extractor_keys.expect("hop_length", HOP_LENGTH as f64)?;
        let weights = Weights::part("audio", tensors, keys.is_gguf(), family.parts, WRAPPERS);
        let network = (family.read)(&AudioCheckpoint { weights: root(&weights), keys, model_keys, extractor_keys })?;
        let mut encoder = Self { family, width: 0, weights, network };
        // Whatever is wrong with the tensors shows now.
        let graph = encoder.build()?;
        encoder.weights.check_used_blocks_read()?;
        encoder.width = graph.ty(graph.outputs[0]).width().unwrap_or(0);
        Ok(encoder)
    }

    /// Its one output is `[1, rows, width]`, of which a piece's tokens are the first.
    pub fn build(&self) -> Result<Graph> {
        nn::trace(Graph::default(), || {
            nn::output("embeddings", self.network.forward(&root(&self.weights))?);
            Ok(())
        })
    }

    /// The size of a piece for which a plan serves most others.
    pub fn usual_size(&self) -> usize {
        self.network.usual_size()
    }

    /// The runs of the graph that a recording takes. There are none if it is too short for a token.
    pub fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece> {
        let mut pieces = self.network.pieces(samples);
        pieces.retain(|piece| piece.tokens > 0);
        pieces
    }
}

/// With the encoder's keys. `None` if the model has no audio encoder.
fn family_of(families: &'static [AudioFamily], config: &Json) -> Result<Option<(&'static AudioFamily, Keys<'static>)>> {
    let name = config["model_type"].as_str().unwrap_or_default();
    let family = families.iter().find(|family| family.model_types.contains(&name));
    for pointer in family.map_or(AUDIO_CONFIG, |family| family.configs) {
        if let Some(own) = config.pointer(pointer).filter(|own| own.is_object()) {
            let Some(family) = family else { return unknown(name) };
            let place = format!("config.json{}", pointer.replace('/', ": "));
            return Ok(Some((family, Keys::json(&place, own).aliased(JSON_KEYS))));
        }
    }
    Ok(None)
}

fn projector_type(Gguf { metadata, .. }: &Gguf) -> Result<&str> {
    Ok(metadata.text("clip.audio.projector_type")?.or(metadata.text("clip.projector_type")?).unwrap_or_default())
}

fn unknown<T>(name: &str) -> Result<T> {
    let mut known = PROJECTOR_TYPES.concat();
    known.dedup();
    let known = known.join(", ");
    bail!(UnsupportedArchitecture, "the audio encoder {name} is not supported; those that are: {known}")
}

fn root(weights: &Weights) -> Scope<'_> {
    let root = weights.root();
    if root.is_gguf() { root.aliased(gguf::AUDIO_TENSORS) } else { root }
}

/// The embedding of a position, along axis 2: sines, and then cosines.
fn sinusoid(position: Expr, width: usize) -> Expr {
    let column = Expr::index(2);
    let half = (width / 2).max(2) as i32;
    let angle = position * (&column % half * (-(1e4f32.ln()) / (half - 1) as f32)).exp();
    column.less(half).select(angle.sin(), angle.cos())
}
