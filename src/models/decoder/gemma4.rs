//! Gemma 4: <https://ai.google.dev/gemma/docs/core>. It has Gemma 2's layer, Gemma 3n's per-layer embeddings and shared
//! caches, and wider heads in the layers without a window.

use lanecast_base::{Result, bail};
use lanecast_ir::Math;
use lanecast_nn::{Activation, Experts, Heads, Keys, Normalizer, Rotary, Scope, Value, concat, gated_mlp, linear_to};
use serde_json::{Value as Json, json};

use super::gemma3n::{PerLayerInputs, SharedCaches};
use super::layer_types::Windows;
use super::{CausalLm, DecoderFamily, LmOutputs, gemma2};

const BIDIRECTIONAL: &str = "use_bidirectional_attention";

/// How many tokens its drafter guesses. Each costs a pass through that, and is less often right than the one before.
const DRAFT_DEPTH: usize = 3;

pub const GEMMA4: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_attention_heads", 8.0),
        ("num_key_value_heads", 4.0),
        ("head_dim", 256.0),
        ("global_head_dim", 512.0),
        ("max_position_embeddings", 131_072.0),
        ("sliding_window", 512.0),
        ("sliding_window_pattern", 6.0),
        ("hidden_size_per_layer_input", 256.0),
    ],
    keys: &[("num_experts_per_tok", "top_k_experts")],
    tensors: &[("mlp.experts", "experts")],
    gguf_tensors: &[
        ("post_attention_layernorm", "post_attention_norm"),
        ("router.proj", "ffn_gate_inp"),
        ("router.scale", "ffn_gate_inp.scale"),
        ("router.per_expert_scale", "ffn_down_exps.scale"),
        ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
        ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ],
    ..DecoderFamily::new("gemma4", &["gemma4_text"], |model| build(model, model.keys.clone()))
};

/// No model in its own right.
pub const ASSISTANT: DecoderFamily = DecoderFamily {
    architecture: "gemma4-assistant",
    gguf_tensors: &[
        gemma2::GGUF_TENSORS[0],
        ("pre_projection", "nextn.pre_projection"),
        ("post_projection", "nextn.post_projection"),
    ],
    build: |_| bail!(Internal, "a drafter is built with its model"),
    ..GEMMA4
};

/// It takes patches and samples without an encoder.
pub const GEMMA4_UNIFIED: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_attention_heads", 8.0),
        ("num_key_value_heads", 4.0),
        ("head_dim", 256.0),
        ("global_head_dim", 512.0),
        ("max_position_embeddings", 262_144.0),
        ("sliding_window", 1024.0),
        ("sliding_window_pattern", 6.0),
    ],
    ..DecoderFamily::new("gemma4", &["gemma4_unified_text"], |model| {
        build(model, model.keys.clone().with_default(BIDIRECTIONAL, "vision".into()))
    })
};

struct Config<'a> {
    /// Heads and RoPE differ from layer to layer.
    keys: Keys<'a>,
    norm: Normalizer,
    experts: Option<Experts>,
    layers: usize,
    windows: Windows,
    /// Whether an image's tokens see each other in the layers with a window.
    is_bidirectional: bool,
    /// Whether the layers without a window have no `v_proj`.
    values_are_keys: bool,
}

impl<'a> Config<'a> {
    fn read(model: &CausalLm, keys: Keys<'a>) -> Result<Self> {
        let proportional = json!({ "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 });
        let keys = keys.with_default("rope_parameters", json!({ "full_attention": proportional }));
        Activation::TanhGelu.expect(&keys, "hidden_activation")?;
        let has_experts = keys.or("enable_moe_block", keys.is_gguf())?;
        let mut config = Self {
            experts: if has_experts { Experts::read(&keys, "num_experts")? } else { None },
            norm: Normalizer::Rms(keys.need("rms_norm_eps")?),
            layers: model.layers,
            windows: Windows::periodic(&keys)?,
            is_bidirectional: keys.or(BIDIRECTIONAL, Json::Null)? == "vision",
            values_are_keys: keys.or("attention_k_eq_v", false)?,
            keys,
        };
        // GGUF has no entry for either. The models with per-layer embeddings are causal.
        if config.keys.is_gguf() {
            config.is_bidirectional = config.keys.or::<usize>("hidden_size_per_layer_input", 0)? == 0;
            let layers = model.weights.list("layers");
            let first_full = layers.iter().enumerate().find(|(index, _)| matches!(config.window(*index), Ok(None)));
            config.values_are_keys = first_full.is_some_and(|(_, layer)| !layer.has("self_attn.v_proj"));
        }
        Ok(config)
    }

    /// The last layer has none.
    fn window(&self, index: usize) -> Result<Option<usize>> {
        if index + 1 == self.layers { Ok(None) } else { self.windows.of(index) }
    }

    fn rotary(&self, window: Option<usize>, width: usize) -> Result<Rotary> {
        if window.is_none() { Rotary::read(&self.keys, width) } else { Rotary::read_local(&self.keys, width) }
    }

    fn heads(&self, index: usize, is_full: bool) -> Result<Heads> {
        let keys = &self.keys;
        let usual = Heads::read(keys)?;
        let mut width = None;
        let mut key_heads = None;
        if keys.is_gguf() {
            width = keys.get("attention.key_length_swa")?.filter(|_| !is_full);
            let by_layer: Option<Vec<usize>> = keys.get("attention.head_count_kv").ok().flatten();
            key_heads = by_layer.and_then(|counts| counts.get(index).copied());
        } else if keys.has("per_layer_config") {
            let own = layer_keys(&keys.at("per_layer_config")?, index)?;
            width = own.get("head_dim")?;
            key_heads = own.get("num_key_value_heads")?;
        } else if is_full {
            width = keys.get("global_head_dim")?;
            key_heads = keys.get("num_global_key_value_heads")?.filter(|_| self.values_are_keys);
        }
        Heads::new(usual.queries, key_heads.unwrap_or(usual.keys), width.unwrap_or(usual.width))
    }
}

/// One layer's part of `per_layer_config`, where an index may have leading zeros.
fn layer_keys<'a>(layers: &Keys<'a>, index: usize) -> Result<Keys<'a>> {
    let name = layers.names().into_iter().find(|name| name.parse() == Ok(index));
    let own = layers.at(name.unwrap_or(&index.to_string()))?;
    match own.names().into_iter().find(|key| !["head_dim", "num_key_value_heads"].contains(key)) {
        Some(other) => Err(own.unsupported(other)),
        None => Ok(own),
    }
}

fn build(model: &CausalLm, keys: Keys) -> Result<LmOutputs> {
    let config = Config::read(model, keys)?;
    let mut caches = SharedCaches::new(model, config.norm)?;
    let x = gemma2::embed(model)?;
    let per_layer = PerLayerInputs::new(model, config.norm, model.tokens()?, x)?;
    let x = model.layers(x, &mut |weights, index, x| {
        let attend = &mut |weights: &Scope, x| attention(model, &config, &mut caches, weights, index, x);
        let mut x = match config.experts {
            Some(experts) => layer_with_experts(weights, config.norm, experts, attend, x)?,
            None => gemma2::layer(weights, config.norm, attend, x)?,
        };
        if let Some(per_layer) = &per_layer {
            x = x + per_layer.update(weights, index, x)?;
        }
        Ok(x * weights.constant("layer_scalar", &[1])?)
    })?;
    let outputs = gemma2::finish(model, config.norm, x)?;
    model.assistant.map_or(Ok(()), |assistant| draft(model, assistant, &caches, outputs.hidden))?;
    Ok(outputs)
}

/// Routed experts work beside the MLP, each side with norms of its own.
fn layer_with_experts(
    weights: &Scope,
    normalizer: Normalizer,
    experts: Experts,
    attention: &mut dyn FnMut(&Scope, Value) -> Result<Value>,
    x: Value,
) -> Result<Value> {
    let norm = |name, x| normalizer.apply(&weights.at(name), x);
    let x = x + norm("post_attention_layernorm", attention(&weights.at("self_attn"), norm("input_layernorm", x)?)?)?;
    let dense = gated_mlp(&weights.at("mlp"), Activation::TanhGelu, norm("pre_feedforward_layernorm", x)?)?;

    let asked = norm("router.scale", x)?.scaled((x.width() as f32).sqrt().recip());
    let mut chosen = experts.route(&weights.at("router.proj"), asked)?.of(norm("pre_feedforward_layernorm_2", x)?)?;
    let scales = weights.constant("router.per_expert_scale", &[experts.count])?;
    chosen.weights = chosen.weights * scales.at([chosen.choices]);
    let routed = chosen.gated(&weights.at("mlp.experts"), &|gate, up| gate.tanh_gelu() * up)?;
    let both = norm("post_feedforward_layernorm_1", dense)? + norm("post_feedforward_layernorm_2", routed)?;
    Ok(x + norm("post_feedforward_layernorm", both)?)
}

/// The drafter, which transformers calls the assistant: a few narrow layers that have no keys and values of their own,
/// and read the model's last. For each token it takes the one before it with the hidden state that gave that.
fn draft(model: &CausalLm, assistant: &CausalLm, caches: &SharedCaches, mut hidden: Value) -> Result<()> {
    let config = Config::read(assistant, assistant.keys.clone())?;
    let project = |name, x, width| linear_to(&assistant.root.at(name), x, width);
    let mut guesses = vec![model.following_tokens()?];
    for depth in 1..=DRAFT_DEPTH {
        let embedded = model.embed_ids(guesses[depth - 1])?.scaled((model.width as f32).sqrt());
        let x = project("pre_projection", concat(&[embedded, hidden], 2)?, assistant.width)?;
        let x = assistant.layers(x, &mut |weights, index, x| {
            let window = config.window(index)?;
            let memory = caches.latest(index, window)?;
            let Heads { queries, width, .. } = config.heads(index, window.is_none())?;
            let heads = Heads::new(queries, memory[0].size(1).fixed().unwrap_or(0), width)?;
            // All its tokens stand at the position of the first.
            let angles = model.shifted_rope(&config.rotary(window, width)?, Some(1.into()))?;
            let attention = model.attention(heads, window).qk_norm(config.norm).rope(angles).scale(1.0);
            let x = gemma2::layer(weights, config.norm, &mut |weights, x| attention.cross(weights, x, memory), x)?;
            Ok(x * weights.constant("layer_scalar", &[1])?)
        })?;
        let outputs = gemma2::finish(assistant, config.norm, x)?;
        hidden = project("post_projection", outputs.hidden, model.width)?;
        guesses.push(model.guess(outputs.logits, depth)?);
    }
    model.draft(&guesses[1..])
}

fn attention(
    model: &CausalLm,
    config: &Config,
    caches: &mut SharedCaches,
    weights: &Scope,
    index: usize,
    x: Value,
) -> Result<Value> {
    let window = config.window(index)?;
    let is_full = window.is_none();
    let heads = config.heads(index, is_full)?;
    let attention = model
        .attention(heads, window)
        .qk_norm(config.norm)
        .rope(model.rope(&config.rotary(window, heads.width)?)?)
        .scale(1.0)
        .sees_ahead(config.is_bidirectional && !is_full && model.input_embeddings().is_some());
    caches.attend(weights, &attention, index, window, is_full && config.values_are_keys, x)
}
