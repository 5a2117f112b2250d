//! Qwen3.5. Most layers are Gated DeltaNets, <https://arxiv.org/abs/2412.06464>, and the others have gated attention,
//! <https://arxiv.org/abs/2505.06708>.

use lanecast_base::Result;
use lanecast_ir::Math;
use lanecast_nn::{
    Activation, Attention, Experts, Heads, Normalizer, Rotary, Scope, Value, concat, gated_delta_net, gated_mlp,
    linear_to, project,
};

use super::causal_lm::{Axes, scored};
use super::layer_types::{LayerTypes, ends_period, period};
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const QWEN3_5: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 4.0),
        ("head_dim", 256.0),
        ("max_position_embeddings", 32_768.0),
        ("partial_rotary_factor", 0.25),
        ("full_attention_interval", 4.0),
        ("linear_num_key_heads", 16.0),
        ("linear_key_head_dim", 128.0),
        ("linear_num_value_heads", 32.0),
    ],
    keys: &[("num_experts", "num_local_experts")],
    tensors: &[("shared_mlp", "mlp.shared_expert")],
    gguf_tensors: &[
        ("post_attention_layernorm", "post_attention_norm"),
        ("nextn.fc", "nextn.eh_proj"),
        ("nextn.pre_fc_norm_embedding", "nextn.enorm"),
        ("nextn.pre_fc_norm_hidden", "nextn.hnorm"),
        ("nextn.norm", "nextn.shared_head_norm"),
        ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ],
    ..DecoderFamily::new("qwen35", &["qwen3_5_text"], build)
};

pub const QWEN3_5_MOE: DecoderFamily =
    DecoderFamily { architecture: "qwen35moe", model_types: &["qwen3_5_moe_text"], ..QWEN3_5 };

struct Config {
    experts: Option<Experts>,
    norm: Normalizer,
    types: LayerTypes,
    attention: Attention,
    linear_heads: Heads,
}

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys;
    Activation::Silu.expect(keys, "hidden_act")?;
    let norm = Normalizer::OffsetRms(keys.need("rms_norm_eps")?);
    let heads = Heads::read(keys)?;
    let angles = model.mrope(&Rotary::read_partial(keys, heads.width)?, Axes::Interleaved([11, 11, 10]))?;
    let interval = period(keys, "full_attention_interval")?.or(Some(1));
    let config = Config {
        experts: Experts::read(keys, "num_experts")?,
        norm,
        types: LayerTypes::hybrid(keys, Box::new(move |index| ends_period(index, interval)))?,
        attention: model.attention(heads, None).qk_norm(norm).rope(angles),
        linear_heads: Heads::new(
            keys.need("linear_num_value_heads")?,
            keys.need("linear_num_key_heads")?,
            keys.need("linear_key_head_dim")?,
        )?,
    };
    let x = model
        .layers(model.embed(1.0)?, &mut |weights, index, x| layer(weights, &config, config.types.is_full(index)?, x))?;
    let outputs = model.finish(norm, x)?;
    if model.wants_own_head() {
        multi_token_head(model, &config, outputs.hidden)?;
    }
    Ok(outputs)
}

/// One more layer, with a KV cache of its own, which takes each hidden state with the token that follows it, and
/// predicts the one after that: <https://arxiv.org/abs/2412.19437>, section 2.2. GGUF counts it with the others.
fn multi_token_head(model: &CausalLm, config: &Config, hidden: Value) -> Result<()> {
    let in_gguf = model.weights.at("layers").index(model.layers);
    let weights = if in_gguf.is_gguf() { in_gguf.at("nextn") } else { model.root.at("mtp") };
    if !weights.has("fc") {
        return Ok(());
    }
    let block = if in_gguf.is_gguf() { in_gguf } else { weights.at("layers.0") };
    let norm = |name, x| config.norm.apply(&weights.at(name), x);
    let embedded = norm("pre_fc_norm_embedding", model.embed_ids(model.following_tokens()?)?)?;
    let both = concat(&[embedded, norm("pre_fc_norm_hidden", hidden)?], 2)?;
    let x = layer(&block, config, true, linear_to(&weights.at("fc"), both, model.width)?)?;
    model.draft(&[model.guess(model.logits(norm("norm", scored(x)?)?)?, 1)?])
}

fn layer(weights: &Scope, config: &Config, is_full: bool, x: Value) -> Result<Value> {
    let norm = |name, x| config.norm.apply(&weights.at(name), x);
    let normed = norm("input_layernorm", x)?;
    let mixed = match is_full {
        true => gated_attention(&weights.at("self_attn"), &config.attention, normed)?,
        false => gated_delta_net(&weights.at("linear_attn"), config.linear_heads, config.norm.epsilon(), normed)?,
    };
    let x = x + mixed;
    Ok(x + feed_forward(weights, config.experts, norm("post_attention_layernorm", x)?)?)
}

/// Beside the routed experts is a shared one, with a gate.
fn feed_forward(layer: &Scope, experts: Option<Experts>, x: Value) -> Result<Value> {
    let Some(experts) = experts else { return gated_mlp(&layer.at("mlp"), Activation::Silu, x) };
    let routed = experts.route(&layer.at("mlp.gate"), x)?.swiglu(&layer.at("mlp.experts"))?;
    let gate = project(x, layer.rows("mlp.shared_expert_gate", x.width())?)?;
    Ok(routed + gated_mlp(&layer.at("shared_mlp"), Activation::Silu, x)?.expr() * gate.sigmoid())
}

/// `q_proj` also makes a gate for each head's result.
fn gated_attention(weights: &Scope, attention: &Attention, x: Value) -> Result<Value> {
    let Heads { queries, width, .. } = attention.heads();
    let both = linear_to(&weights.at("q_proj"), x, 2 * queries * width)?;
    let [k, v] = attention.project_memory(weights, x)?;
    let [q, gates] = both.split_heads(queries)?.split([width; 2])?;
    let q = attention.prepare_queries(weights, q)?;
    let heads = attention.attend(q, attention.prepare_memory(weights, k, v)?)?;
    // With the tokens first, so that joining the heads copies nothing.
    let gated = heads.move_axis(1, 2)? * gates.move_axis(1, 2)?.sigmoid();
    attention.output(weights, gated.move_axis(2, 1)?, x.width())
}
