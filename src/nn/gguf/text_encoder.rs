//! The text encoders. What the decoders' table has already is not repeated.

use crate::Aliases;

/// Tensors of text encoders.
pub const TEXT_ENCODER_TENSORS: Aliases = &[
    ("model.pooler.dense", "cls"),
    ("model", ""),
    ("embeddings.word_embeddings", "token_embd"),
    ("embeddings.position_embeddings", "position_embd"),
    ("embeddings.token_type_embeddings", "token_types"),
    ("embeddings.LayerNorm", "token_embd_norm"),
    ("encoder.layer", "blk"),
    ("attention.self.query", "attn_q"),
    ("attention.self.key", "attn_k"),
    ("attention.self.value", "attn_v"),
    ("attention.output.dense", "attn_output"),
    ("attention.output.LayerNorm", "attn_output_norm"),
    ("intermediate.dense", "ffn_up"),
    ("output.dense", "ffn_down"),
    ("output.LayerNorm", "layer_output_norm"),
    ("classifier", "cls.output"),
];

/// Their keys, after the architecture's name.
pub const TEXT_ENCODER_KEYS: Aliases = &[("hidden_act", "hidden_activation"), ("is_decoder", "attention.causal")];
