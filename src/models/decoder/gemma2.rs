//! Gemma 2: <https://arxiv.org/abs/2408.00118>. The later Gemmas share its norms around each block.

use lanecast_base::Result;
use lanecast_nn::{Activation, Aliases, Heads, Keys, Normalizer, Rotary, Scope, Value, gated_mlp};

use super::layer_types::Windows;
use super::{CausalLm, DecoderFamily, LmOutputs};

pub(super) const GEMMA2: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_attention_heads", 8.0),
        ("num_key_value_heads", 4.0),
        ("head_dim", 256.0),
        ("max_position_embeddings", 8192.0),
        ("query_pre_attn_scalar", 256.0),
        ("sliding_window", 4096.0),
        ("sliding_window_pattern", 2.0),
        ("attn_logit_softcapping", 50.0),
        ("final_logit_softcapping", 30.0),
    ],
    gguf_tensors: GGUF_TENSORS,
    ..DecoderFamily::new("gemma2", &["gemma2"], build)
};

/// In Llama, the norm of this name is the one before the MLP.
pub const GGUF_TENSORS: Aliases = &[("post_attention_layernorm", "post_attention_norm")];

/// Gemma 3 has these too.
pub struct Config {
    pub norm: Normalizer,
    pub heads: Heads,
    pub scale: f32,
    pub windows: Windows,
    pub rope: Rotary,
}

impl Config {
    /// GGUF has no entry for `query_pre_attn_scalar`. It is a head's width, unless the family gives `gguf_scalar`.
    pub fn read(keys: &Keys, gguf_scalar: Option<f32>) -> Result<Self> {
        Activation::TanhGelu.expect(keys, "hidden_activation")?;
        let heads = Heads::read(keys)?;
        let scalar = if keys.is_gguf() { gguf_scalar } else { keys.positive("query_pre_attn_scalar")? };
        Ok(Self {
            norm: Normalizer::OffsetRms(keys.need("rms_norm_eps")?),
            heads,
            scale: scalar.unwrap_or(heads.width as f32).sqrt().recip(),
            windows: Windows::periodic(keys)?,
            rope: Rotary::read(keys, heads.width)?,
        })
    }
}

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let is_27b = model.layers == 46;
    let config = Config::read(&model.keys, is_27b.then_some(144.0))?;
    let softcap = model.keys.positive("attn_logit_softcapping")?;
    // Unlike its successors, it also scales what an encoder gives.
    let x = model.layers(model.embed(1.0)?.scaled((model.width as f32).sqrt()), &mut |weights, index, x| {
        let attention = model
            .attention(config.heads, config.windows.of(index)?)
            .rope(model.rope(&config.rope)?)
            .scale(config.scale)
            .softcap(softcap);
        layer(weights, config.norm, &mut |weights, x| attention.apply(weights, x), x)
    })?;
    finish(model, config.norm, x)
}

pub(super) fn embed(model: &CausalLm) -> Result<Value> {
    model.embed((model.width as f32).sqrt())
}

/// `attention` gets the tensors of `self_attn` and the normed input.
pub fn layer(
    weights: &Scope,
    norm: Normalizer,
    attention: &mut dyn FnMut(&Scope, Value) -> Result<Value>,
    x: Value,
) -> Result<Value> {
    let norm = |name, x| norm.apply(&weights.at(name), x);
    let attended = attention(&weights.at("self_attn"), norm("input_layernorm", x)?)?;
    let x = x + norm("post_attention_layernorm", attended)?;
    let fed = gated_mlp(&weights.at("mlp"), Activation::TanhGelu, norm("pre_feedforward_layernorm", x)?)?;
    Ok(x + norm("post_feedforward_layernorm", fed)?)
}

pub(super) fn finish(model: &CausalLm, norm: Normalizer, x: Value) -> Result<LmOutputs> {
    let LmOutputs { hidden, logits } = model.finish(norm, x)?;
    Ok(LmOutputs { hidden, logits: logits.softcapped(model.keys.positive("final_logit_softcapping")?) })
}
