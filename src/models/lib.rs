//! The model families, one file each, written with `lanecast_nn`: text decoders, text encoders, and the models of
//! images and sound. A decoder may also be an ONNX graph that someone has exported.

pub mod adapter;
pub mod audio;
mod decoder;
pub mod encoder;
mod exported;
mod qformer;
mod role;
pub mod vision;

use std::cell::OnceCell;

use decoder::DecoderFamily;
pub use decoder::{Linear, Linears};
use lanecast_base::{Result, ensure, parts};
use lanecast_io::format::{Content, ModelFile};
use lanecast_io::source::Location;
use lanecast_ir::{DType, Graph, Storage, Symbol, Value, dims, names};
use lanecast_onnx as onnx;
use role::AS_A_GRAPH;
pub use role::{Role, Scoring, Task};
use serde_json::Value as Json;

/// One field of each row of a table of families, copied at compile time. A wasm module that only tells models apart
/// reads that, and so leaves the families' code to its parts.
macro_rules! column_of {
    ($families:ident.$field:ident) => {{
        let mut column = [$families[0].$field; $families.len()];
        let mut index = 1;
        while index < column.len() {
            column[index] = $families[index].$field;
            index += 1;
        }
        column
    }};
}
use column_of;

/// The first steps of the names of a vision encoder's tensors, which a checkpoint may keep beside its decoder's.
const VISION_PARTS: &[&str] = &[
    "v",
    "mm",
    "vision_tower",
    "vision_model",
    "visual",
    "connector",
    "multi_modal_projector",
    "merger",
    "embed_vision",
    "vision_embedder",
    "layerwise_projectors",
    "spatial_projectors",
    "image_newline",
    "adapter",
    "aligner",
    "mlp1",
    "mlp_AR",
    "mm_projector",
    "patch_merge_mlp",
    "projector",
    "qwen2_model",
    "resampler",
    "sam_model",
    "view_seperator",
    "vision_adapter",
    "vision_encoder",
    "vision_final_layernorm",
    "vision_projection",
    "vit",
    "vit_large_projector",
];

/// Decoders and encoders each have two tables of families, in different parts of a wasm module. So a page that runs one
/// of the usual families downloads none of the others.
#[derive(Clone, Copy, PartialEq)]
pub enum Shelf {
    Usual,
    More,
}

/// A graph from token ids to logits, with its caches and other states.
pub struct Decoder {
    pub graph: Graph,
    pub tokens: Value,
    /// `[1, tokens, vocabulary]`, for each token or for the last.
    pub logits: Value,
    /// `[1, tokens, width]`, after the last norm. An ONNX decoder has none.
    pub hidden: Option<Value>,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// Its outputs are further inputs of `graph`: choices by the sequence's length, such as LongRoPE's of its
    /// tables. They are apart because all chunks of a prompt must choose as the whole prompt does.
    pub switches: Graph,
    pub head: Option<DraftHead>,
    /// A step must have room for so many tokens, if those of an image see each other.
    pub longest_image: usize,
    /// The first node of each layer.
    pub layer_starts: Vec<usize>,
}

/// A multi-token head: a part of a decoder's graph that guesses the tokens after the next one.
#[derive(Clone, Copy)]
pub struct DraftHead {
    /// The input `names::FOLLOWING_TOKENS`.
    pub following: Value,
    /// `[scored, depth]`, as `names::DRAFT`.
    pub drafts: Value,
}

/// Which multi-token head to build.
#[derive(Clone, Copy)]
pub enum Head<'a> {
    None,
    /// That among the model's own tensors, if there is one.
    Own,
    /// Gemma 4's, which has files of its own. Those of safetensors come with their `config.json`.
    Assistant(&'a ModelFile, &'a Json),
}

/// Embeddings that an encoder gives for some of a decoder's tokens.
pub struct InputEmbeddings {
    pub width: usize,
    /// Beside the embedding, a token has a vector to add before each of these layers.
    pub layers: Vec<usize>,
    /// The decoder's `embedding_multiplier` does not apply to them.
    pub are_scaled: bool,
    /// Their positions spread over height and width, if the decoder's have such axes.
    pub have_axes: bool,
    /// The most tokens of an image, for a decoder in which they see each other.
    pub most_tokens: usize,
}

impl InputEmbeddings {
    pub fn plain(width: usize) -> Self {
        Self { width, layers: Vec::new(), are_scaled: false, have_axes: false, most_tokens: 0 }
    }

    pub fn with_axes(width: usize) -> Self {
        Self { have_axes: true, ..Self::plain(width) }
    }

    pub fn all(&self) -> usize {
        self.width * (self.layers.len() + 1)
    }
}

#[derive(Clone, Copy)]
pub struct Options<'a> {
    pub cache: Storage,
    /// Position tables need not reach further than this.
    pub context: usize,
    /// Whether the logits will be read. An embedder may have no output layer.
    pub logits: bool,
    pub input_embeddings: Option<&'a InputEmbeddings>,
    pub head: Head<'a>,
    /// Where to put what an adapter needs to know of the model, if that is wanted.
    pub linears: Option<&'a OnceCell<Linears>>,
}

/// Whether a `config.json` describes an architecture that we can build.
pub fn is_known(config: &Json) -> bool {
    decoder::is_known(config) || encoder::is_known(config) || audio::whisper::is_known(config)
}

/// Whether it is the drafter of a Gemma 4, and no model in its own right.
pub fn is_assistant(file: &ModelFile, config: &Json) -> bool {
    architecture(file) == Some("gemma4-assistant") || is_assistant_config(config)
}

pub fn is_assistant_config(config: &Json) -> bool {
    ["gemma4_assistant", "gemma4_unified_assistant"].iter().any(|&name| config["model_type"] == name)
}

/// Whether it is a GGUF whose drafter may lie beside it.
pub fn may_have_assistant(file: &ModelFile) -> bool {
    architecture(file) == Some("gemma4")
}

/// The part of a `config.json` that reads and writes text. Qwen2.5-Omni has another beside it, which speaks.
fn thinker(config: &Json) -> &Json {
    config.get("thinker_config").filter(|_| config["model_type"] == "qwen2_5_omni").unwrap_or(config)
}

fn architecture(file: &ModelFile) -> Option<&str> {
    let Content::Gguf(gguf) = &file.content else { return None };
    gguf.metadata.text("general.architecture").ok()?
}

/// Lets a page fetch the part that [`decoder`] will need while it reads the tokenizer. A failure can wait until then.
pub async fn prefetch(file: &ModelFile, location: &Location, role: Role) {
    if (role.generates() || role == Role::PooledDecoder) && !matches!(file.content, Content::Onnx(_)) {
        let config = if architecture(file).is_some() { Ok(Json::Null) } else { file.config(location).await };
        _ = with_families(decoder::shelf(architecture(file), &config.unwrap_or_default()), async |_| Ok(())).await;
    }
}

async fn with_families<T>(shelf: Shelf, work: impl AsyncFnOnce(&[DecoderFamily]) -> Result<T>) -> Result<T> {
    match shelf {
        Shelf::Usual => parts::decoders(async || work(decoder::FAMILIES).await).await,
        Shelf::More => parts::more_decoders(async || work(decoder::MORE_FAMILIES).await).await,
    }
}

pub async fn decoder(file: &ModelFile, location: &Location, options: Options<'_>) -> Result<Decoder> {
    match &file.content {
        Content::Gguf(gguf) => {
            let shelf = decoder::shelf(architecture(file), &Json::Null);
            with_families(shelf, async |families| decoder::from_gguf(families, gguf, options).await).await
        }
        Content::Safetensors(tensors) => {
            let config = file.config(location).await?;
            ensure!(!config.is_null(), NotFound, "config.json was not found in {}", location.name());
            let build = async |families: &[_]| decoder::from_safetensors(families, &config, tensors, options).await;
            with_families(decoder::shelf(None, &config), build).await
        }
        Content::Onnx(header) => {
            let import = async || {
                let model = onnx::OnnxFile::open(header, location).await?;
                let embedding = exported::embedding_beside(&model, &file.path, location).await?;
                exported::decoder(&model, embedding, options.cache).await
            };
            parts::onnx(import).await
        }
    }
}

fn tokens_input(graph: &mut Graph) -> Result<Value> {
    graph.input(names::TOKENS, DType::I32, dims![1, Symbol::New])
}
