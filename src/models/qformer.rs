//! The Q-Former of BLIP-2, <https://arxiv.org/abs/2301.12597>, which Granite has for images and for sound.

use lanecast_base::Result;
use lanecast_nn::{Activation, Aliases, Attention, Heads, Scope, Value, layer_norm, linear, named_mlp};

const GGUF_TENSORS: Aliases = &[
    ("attention.attention.query", "self_attn_q"),
    ("attention.attention.key", "self_attn_k"),
    ("attention.attention.value", "self_attn_v"),
    ("attention.output.dense", "self_attn_out"),
    ("attention.output.LayerNorm", "self_attn_norm"),
    ("crossattention.attention.query", "cross_attn_q"),
    ("crossattention.attention.key", "cross_attn_k"),
    ("crossattention.attention.value", "cross_attn_v"),
    ("crossattention.output.dense", "cross_attn_out"),
    ("crossattention.output.LayerNorm", "cross_attn_norm"),
    ("intermediate_query.dense", "ffn_up"),
    ("output_query.dense", "ffn_down"),
    ("output_query.LayerNorm", "ffn_norm"),
];

#[derive(Clone, Copy)]
pub struct QFormer {
    pub head_width: usize,
    pub epsilon: f32,
}

impl QFormer {
    /// In each window of a batch, the queries attend to each other and then to the `source`.
    pub fn layer(self, weights: &Scope, queries: Value, source: Value) -> Result<Value> {
        let weights = &weights.clone().aliased(if weights.is_gguf() { GGUF_TENSORS } else { &[] });
        let queries = self.attend(&weights.at("attention"), queries, queries)?;
        let queries = self.attend(&weights.at("crossattention"), queries, source)?;
        let fed = named_mlp(weights, ["intermediate_query.dense", "output_query.dense"], Activation::Gelu, queries)?;
        layer_norm(&weights.at("output_query.LayerNorm"), queries + fed, self.epsilon)
    }

    /// As BERT has it, with the norm after the sum.
    fn attend(self, weights: &Scope, x: Value, source: Value) -> Result<Value> {
        let heads = Heads::dividing(x.width(), (x.width() / self.head_width).max(1))?;
        let project = |name, x| linear(&weights.at("attention").at(name), x)?.split_heads(heads.queries);
        let memory = [project("key", source)?, project("value", source)?];
        let attended = Attention::new(heads).attend(project("query", x)?, memory)?.join_heads()?;
        layer_norm(&weights.at("output.LayerNorm"), x + linear(&weights.at("output.dense"), attended)?, self.epsilon)
    }
}
