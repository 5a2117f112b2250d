//! GLM, which is Llama with RoPE on half of each head: <https://arxiv.org/abs/2406.12793>. GLM-4-0414 adds a norm after
//! each block, and GLM-4.5 experts: <https://arxiv.org/abs/2508.06471>. Their vision models have M-RoPE.

use lanecast_base::Result;
use lanecast_nn::{Activation, Affinity, Angles, Rotary, Router, gated_mlp};

use super::causal_lm::Axes;
use super::llama::{self, Config};
use super::{CausalLm, DecoderFamily, LmOutputs};

const AXES: Axes = Axes::InSections([8, 12, 12]);

pub const GLM: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 2.0),
        ("head_dim", 128.0),
        ("max_position_embeddings", 131_072.0),
        ("rms_norm_eps", 1.5625e-7),
        ("partial_rotary_factor", 0.5),
    ],
    gguf_tensors: &[
        ("mlp.gate_up_proj", "ffn_up"),
        ("post_self_attn_layernorm", "post_attention_norm"),
        ("post_mlp_layernorm", "post_ffw_norm"),
    ],
    ..DecoderFamily::new("chatglm", &["glm"], glm)
};

pub const GLM4: DecoderFamily = DecoderFamily { architecture: "glm4", model_types: &["glm4"], build: glm4, ..GLM };

pub const GLM4V: DecoderFamily = DecoderFamily {
    model_types: &["glm4v", "glm_ocr"],
    defaults: &[("num_key_value_heads", 2.0), ("max_position_embeddings", 32_768.0), ("rms_norm_eps", 1e-5)],
    ..GLM4
};

pub const GLM4_MOE: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 8.0),
        ("max_position_embeddings", 131_072.0),
        ("rms_norm_eps", 1e-5),
        ("partial_rotary_factor", 0.5),
        ("num_local_experts", 128.0),
        ("num_experts_per_tok", 8.0),
    ],
    tensors: &[("shared_mlp", "mlp.shared_experts")],
    gguf_tensors: &[("post_attention_layernorm", "post_attention_norm")],
    ..DecoderFamily::new("glm4moe", &["glm4_moe", "glm4v_moe"], glm4_moe)
};

fn glm(model: &CausalLm) -> Result<LmOutputs> {
    let config = Config::read(model)?;
    let is_fused = model.weights.has("layers.0.self_attn.qkv_proj");
    let attention = model.attention(config.heads, None).fused(is_fused).rope(rope(model, &config)?);
    llama::decoder(model, &config, &|_| Ok(attention.clone()))
}

fn glm4(model: &CausalLm) -> Result<LmOutputs> {
    let config = Config::read(model)?;
    let attention = model.attention(config.heads, None).rope(rope(model, &config)?);
    let x = model.layers(model.embed(1.0)?, &mut |weights, _, x| {
        let norm = |name, x| config.norm.apply(&weights.at(name), x);
        llama::blocks(
            weights,
            config.norm,
            x,
            &|weights, x| norm("post_self_attn_layernorm", attention.apply(weights, x)?),
            &|weights, x| norm("post_mlp_layernorm", gated_mlp(&weights.at("mlp"), Activation::Silu, x)?),
        )
    })?;
    model.finish(config.norm, x)
}

/// A pair's columns are neighbours, except that GGUF's converter parts them for M-RoPE.
fn rope(model: &CausalLm, config: &Config) -> Result<Angles> {
    let rotary = Rotary::read_partial(&model.keys, config.heads.width)?;
    Ok(model.mrope(&rotary, AXES)?.interleaved(!model.keys.is_gguf() || rotary.sections.is_none()))
}

fn glm4_moe(model: &CausalLm) -> Result<LmOutputs> {
    let Config { norm, heads, .. } = Config::read(model)?;
    let router = Router::read(&model.keys, Affinity::Sigmoid, true)?;
    let angles = model.mrope(&Rotary::read_partial(&model.keys, heads.width)?, AXES)?;
    let mut attention = model.attention(heads, None).rope(angles);
    if model.weights.has("layers.0.self_attn.q_norm") {
        attention = attention.qk_norm(norm);
    }
    llama::with_router(model, norm, router, &|weights, _, x| attention.apply(weights, x))
}
