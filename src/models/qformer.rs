//! The Q-Former of BLIP-2, <https://arxiv.org/abs/2301.12597>, which Granite has for images and for sound.

use lanecast_base::Result;
use lanecast_nn::{Activation, Attention, Heads, Scope, Value, layer_norm, linear, named_mlp};

#[derive(Clone, Copy)]
pub struct QFormer {
    pub head_width: usize,
    pub epsilon: f32,
}

impl QFormer {
    /// In each window of a batch, the queries attend to each other and then to the `source`.
    pub fn layer(self, weights: &Scope, queries: Value, source: Value) -> Result<Value> {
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
