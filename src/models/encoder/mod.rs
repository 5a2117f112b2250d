//! The text encoders: graphs from a padded batch of token ids to one vector for each row. Each family is one row of
//! `FAMILIES`, and reads GGUF and safetensors alike. An ONNX export brings its own graph.

mod bert;
mod export;
mod model;
mod pooling;
mod recipe;
mod source;

pub use export::is_export;
use lanecast_base::{Result, bail};
use lanecast_io::format::Tensors;
use lanecast_nn::{Aliases, Keys, Scope, Value};
pub use model::{EncoderGraph, LENGTHS, TextEncoder};
pub use pooling::Pooling;
pub use recipe::EmbeddingRecipe;
use serde_json::Value as Json;

use crate::column_of;

/// Of those with one `architecture`, the first reads its GGUF files.
const FAMILIES: &[EncoderFamily] = &[bert::BERT, bert::ROBERTA, bert::DISTILBERT];

const ARCHITECTURES: &[&str] = &column_of!(FAMILIES.architecture);
const MODEL_TYPES: &[&[&str]] = &column_of!(FAMILIES.model_types);

/// The heads of tasks, whose models were not trained to embed. The last two are GGUF's.
const TASK_HEADS: [&str; 5] = ["classifier.", "pre_classifier.", "qa_outputs.", "cls.output.", "cls.weight"];

struct EncoderFamily {
    /// GGUF's name for it, and those of transformers.
    architecture: &'static str,
    model_types: &'static [&'static str],
    read: fn(Keys) -> Result<Box<dyn TextNetwork>>,
    /// What else its checkpoints call its tensors.
    tensors: Aliases,
    /// Modules that they carry for nothing.
    unused: &'static [&'static str],
}

/// What a family's configuration implements.
trait TextNetwork {
    /// The most tokens in a row.
    fn context(&self) -> usize;

    /// The last hidden state, `[rows, columns, width]`.
    fn forward(&self, weights: &Scope, batch: TextBatch) -> Result<Value>;
}

#[derive(Clone, Copy)]
struct TextBatch {
    /// `[rows, columns]`, with the padding on the right.
    tokens: Value,
    /// `[rows]`: how many tokens are not padding.
    lengths: Value,
}

/// Whether a `config.json` is that of a family here.
pub fn is_known(config: &Json) -> bool {
    MODEL_TYPES.iter().copied().flatten().any(|name| config["model_type"] == *name)
}

/// The same for a GGUF's `general.architecture`.
pub fn is_architecture(name: &str) -> bool {
    ARCHITECTURES.contains(&name)
}

pub fn check_headless(tensors: &Tensors) -> Result<()> {
    match tensors.keys().filter(|name| TASK_HEADS.iter().any(|head| name.starts_with(head))).max() {
        Some(name) => bail!(
            UnsupportedArchitecture,
            "tensor {name} is the head of a reranker or a classifier, which is not supported; it is no embedding model"
        ),
        None => Ok(()),
    }
}
