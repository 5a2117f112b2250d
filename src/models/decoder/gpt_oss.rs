//! gpt-oss: <https://arxiv.org/abs/2508.10925>

use lanecast_base::Result;
use lanecast_ir::{Expr, Math};
use lanecast_nn::{self as nn, Aliases, Angles, Experts, Heads, Keys, Normalizer, Rotary, Scope, Value};
use serde_json::json;

use super::layer_types::Windows;
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const GPT_OSS: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 8.0),
        ("head_dim", 64.0),
        ("max_position_embeddings", 131_072.0),
        ("rms_norm_eps", 1e-5),
        ("rope_theta", 150_000.0),
        ("sliding_window", 128.0),
        ("sliding_window_pattern", 2.0),
        ("num_local_experts", 128.0),
        ("num_experts_per_tok", 4.0),
    ],
    tensors: &[("gate_up_proj.bias", "gate_up_proj_bias"), ("down_proj.bias", "down_proj_bias")],
    gguf_tensors: &[("post_attention_layernorm", "post_attention_norm")],
    ..DecoderFamily::new("gpt-oss", &["gpt_oss"], build)
};

const IN_MXFP4: Aliases = &[("gate_up_proj.weight", "gate_up_proj_blocks"), ("down_proj.weight", "down_proj_blocks")];

struct Config {
    norm: Normalizer,
    heads: Heads,
    windows: Windows,
    angles: Angles,
    experts: Experts,
    swiglu: ClampedSwiglu,
}

/// It clamps both inputs to `limit`, and steepens the sigmoid by `alpha`.
#[derive(Clone, Copy)]
pub struct ClampedSwiglu {
    limit: f32,
    alpha: f32,
}

impl ClampedSwiglu {
    pub fn read(keys: &Keys) -> Result<Self> {
        Ok(Self {
            limit: keys.positive("swiglu_limit")?.unwrap_or(7.0),
            alpha: keys.positive("swiglu_alpha")?.unwrap_or(1.702),
        })
    }

    pub fn of(self, gate: Value, up: Value) -> Expr {
        let gate = gate.minimum(self.limit);
        (&gate * self.alpha).sigmoid() * gate * (up.limited(-self.limit, self.limit) + 1.0)
    }
}

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys;
    let heads = Heads::read(keys)?;
    let config = Config {
        norm: Normalizer::Rms(keys.need("rms_norm_eps")?),
        heads,
        windows: Windows::periodic(keys)?,
        angles: model.rope(&Rotary::read(&with_yarn(keys), heads.width)?)?,
        experts: Experts::read(keys, "num_local_experts")?
            .ok_or_else(|| keys.invalid("num_local_experts", "1 or more"))?,
        swiglu: ClampedSwiglu::read(keys)?,
    };
    let x = model.layers(model.embed(1.0)?, &mut |weights, index, x| layer(model, &config, weights, index, x))?;
    model.finish(config.norm, x)
}

/// Its YaRN does not round the ends of its ramp, which GGUF has no entry for.
fn with_yarn<'a>(keys: &Keys<'a>) -> Keys<'a> {
    let keys = keys.clone();
    if keys.is_gguf() {
        return keys.with("truncate", false.into());
    }
    if keys.has("rope_scaling") || keys.has("rope_parameters") {
        return keys;
    }
    let usual = json!({"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false});
    keys.with("rope_scaling", usual)
}

fn layer(model: &CausalLm, config: &Config, weights: &Scope, index: usize, x: Value) -> Result<Value> {
    let norm = |name, x| config.norm.apply(&weights.at(name), x);
    let attended = model
        .attention(config.heads, config.windows.of(index)?)
        .rope(config.angles.clone())
        .sinks(weights.constant("self_attn.sinks", &[config.heads.queries])?)
        .apply(&weights.at("self_attn"), norm("input_layernorm", x)?)?;
    let x = x + attended;
    Ok(x + experts(config, &weights.at("mlp"), norm("post_attention_layernorm", x)?)?)
}

fn experts(config: &Config, weights: &Scope, x: Value) -> Result<Value> {
    let &Config { experts: Experts { count, .. }, swiglu, .. } = config;
    let routing = config.experts.route(&weights.at("router"), x)?;
    let weights = weights.at("experts");
    let weights = if weights.has("down_proj_blocks") { weights.aliased(IN_MXFP4) } else { weights.transposed() };
    let linear = |name, x: Value, outputs| {
        let stack = weights.at(name).matrix("weight", &[count, outputs, x.width()])?;
        let bias = weights.at(name).constant("bias", &[count, outputs])?;
        routing.linear(x, stack, Some(bias.flatten()?))
    };

    let [_, inner] = weights.matrix_sizes("down_proj.weight")?;
    // In a checkpoint the gate's and up's outputs take turns. GGUF's converter parts them.
    let [gate, up] = if weights.is_gguf() {
        [linear("gate_proj", routing.tokens, inner)?, linear("up_proj", routing.tokens, inner)?]
    } else {
        let pairs = linear("gate_up_proj", routing.tokens, 2 * inner)?.unflatten(&[inner, 2])?;
        [pairs.pick(3, 0)?, pairs.pick(3, 1)?]
    };
    routing.mix(linear("down_proj", nn::map(swiglu.of(gate, up))?, x.width())?)
}
