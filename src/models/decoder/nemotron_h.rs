//! Nemotron-H, in which each layer is one block: Mamba-2, attention without positions, an MLP, or experts.
//! <https://arxiv.org/abs/2504.03624>

use lanecast_base::Result;
use lanecast_nn::{Activation, Affinity, Angles, Heads, Normalizer, Router, Scope, Value, linear, mamba2, named_mlp};

use super::{CausalLm, DecoderFamily, LmOutputs, granite_hybrid};

const ACTIVATION: Activation = Activation::SquaredRelu;
const MLP: [&str; 2] = ["up_proj", "down_proj"];

pub const NEMOTRON_H: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 8.0),
        ("head_dim", 128.0),
        ("max_position_embeddings", 4096.0),
        ("rms_norm_eps", 1e-5),
        ("mamba_n_heads", 128.0),
        ("mamba_n_groups", 8.0),
        ("mamba_d_state", 128.0),
        ("num_local_experts", 8.0),
        ("num_experts_per_tok", 2.0),
    ],
    keys: &[
        ("rms_norm_eps", "layer_norm_epsilon"),
        ("head_dim", "attention_head_dim"),
        ("mamba_n_heads", "mamba_num_heads"),
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_state", "ssm_state_size"),
    ],
    tensors: &[
        ("embed_tokens", "embeddings"),
        ("embed_tokens", "embedding"),
        ("input_layernorm", "norm"),
        ("self_attn", "mixer"),
        ("mamba", "mixer"),
        ("mlp", "mixer"),
        ("shared_mlp", "mixer.shared_experts"),
        ("norm", "norm_f"),
    ],
    gguf_tensors: &[("mlp.fc1_latent_proj", "ffn_latent_down"), ("mlp.fc2_latent_proj", "ffn_latent_up")],
    ..DecoderFamily::new("nemotron_h", &["nemotron_h", "nemotron_h_omni"], build)
};

pub const NEMOTRON_H_MOE: DecoderFamily =
    DecoderFamily { architecture: "nemotron_h_moe", model_types: &[], ..NEMOTRON_H };

/// A layer's tensors tell its kind.
fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys;
    ACTIVATION.expect(keys, "mlp_hidden_act")?;
    Activation::Silu.expect(keys, "mamba_hidden_act")?;
    let norm = Normalizer::Rms(keys.get("layer_norm_eps")?.map_or_else(|| keys.need("rms_norm_eps"), Ok)?);
    let mamba_heads = granite_hybrid::mamba_heads(keys)?;
    let attention = model.attention(Heads::read(keys)?, None).rope(Angles::zero()?);
    let router = Router::read(keys, Affinity::Sigmoid, true)?;
    let x = model.layers(model.embed(1.0)?, &mut |weights, _, x| {
        let normed = norm.apply(&weights.at("input_layernorm"), x)?;
        let mixed = if weights.has("mamba.in_proj") {
            mamba2(&weights.at("mamba"), mamba_heads, norm.epsilon(), normed)?
        } else if weights.has("self_attn.o_proj") {
            attention.apply(&weights.at("self_attn"), normed)?
        } else if weights.has("mlp.gate") {
            experts(weights, router, normed)?
        } else {
            named_mlp(&weights.at("mlp"), MLP, ACTIVATION, normed)?
        };
        Ok(x + mixed)
    })?;
    model.finish(norm, x)
}

/// They have no gate, and may work on a narrower copy of the stream.
fn experts(layer: &Scope, router: Router, x: Value) -> Result<Value> {
    let resized = |name, x| if layer.has(name) { linear(&layer.at(name), x) } else { Ok(x) };
    let chosen = router.route(layer, x)?.of(resized("mlp.fc1_latent_proj", x)?)?;
    let weights = layer.at("mlp.experts");
    let [inner, width] = weights.matrix_sizes(if weights.has("up_proj") { "up_proj" } else { "0.up_proj" })?;
    let fed = ACTIVATION.apply(chosen.project(&weights, "up_proj", chosen.tokens, inner)?)?;
    let mixed = chosen.mix(chosen.project(&weights, "down_proj", fed, width)?)?;
    Ok(resized("mlp.fc2_latent_proj", mixed)? + named_mlp(&layer.at("shared_mlp"), MLP, ACTIVATION, x)?)
}
