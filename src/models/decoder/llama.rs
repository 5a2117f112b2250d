//! Llama: <https://arxiv.org/abs/2302.13971>. Several families share its layer.

use lanecast_base::Result;
use lanecast_nn::{Activation, Angles, Attention, Experts, Heads, Normalizer, Rotary, Router, Scope, Value, gated_mlp};

use super::{CausalLm, DecoderFamily, LmOutputs};

/// GGUF calls Mistral and Mixtral so too.
pub const LLAMA: DecoderFamily = DecoderFamily::new("llama", &["llama"], build);

/// Its GGUF files are Llama's in all but name.
pub const INTERNLM2: DecoderFamily = DecoderFamily::new("internlm2", &[], build);

/// A block of a layer, from its tensors and its normed input.
pub type Block<'a> = &'a dyn Fn(&Scope, Value) -> Result<Value>;

#[derive(Clone, Copy)]
pub struct Config {
    pub norm: Normalizer,
    pub heads: Heads,
    /// In place of the MLP.
    pub experts: Option<Experts>,
}

impl Config {
    /// Without experts.
    pub fn read(model: &CausalLm) -> Result<Self> {
        Activation::Silu.expect(&model.keys, "hidden_act")?;
        let norm = Normalizer::Rms(model.keys.need("rms_norm_eps")?);
        Ok(Self { norm, heads: Heads::read(&model.keys)?, experts: None })
    }
}

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let config = Config { experts: Experts::read(&model.keys, "num_local_experts")?, ..Config::read(model)? };
    let angles = rope(model, &Rotary::read(&model.keys, config.heads.width)?)?;
    decoder(model, &config, &|_| Ok(model.attention(config.heads, None).rope(angles.clone())))
}

/// GGUF's converter reorders the rows of Llama's queries and keys, so that rotated pairs are neighbours.
pub fn rope(model: &CausalLm, rotary: &Rotary) -> Result<Angles> {
    Ok(model.rope(rotary)?.interleaved(model.weights.is_gguf()))
}

/// A whole model of Llama's layers, with the `attention` that each has by its index.
pub fn decoder(model: &CausalLm, config: &Config, attention: &dyn Fn(usize) -> Result<Attention>) -> Result<LmOutputs> {
    let x = model.embed(1.0)?;
    let x = model.layers(x, &mut |weights, index, x| layer(weights, config, &attention(index)?, x))?;
    model.finish(config.norm, x)
}

/// As `decoder`, with experts in the layers that have a router. `attend` also gets a layer's index.
pub fn with_router(
    model: &CausalLm,
    norm: Normalizer,
    router: Router,
    attend: &dyn Fn(&Scope, usize, Value) -> Result<Value>,
) -> Result<LmOutputs> {
    let x = model.layers(model.embed(1.0)?, &mut |weights, index, x| {
        blocks(weights, norm, x, &|weights, x| attend(weights, index, x), &|weights, x| router.feed_forward(weights, x))
    })?;
    model.finish(norm, x)
}

pub fn layer(weights: &Scope, config: &Config, attention: &Attention, x: Value) -> Result<Value> {
    let feed = |weights: &Scope, x| match config.experts {
        Some(experts) => experts.apply(weights, x),
        None => gated_mlp(&weights.at("mlp"), Activation::Silu, x),
    };
    blocks(weights, config.norm, x, &|weights, x| attention.apply(weights, x), &feed)
}

/// The same with other blocks. `attend` gets the tensors of `self_attn`, and `feed` those of the layer.
pub fn blocks(weights: &Scope, norm: Normalizer, x: Value, attend: Block, feed: Block) -> Result<Value> {
    let x = x + attend(&weights.at("self_attn"), norm.apply(&weights.at("input_layernorm"), x)?)?;
    Ok(x + feed(weights, norm.apply(&weights.at("post_attention_layernorm"), x)?)?)
}
