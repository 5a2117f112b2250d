//! Step 3.5 and 3.7, whose heads each have a gate: <https://arxiv.org/abs/2602.10604>

use lanecast_base::Result;
use lanecast_ir::{Expr, Math};
use lanecast_nn::{
    Affinity, Attention, Heads, Keys, Normalizer, Rotary, Router, Scope, Value, gated_mlp_by, linear_to,
};
use serde_json::Value as Json;

use super::layer_types::{Windows, window};
use super::{CausalLm, DecoderFamily, LmOutputs, llama};

pub const STEP3_5: DecoderFamily = DecoderFamily {
    defaults: &[
        ("head_dim", 128.0),
        ("max_position_embeddings", 128_000.0),
        ("rms_norm_eps", 1e-5),
        ("num_local_experts", 288.0),
        ("num_experts_per_tok", 8.0),
    ],
    keys: &[
        ("n_routed_experts", "moe_num_experts"),
        ("num_experts_per_tok", "moe_top_k"),
        ("routed_scaling_factor", "moe_router_scaling_factor"),
    ],
    tensors: &[
        ("mlp.gate.e_score_correction_bias", "moe.router_bias"),
        ("mlp.gate", "moe.gate"),
        ("mlp.experts", "moe"),
        ("shared_mlp", "share_expert"),
    ],
    gguf_tensors: &[("self_attn.g_proj", "attn_gate")],
    ..DecoderFamily::new("step35", &["step3p5", "step3p7"], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys;
    let norm = Normalizer::OffsetRms(keys.need("rms_norm_eps")?);
    let width = keys.count("head_dim", Heads::MAX)?;
    let windows = Windows::new(keys, window(keys)?, Box::new(|_| true))?;
    let router = Router::read(keys, Affinity::Sigmoid, true)?;
    let [routed_limits, shared_limits] = match keys.is_gguf() {
        true => ["swiglu_clamp_exp", "swiglu_clamp_shexp"],
        false => ["swiglu_limits", "swiglu_limits_shared"],
    }
    .map(|key| keys.or(key, Vec::<Json>::new()));
    let limits = [routed_limits?, shared_limits?];

    let mut angles = [None, None];
    let x = model.layers(model.embed(1.0)?, &mut |weights, index, x| {
        let window = windows.of(index)?;
        let angles = match &mut angles[usize::from(window.is_some())] {
            Some(known) => known,
            first => first.insert(model.rope(&rotary(keys, index, window.is_some(), width)?)?),
        };
        let count = |name| weights.at("self_attn").matrix_sizes(name).map(|[outputs, _]| outputs / width);
        let heads = Heads::new(count("q_proj")?, count("k_proj")?, width)?;
        let attention = model.attention(heads, window).qk_norm(norm).rope(Clone::clone(angles));
        let limits = limits.each_ref().map(|all| all.get(index).and_then(Json::as_f64).filter(|&limit| limit != 0.0));
        let attend = |weights: &Scope, x| gated_attention(weights, &attention, x);
        llama::blocks(weights, norm, x, &attend, &|weights, x| feed_forward(weights, router, limits, x))
    })?;
    model.finish(norm, x)
}

/// That of the layer at `index`, and of all of its kind. Only those without a window are scaled.
fn rotary(keys: &Keys, index: usize, is_local: bool, width: usize) -> Result<Rotary> {
    let mut keys = keys.clone();
    if keys.is_gguf() && !is_local {
        // The converter knows only models that turn half of a head there, and pads the factors to all of it.
        let factors = keys.get::<Vec<f64>>("rope_freqs")?.map(|all| Vec::from_iter(all.into_iter().take(width / 4)));
        keys = keys.with("rope_freqs", factors.into()).with("rope.dimension_count", (width / 2).into());
    }
    // The published configuration has these for each layer.
    if let Ok(Some(bases)) = keys.get::<Vec<f64>>("rope_theta") {
        let base = bases.get(index).copied().ok_or_else(|| keys.invalid("rope_theta", "one for each layer"))?;
        let part = keys.or("partial_rotary_factors", Vec::new())?.get(index).copied().unwrap_or(1.0f64);
        if is_local {
            return Rotary::plain(base, (part * width as f64) as usize);
        }
        keys = keys.with("rope_theta", base.into()).with("partial_rotary_factor", part.into());
    }
    if is_local { Rotary::read_local(&keys, width) } else { Rotary::read_partial(&keys, width) }
}

fn gated_attention(weights: &Scope, attention: &Attention, x: Value) -> Result<Value> {
    let [q, k, v] = attention.project(weights, x)?;
    let heads = attention.attend(attention.prepare_queries(weights, q)?, attention.prepare_memory(weights, k, v)?)?;
    let gates = linear_to(&weights.at("g_proj"), x, attention.heads().queries)?.unsqueeze(3)?;
    attention.output(weights, (heads.move_axis(1, 2)? * gates.sigmoid()).move_axis(2, 1)?, x.width())
}

/// A few layers limit their SwiGLUs: those of the routed experts, and the others.
fn feed_forward(layer: &Scope, router: Router, [routed, shared]: [Option<f64>; 2], x: Value) -> Result<Value> {
    if routed.is_none() && shared.is_none() {
        return router.feed_forward(layer, x);
    }
    let swiglu = |limit: Option<f64>, gate: Value, up: Value| -> Expr {
        let limit = limit.map_or(f32::MAX, |limit| limit as f32);
        gate.silu().minimum(limit) * up.limited(-limit, limit)
    };
    let dense = |name| gated_mlp_by(&layer.at(name), x, &|gate, up| swiglu(shared, gate, up));
    if !layer.has("mlp.gate") {
        return dense("mlp");
    }
    let mixed = router.route(layer, x)?.gated(&layer.at("mlp.experts"), &|gate, up| swiglu(routed, gate, up))?;
    Ok(mixed + dense("shared_mlp")?)
}
