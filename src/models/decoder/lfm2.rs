//! LFM2, in which most layers have a short convolution in place of attention: <https://arxiv.org/abs/2511.23404>

use lanecast_base::Result;
use lanecast_nn::{
    Activation, Heads, Keys, Normalizer, Rotary, Scope, Value, depthwise_causal_conv, gated_mlp, linear_parts,
    linear_to,
};

use super::layer_types::LayerTypes;
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const LFM2: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 8.0),
        ("max_position_embeddings", 128_000.0),
        ("norm_eps", 1e-5),
        ("rope_theta", 1e6),
    ],
    keys: &[("tie_word_embeddings", "tie_embedding")],
    tensors: &[
        ("norm", "embedding_norm"),
        ("input_layernorm", "operator_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("q_norm", "q_layernorm"),
        ("k_norm", "k_layernorm"),
        ("o_proj", "out_proj"),
        ("mlp.gate_proj", "feed_forward.w1"),
        ("mlp.down_proj", "feed_forward.w2"),
        ("mlp.up_proj", "feed_forward.w3"),
    ],
    gguf_tensors: &[("norm", "token_embd_norm")],
    ..DecoderFamily::new("lfm2", &["lfm2"], build)
};

struct Config {
    norm: Normalizer,
    heads: Heads,
    types: LayerTypes,
    rope: Rotary,
}

impl Config {
    fn read(keys: &Keys) -> Result<Self> {
        Activation::Silu.expect(keys, "hidden_act")?;
        let heads = Heads::read(keys)?;
        let full: Option<Vec<usize>> = keys.get("full_attn_idxs")?;
        let is_full = move |index| full.as_ref().is_none_or(|full| full.contains(&index));
        Ok(Self {
            norm: Normalizer::Rms(keys.need("norm_eps")?),
            heads,
            types: LayerTypes::hybrid(keys, Box::new(is_full))?,
            rope: Rotary::read(keys, heads.width)?,
        })
    }
}

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let config = Config::read(&model.keys)?;
    let attention = model.attention(config.heads, None).qk_norm(config.norm).rope(model.rope(&config.rope)?);
    let x = model.layers(model.embed(1.0)?, &mut |weights, index, x| {
        let norm = |name, x| config.norm.apply(&weights.at(name), x);
        let normed = norm("input_layernorm", x)?;
        let mixed = match config.types.is_full(index)? {
            true => attention.apply(&weights.at("self_attn"), normed)?,
            false => short_conv(&weights.at("conv"), normed)?,
        };
        let x = x + mixed;
        Ok(x + gated_mlp(&weights.at("mlp"), Activation::Silu, norm("post_attention_layernorm", x)?)?)
    })?;
    model.finish(config.norm, x)
}

/// A convolution between two gates.
fn short_conv(weights: &Scope, x: Value) -> Result<Value> {
    let width = x.width();
    let [before, after, x] = linear_parts(&weights.at("in_proj"), x, [width; 3])?;
    let convolved = depthwise_causal_conv(&weights.at("conv"), before * x)?;
    linear_to(&weights.at("out_proj"), convolved * after, width)
}
