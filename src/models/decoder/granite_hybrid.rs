//! Granite 4, in which layers may have Mamba-2 in place of attention, and experts beside their MLP:
//! <https://github.com/ibm-granite/granite-4.0-language-models>

use lanecast_base::Result;
use lanecast_nn::{Activation, Angles, Experts, Heads, Keys, Rotary, Scope, Value, gated_mlp, mamba2};
use serde_json::Value as Json;

use super::granite::{self, Config};
use super::layer_types::LayerTypes;
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const GRANITE_HYBRID: DecoderFamily = DecoderFamily {
    defaults: &[
        ("attention_multiplier", 1.0),
        ("num_local_experts", 8.0),
        ("num_experts_per_tok", 2.0),
        ("mamba_n_heads", 128.0),
        ("mamba_n_groups", 1.0),
        ("mamba_d_state", 256.0),
    ],
    tensors: &[
        ("shared_mlp.gate_up_proj", "shared_mlp.input_linear"),
        ("shared_mlp.down_proj", "shared_mlp.output_linear"),
        ("mlp.gate", "block_sparse_moe.router.layer"),
        ("mlp.experts.gate_up_proj", "block_sparse_moe.input_linear"),
        ("mlp.experts.down_proj", "block_sparse_moe.output_linear"),
    ],
    ..DecoderFamily::new("granitehybrid", &["granitemoehybrid"], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys;
    let config = Config::read(model)?;
    let types = LayerTypes::hybrid(keys, Box::new(|_| false))?;
    let experts = Experts::read(keys, "num_local_experts")?;
    let angles = if rotates(keys)? { model.rope(&Rotary::read(keys, config.heads.width)?)? } else { Angles::zero()? };
    let attention = config.attention(model, angles);

    let mixer = |weights: &Scope, index, x| match types.is_full(index)? {
        true => attention.apply(&weights.at("self_attn"), x),
        false => mamba2(&weights.at("mamba"), mamba_heads(keys)?, config.norm.epsilon(), x),
    };
    granite::decoder(model, &config, &mixer, &|weights, _, x| feed_forward(weights, experts, x))
}

fn feed_forward(weights: &Scope, experts: Option<Experts>, x: Value) -> Result<Value> {
    match experts {
        Some(experts) => experts.apply(weights, x),
        None => gated_mlp(&weights.at(if weights.is_gguf() { "mlp" } else { "shared_mlp" }), Activation::Silu, x),
    }
}

pub fn mamba_heads(keys: &Keys) -> Result<Heads> {
    // No limit is zero and infinity, which JSON cannot have as a number.
    match keys.get::<Vec<Json>>("time_step_limit")?.as_deref() {
        Some([least, most]) if least.as_f64() == Some(0.0) && !most.is_number() => {}
        Some(_) => return Err(keys.unsupported("time_step_limit")),
        None => {}
    }
    Heads::new(keys.need("mamba_n_heads")?, keys.need("mamba_n_groups")?, keys.need("mamba_d_state")?)
}

fn rotates(keys: &Keys) -> Result<bool> {
    match keys.is_gguf() {
        // The converter marks a model without positions so.
        true => keys.or("rope.scaling.finetuned", true),
        false => Ok(keys.get::<String>("position_embedding_type")?.is_some_and(|kind| kind == "rope")),
    }
}
