//! Muse Glimmer. It has the norms of Gemma 2, gated attention, and positions only in its layers with a window.

use lanecast_base::Result;
use lanecast_ir::Math;
use lanecast_nn::{Activation, Angles, Attention, Heads, Normalizer, Rotary, Scope, Value, gated_mlp, linear_to};

use super::layer_types::{Windows, window};
use super::{CausalLm, DecoderFamily, LmOutputs, llama};

pub const MUSE_GLIMMER: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 2.0),
        ("head_dim", 128.0),
        ("max_position_embeddings", 131_072.0),
        ("rms_norm_eps", 1e-5),
        ("post_norm_eps", 1e-8),
        ("sliding_window", 2048.0),
        ("qk_scale_factor", 3.87),
        ("output_multiplier", 0.196_116_135_138_184_04),
        ("final_logit_softcapping", 20.0),
    ],
    gguf_tensors: &[("post_attention_layernorm", "post_attention_norm"), ("self_attn.gate_proj", "attn_gate")],
    ..DecoderFamily::new("muse-glimmer", &["muse_glimmer"], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys;
    Activation::Silu.expect(keys, "hidden_activation")?;
    let epsilon = keys.need("rms_norm_eps")?;
    let plain = Normalizer::Rms(epsilon);
    let before = Normalizer::OffsetRms(epsilon);
    let after = Normalizer::OffsetRms(keys.need("post_norm_eps")?);
    let heads = Heads::read(keys)?;
    let layers = model.layers;
    let windows = Windows::new(keys, window(keys)?, Box::new(move |index| (layers - 1 - index).is_multiple_of(4)))?;
    let angles = llama::rope(model, &Rotary::read(keys, heads.width)?)?;
    let bases: Vec<f64> = keys.or("layer_rope_theta", Vec::new())?;
    let query_scale: f32 = keys.need("qk_scale_factor")?;

    let x = model.or_given(plain.plain(model.embed_ids(model.tokens()?)?)?)?;
    let x = model.layers(x, &mut |weights, index, x| {
        let window = windows.of(index)?;
        let rotates = bases.get(index).map_or(window.is_some(), |&base| base != 0.0);
        let attention = model.attention(heads, window).rope(if rotates { angles.clone() } else { Angles::zero()? });
        // GGUF's converter makes up weights for the norms of queries and keys, with that scale in them.
        let attention = match keys.is_gguf() {
            true => attention.qk_norm(plain),
            false => attention.scale(query_scale / (heads.width as f32).sqrt()),
        };
        let normed = before.apply(&weights.at("input_layernorm"), x)?;
        let attended = gated_attention(&weights.at("self_attn"), &attention, plain, normed)?;
        let x = x + after.apply(&weights.at("post_attention_layernorm"), attended)?;
        let normed = before.apply(&weights.at("pre_feedforward_layernorm"), x)?;
        let fed = gated_mlp(&weights.at("mlp"), Activation::Silu, normed)?;
        Ok(x + after.apply(&weights.at("post_feedforward_layernorm"), fed)?)
    })?;
    let LmOutputs { hidden, logits } = model.finish(plain, x)?;
    let scale = keys.need(if keys.is_gguf() { "logit_scale" } else { "output_multiplier" })?;
    Ok(LmOutputs { hidden, logits: logits.scaled(scale).softcapped(keys.positive("final_logit_softcapping")?) })
}

fn gated_attention(weights: &Scope, attention: &Attention, norm: Normalizer, x: Value) -> Result<Value> {
    let [mut q, mut k, v] = attention.project(weights, x)?;
    if !weights.is_gguf() {
        q = norm.plain(q)?;
        k = norm.plain(k)?;
    }
    let q = attention.prepare_queries(weights, q)?;
    let attended = attention.attend(q, attention.prepare_memory(weights, k, v)?)?.join_heads()?;
    let gates = linear_to(&weights.at("gate_proj"), x, attended.width())?;
    linear_to(&weights.at("o_proj"), attended * gates.sigmoid(), x.width())
}
