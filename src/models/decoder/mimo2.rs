//! MiMo-V2, in which most layers have a short window with attention sinks: <https://arxiv.org/abs/2601.02780>

use lanecast_base::Result;
use lanecast_nn::{Affinity, Heads, Normalizer, Rotary, Router, Scope, Value, linear_parts, linear_to};

use super::layer_types::Windows;
use super::{CausalLm, DecoderFamily, LmOutputs, llama};

pub const MIMO2: DecoderFamily = DecoderFamily {
    defaults: &[
        ("head_dim", 192.0),
        ("v_head_dim", 128.0),
        ("max_position_embeddings", 131_072.0),
        ("rms_norm_eps", 1e-5),
        ("partial_rotary_factor", 0.334),
        ("rope_theta", 5e6),
        ("sliding_window", 129.0),
        ("attention_value_scale", 0.707),
        ("num_local_experts", 256.0),
        ("num_experts_per_tok", 8.0),
    ],
    keys: &[("rms_norm_eps", "layernorm_epsilon"), ("rope_local_base_freq", "swa_rope_theta")],
    tensors: &[("sinks", "attention_sink_bias")],
    ..DecoderFamily::new("mimo2", &["mimo_v2_flash"], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys;
    let [value_width, value_scale] = match keys.is_gguf() {
        true => ["attention.value_length", "attention.value_scale"],
        false => ["v_head_dim", "attention_value_scale"],
    };
    let value_width = keys.count(value_width, Heads::MAX)?;
    let value_scale = keys.or(value_scale, 1.0)?;
    let usual = Heads::new(keys.need("num_attention_heads")?, 1, keys.need("head_dim")?)?;
    // The published size counts only the tokens before one's own.
    let size = keys.get::<usize>(if keys.is_gguf() { "sliding_window" } else { "sliding_window_size" })?;
    let window = size.map(|size| size.saturating_add(1)).or(keys.get("sliding_window")?);
    let windows = Windows::new(keys, window, Box::new(|index| index == 0 || (index + 1).is_multiple_of(6)))?;

    let global = Rotary::read_partial(keys, usual.width)?;
    let local_keys = keys.at("rope_parameters")?.at("sliding_attention")?;
    let local_base = keys.or("rope_local_base_freq", 1e4)?;
    let local_base = if keys.is_gguf() { local_base } else { local_keys.or("rope_theta", local_base)? };
    let local = model.rope(&Rotary::plain(local_base, 2 * global.pairs())?)?;
    let global = model.rope(&global)?;

    let norm = Normalizer::Rms(keys.need("rms_norm_eps")?);
    llama::with_router(model, norm, Router::read(keys, Affinity::Sigmoid, true)?, &|weights, index, x| {
        let window = windows.of(index)?;
        let [q, k, v] = project(weights, usual, value_width, x)?;
        let heads = Heads::new(usual.queries, k.size(1).fixed().unwrap_or(0), usual.width)?;
        let mut attention =
            model.attention(heads, window).rope(if window.is_some() { &local } else { &global }.clone());
        if let Some(sinks) = weights.optional("sinks", &[heads.queries])? {
            attention = attention.sinks(sinks);
        }
        let q = attention.prepare_queries(weights, q)?;
        let attended = attention.attend(q, attention.prepare_memory(weights, k, v)?)?;
        Ok(attention.output(weights, attended, model.width)?.scaled(value_scale))
    })
}

/// The layers with a window have more KV heads, which their tensors tell.
fn project(weights: &Scope, Heads { queries, width, .. }: Heads, value_width: usize, x: Value) -> Result<[Value; 3]> {
    let is_fused = weights.has("qkv_proj");
    let count = match is_fused {
        true => weights.matrix_sizes("qkv_proj")?[0].saturating_sub(queries * width) / (width + value_width),
        false => weights.matrix_sizes("k_proj")?[0] / width,
    };
    let widths = [queries * width, count * width, count * value_width];
    let own = |name, index: usize| linear_to(&weights.at(name), x, widths[index]);
    let [q, k, v] = match is_fused {
        true => linear_parts(&weights.at("qkv_proj"), x, widths)?,
        false => [own("q_proj", 0)?, own("k_proj", 1)?, own("v_proj", 2)?],
    };
    Ok([q.split_heads(queries)?, k.split_heads(count)?, v.split_heads(count)?])
}
