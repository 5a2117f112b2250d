//! The text encoders: graphs from a padded batch of token ids to one vector for each row, which is an embedding or a
//! classifier's logits. Each family is one row of `FAMILIES`, and reads GGUF and safetensors alike. An ONNX export
//! brings its own graph.

mod bert;
mod dense;
mod embedding_gemma;
mod export;
mod labels;
mod model;
mod modernbert;
mod modules;
mod mpnet;
mod nomic_bert;
mod pooling;
mod recipe;
mod settings;
mod source;

pub use dense::Dense;
pub use export::is_export;
pub use labels::{AnswerTokens, Labels};
use lanecast_base::{Result, bail};
use lanecast_ir::{DType, Expr, Math, dims};
use lanecast_nn::{Aliases, Angles, Attention, Heads, Keys, Rotary, Scope, Value, tabulate};
pub use model::{EncoderGraph, LENGTHS, Readout, TextEncoder};
pub(crate) use modules::{modules, pooling_type};
pub use pooling::Pooling;
pub use recipe::EmbeddingRecipe;
use serde_json::Value as Json;
pub use settings::InputSettings;

use crate::column_of;

/// Of those with one `architecture`, the first reads its GGUF files.
const FAMILIES: &[EncoderFamily] = &[
    bert::BERT,
    bert::ROBERTA,
    bert::DISTILBERT,
    mpnet::MPNET,
    modernbert::MODERNBERT,
    nomic_bert::NOMIC_BERT,
    embedding_gemma::EMBEDDING_GEMMA,
];

const ARCHITECTURES: &[&str] = &column_of!(FAMILIES.architecture);
const MODEL_TYPES: &[&[&str]] = &column_of!(FAMILIES.model_types);

struct EncoderFamily {
    /// GGUF's name for it, and those of transformers.
    architecture: &'static str,
    model_types: &'static [&'static str],
    read: fn(Keys) -> Result<Box<dyn TextNetwork>>,
    /// What else its checkpoints call its tensors.
    tensors: Aliases,
    /// Its tensors in GGUF, where they are not called as `lanecast_nn::gguf` has it.
    gguf_tensors: Aliases,
    /// Modules that they carry for nothing.
    unused: &'static [&'static str],
}

/// What a family's configuration implements.
trait TextNetwork {
    /// The most tokens in a row.
    fn context(&self) -> usize;

    /// The last hidden state, `[rows, columns, width]`.
    fn forward(&self, weights: &Scope, batch: TextBatch) -> Result<Value>;

    /// How its classifier pools, unless the file does not say.
    fn classifier_pooling(&self) -> Option<Pooling> {
        Some(Pooling::Cls)
    }

    /// The logits, `[rows, labels]`, of a pooled hidden state.
    fn classify(&self, _weights: &Scope, _pooled: Value) -> Result<Value> {
        bail!(UnsupportedArchitecture, "a classifier of this family is not supported; {}", crate::AS_A_GRAPH)
    }
}

#[derive(Clone, Copy)]
struct TextBatch {
    /// `[rows, columns]`, with the padding on the right.
    tokens: Value,
    /// `[rows, 2]`: how many tokens are not padding, and how many of those have the token type 0.
    lengths: Value,
}

impl TextBatch {
    /// Of row `Expr::index(0)`.
    fn length(self) -> Expr {
        self.lengths.at([Expr::index(0), 0.into()])
    }

    /// Of column `Expr::index(1)` in that row.
    fn token_type(self) -> Expr {
        Expr::index(1).less(self.lengths.at([Expr::index(0), 1.into()])).select(0, 1)
    }

    /// It sees no padding.
    fn attention(self, heads: Heads) -> Result<Attention> {
        // Each row's first position, which is zero, and its length.
        let lengths = tabulate(DType::I32, &dims![self.tokens.size(0), 2], Expr::index(1) * self.length())?;
        Ok(Attention::new(heads).lengths(Some(lengths)))
    }

    fn rope(self, rotary: &Rotary, context: usize) -> Result<Angles> {
        rotary.range(context, &0.into(), &self.tokens.size(1))
    }
}

/// Whether a `config.json` is that of a family here.
pub fn is_known(config: &Json) -> bool {
    MODEL_TYPES.iter().any(|names| names.contains(&model_type(config)))
}

/// The same for a GGUF's `general.architecture`.
pub fn is_architecture(name: &str) -> bool {
    ARCHITECTURES.contains(&name)
}

/// EmbeddingGemma has the name of the decoder that it was made from.
fn model_type(config: &Json) -> &str {
    match config["model_type"].as_str().unwrap_or_default() {
        "gemma3_text" if config["use_bidirectional_attention"] == true => embedding_gemma::NAME,
        own => own,
    }
}

/// `max_position_embeddings`, of a family with RoPE.
fn rope_context(keys: &Keys) -> Result<usize> {
    keys.count("max_position_embeddings", 1 << 18)
}
