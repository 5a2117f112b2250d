//! Qwen3 with experts, <https://arxiv.org/abs/2505.09388>, and Qwen3-VL with them.

use lanecast_base::Result;
use lanecast_nn::{Experts, Rotary, Scope, with_shared};

use super::causal_lm::Axes;
use super::layer_types::{ends_period, period};
use super::llama::{self, Config};
use super::{CausalLm, DecoderFamily, LmOutputs, qwen2};

pub const QWEN3_MOE: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 4.0),
        ("max_position_embeddings", 32_768.0),
        ("sliding_window", 4096.0),
        ("num_experts", 128.0),
        ("num_experts_per_tok", 8.0),
    ],
    keys: &[("num_experts", "num_local_experts")],
    ..DecoderFamily::new("qwen3moe", &["qwen3_moe"], |model| build(model, false))
};

pub const QWEN3_VL_MOE: DecoderFamily = DecoderFamily {
    architecture: "qwen3vlmoe",
    model_types: &["qwen3_vl_moe"],
    defaults: &[
        ("max_position_embeddings", 128_000.0),
        ("rope_theta", 5e5),
        ("num_experts", 60.0),
        ("num_experts_per_tok", 4.0),
    ],
    build: |model| build(model, true),
    ..QWEN3_MOE
};

fn build(model: &CausalLm, is_vl: bool) -> Result<LmOutputs> {
    let keys = &model.keys;
    let dense = Config::read(model)?;
    // GGUF has no entry for this, and all published models set it.
    let normalized = is_vl || keys.or("norm_topk_prob", keys.is_gguf())?;
    let experts = Experts::read(keys, "num_experts")?.map(|experts| Experts { normalized, ..experts });
    let sparse_step = period(keys, "decoder_sparse_step")?.or(Some(1));
    let dense_layers: Vec<usize> = keys.or("mlp_only_layers", Vec::new())?;

    let angles = model.mrope(&Rotary::read(keys, dense.heads.width)?, Axes::Interleaved([24, 20, 20]))?;
    let attention = model.attention(dense.heads, qwen2::window(keys)?).qk_norm(dense.norm).rope(angles);
    let x = model.layers(model.embed(1.0)?, &mut |weights, index, x| {
        let is_sparse = ends_period(index, sparse_step) && !dense_layers.contains(&index);
        let Some(experts) = experts.filter(|_| is_sparse) else { return llama::layer(weights, &dense, &attention, x) };
        let feed = |layer: &Scope, x| {
            // Qwen3-VL was published with its experts' matrices turned.
            let stacks = layer.at("mlp.experts");
            let is_turned = is_vl && stacks.matrix_sizes("down_proj").is_ok_and(|[_, last]| last == model.width);
            let stacks = if is_turned { stacks.transposed() } else { stacks };
            with_shared(layer, x, experts.route(&layer.at("mlp.gate"), x)?.swiglu(&stacks)?)
        };
        llama::blocks(weights, dense.norm, x, &|weights, x| attention.apply(weights, x), &feed)
    })?;
    model.finish(dense.norm, x)
}
