//! Gemma 3n: <https://ai.google.dev/gemma/docs/gemma-3n>. Gemma 4 shares its per-layer embeddings and its attention.
//!
//! It has alternating updates (AltUp, <https://arxiv.org/abs/2301.13310>): of several streams only the first passes
//! through a layer. The others are predicted from all, and then corrected by how far the first one's prediction was off.

use std::f32::consts::FRAC_1_SQRT_2;

use lanecast_base::{Result, error};
use lanecast_ir::{Expr, Math, Reducer};
use lanecast_nn::{
    Activation, Attention, Heads, Normalizer, Rotary, Scope, Value, embedding, gate_and_up, linear, linear_parts,
    linear_to, map, project,
};

use super::layer_types::Windows;
use super::{CausalLm, DecoderFamily, LmOutputs, gemma2};

pub const GEMMA3N: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_attention_heads", 8.0),
        ("num_key_value_heads", 2.0),
        ("head_dim", 256.0),
        ("max_position_embeddings", 32_768.0),
        ("sliding_window", 512.0),
        ("sliding_window_pattern", 5.0),
        ("rope_theta", 1e6),
        ("final_logit_softcapping", 30.0),
        ("num_kv_shared_layers", 15.0),
        ("hidden_size_per_layer_input", 256.0),
    ],
    gguf_tensors: gemma2::GGUF_TENSORS,
    ..DecoderFamily::new("gemma3n", &["gemma3n_text"], build)
};

const STREAMS: usize = 4;
type Streams = [Value; STREAMS];

struct Config {
    norm: Normalizer,
    heads: Heads,
    windows: Windows,
    global_rope: Rotary,
    local_rope: Rotary,
    sparsities: Vec<Option<f32>>,
}

impl Config {
    fn read(model: &CausalLm) -> Result<Self> {
        let keys = &model.keys;
        Activation::TanhGelu.expect(keys, "hidden_activation")?;
        keys.refuse("altup_correct_scale", false)?;
        keys.expect("altup_active_idx", 0.0)?;
        let heads = Heads::read(keys)?;
        Ok(Self {
            norm: Normalizer::Rms(keys.need("rms_norm_eps")?),
            heads,
            windows: Windows::periodic(keys)?,
            global_rope: Rotary::read(keys, heads.width)?,
            local_rope: Rotary::read_local(keys, heads.width)?,
            sparsities: sparsities(model)?,
        })
    }
}

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let Config { norm, heads, windows, global_rope, local_rope, sparsities } = Config::read(model)?;
    let mut caches = SharedCaches::new(model, norm)?;

    let embedded = gemma2::embed(model)?;
    // Its table has no rows for the special tokens of images and sound.
    let [rows, _] = model.weights.matrix_sizes("embed_tokens_per_layer.weight")?;
    let tokens = model.tokens()?;
    let tokens = map(tokens.less(rows as i32).select(tokens, 0))?;
    let per_layer = PerLayerInputs::new(model, norm, tokens, embedded)?;
    let per_layer = per_layer.ok_or_else(|| error!(InvalidModel, "Gemma 3n needs embeddings for each layer"))?;

    let mut streams = matched(&model.weights.at("altup_projections"), [embedded; STREAMS])?;
    for index in 0..model.layers {
        let weights = &model.begin_layer(index);
        let window = windows.of(index)?;
        let angles = model.rope(if window.is_some() { &local_rope } else { &global_rope })?;
        let attention = model.attention(heads, window).qk_norm(norm).rope(angles).scale(1.0);
        let attend = &mut |weights: &Scope, x| caches.attend(weights, &attention, index, window, false, x);

        let predicted = predict(&weights.at("altup"), norm, streams)?;
        let active = layer(weights, norm, attend, sparsities.get(index).copied().flatten(), predicted[0])?;
        streams = correct(&weights.at("altup"), norm, predicted, active, &|x| per_layer.update(weights, index, x))?;
    }
    let [first, rest @ ..] = matched(&model.weights.at("altup_unembed_projections"), streams)?;
    let mean = map(rest.into_iter().fold(first.expr(), |sum, stream| sum + stream) / STREAMS as f32)?;
    gemma2::finish(model, norm, mean)
}

/// Gemma 2's, with a residual of low rank beside the attention (LAuReL), and perhaps a sparse gate.
fn layer(
    weights: &Scope,
    norm: Normalizer,
    attention: &mut dyn FnMut(&Scope, Value) -> Result<Value>,
    sparsity: Option<f32>,
    x: Value,
) -> Result<Value> {
    let norm = |name, x| norm.apply(&weights.at(name), x);
    let normed = norm("input_layernorm", x)?;
    let narrow = linear(&weights.at("laurel.linear_left"), normed)?;
    let wide = linear_to(&weights.at("laurel.linear_right"), narrow, x.width())?;
    let laurel = normed + norm("laurel.post_laurel_norm", wide)?;
    let x = x + norm("post_attention_layernorm", attention(&weights.at("self_attn"), normed)?)?;
    let x = map((x.expr() + laurel) * FRAC_1_SQRT_2)?;

    let [gate, up] = gate_and_up(&weights.at("mlp"), norm("pre_feedforward_layernorm", x)?)?;
    let gate = sparsity.map_or(Ok(gate), |deviations| sparse(gate, deviations))?;
    let fed = linear_to(&weights.at("mlp.down_proj"), Activation::TanhGelu.apply(gate)? * up, x.width())?;
    Ok(x + norm("post_feedforward_layernorm", fed)?)
}

/// Projects each stream after the first, and gives it the first one's magnitude.
fn matched(weights: &Scope, mut streams: Streams) -> Result<Streams> {
    let width = streams[0].width();
    let wanted = mean_square(streams[0])?;
    for (index, stream) in streams[1..].iter_mut().enumerate() {
        // GGUF stacks the matrices.
        let rows = index * width..(index + 1) * width;
        let matrix = match weights.is_gguf() {
            true => weights.matrix("weight", &[STREAMS - 1, width, width])?.stored_rows(rows)?,
            false => weights.index(index).matrix("weight", &[width, width])?,
        };
        let projected = project(*stream, matrix)?;
        let own = mean_square(projected)?;
        *stream = map(projected.expr() * wanted.sqrt() / own.maximum(1e-5).sqrt())?;
    }
    Ok(streams)
}

fn modalities(weights: &Scope, norm: Normalizer, x: Value) -> Result<Value> {
    let normed = norm.apply(&weights.at("router_norm"), x)?;
    let routed = linear_to(&weights.at("modality_router"), normed, STREAMS)?;
    map((routed.expr() / x.width() as f32).tanh())
}

fn predict(weights: &Scope, norm: Normalizer, streams: Streams) -> Result<Streams> {
    let modalities = modalities(weights, norm, streams[0])?;
    let shares = linear_parts(&weights.at("prediction_coefs"), modalities, [1; STREAMS * STREAMS])?;
    let mut predicted = streams;
    for (own, shares) in predicted.iter_mut().zip(shares.chunks(STREAMS)) {
        let terms = streams.iter().zip(shares).map(|(stream, &share)| stream.expr() * share);
        *own = map(terms.fold(own.expr(), |sum, term| sum + term))?;
    }
    Ok(predicted)
}

fn correct(
    weights: &Scope,
    norm: Normalizer,
    predicted: Streams,
    active: Value,
    per_layer_update: &dyn Fn(Value) -> Result<Value>,
) -> Result<Streams> {
    let shares = linear_parts(&weights.at("correction_coefs"), modalities(weights, norm, active)?, [1; STREAMS])?;
    let error = active.expr() - predicted[0];
    let corrected = |index: usize| -> Expr { predicted[index].expr() + &error * (shares[index].expr() + 1.0) };
    let mut streams = [map(corrected(0))?; STREAMS];
    let added = per_layer_update(streams[0] * weights.constant("correct_output_scale", &[active.width()])?)?;
    for (index, stream) in streams.iter_mut().enumerate().skip(1) {
        *stream = map(corrected(index) + added)?;
    }
    Ok(streams)
}

/// What lies less than `deviations` above its row's mean becomes zero, and the rest moves down by as much.
fn sparse(x: Value, deviations: f32) -> Result<Value> {
    let centred = x - x.mean(2)?;
    let variance = mean_square(centred)?;
    map((centred.expr() - variance.sqrt() * deviations).maximum(0.0))
}

fn mean_square(x: Value) -> Result<Value> {
    x.over(&[2], Reducer::Mean, Math::squared)
}

/// For each layer, how many standard deviations above their mean a gate must be to count. GGUF has that number, and
/// `config.json` the share of the gates that are zero.
fn sparsities(model: &CausalLm) -> Result<Vec<Option<f32>>> {
    if let Some(all) = model.keys.get::<Vec<f32>>("activation_sparsity_scale")? {
        return Ok(all.into_iter().map(|deviations| deviations.is_finite().then_some(deviations)).collect());
    }
    let usual = if model.layers > 10 { vec![0.95; 10] } else { Vec::new() };
    let shares = model.keys.or("activation_sparsity_pattern", usual)?;
    Ok(shares.into_iter().map(|share| (share > 0.0).then(|| normal_quantile(share))).collect())
}

fn normal_quantile(share: f64) -> f32 {
    let halve = |[low, high]: [f64; 2], _| match (low + high) / 2.0 {
        middle if libm::erfc(-middle / std::f64::consts::SQRT_2) / 2.0 < share => [middle, high],
        middle => [low, middle],
    };
    (0..40).fold([-8.0, 8.0], halve)[0] as f32
}

/// Each token brings a small input of its own to every layer.
pub struct PerLayerInputs {
    /// `[1, tokens, layers, width]`.
    all: Value,
    norm: Normalizer,
}

impl PerLayerInputs {
    pub fn new(model: &CausalLm, norm: Normalizer, tokens: Value, embedded: Value) -> Result<Option<Self>> {
        let weights = &model.weights;
        let width: usize = model.keys.or("hidden_size_per_layer_input", 0)?;
        if width == 0 {
            return Ok(None);
        }
        let sizes = [model.layers, width];
        let total = model.layers.saturating_mul(width);
        let own = embedding(&weights.at("embed_tokens_per_layer"), tokens, total)?.unflatten(&sizes)?;
        let projected = linear_to(&weights.at("per_layer_model_projection"), embedded, total)?;
        let projected = projected.scaled((model.width as f32).sqrt().recip()).unflatten(&sizes)?;
        let projected = norm.apply(&weights.at("per_layer_projection_norm"), projected)?;
        let all = map((projected.expr() + own.expr() * (width as f32).sqrt()) * FRAC_1_SQRT_2)?;
        Ok(Some(Self { all, norm }))
    }

    /// What the layer at `index` adds to `x`.
    pub fn update(&self, weights: &Scope, index: usize, x: Value) -> Result<Value> {
        let input = self.all.pick(2, index)?;
        let gate = linear_to(&weights.at("per_layer_input_gate"), x, input.width())?;
        let result = linear_to(&weights.at("per_layer_projection"), map(gate.tanh_gelu() * input)?, x.width())?;
        self.norm.apply(&weights.at("post_per_layer_input_norm"), result)
    }
}

/// The last layers have no keys and values of their own. Each takes those of the latest layer with its kind of window.
pub struct SharedCaches {
    first_sharing: usize,
    value_norm: Normalizer,
    full: Option<[Value; 2]>,
    sliding: Option<[Value; 2]>,
}

impl SharedCaches {
    pub fn new(model: &CausalLm, value_norm: Normalizer) -> Result<Self> {
        let first_sharing = model.layers.saturating_sub(model.keys.or("num_kv_shared_layers", 0)?);
        Ok(Self { first_sharing, value_norm, full: None, sliding: None })
    }

    /// The keys and values for the layer at `index`, which has none of its own.
    pub fn latest(&self, index: usize, window: Option<usize>) -> Result<[Value; 2]> {
        let latest = if window.is_some() { self.sliding } else { self.full };
        latest.ok_or_else(|| error!(InvalidModel, "layer {index} shares keys and values, but no layer like it has any"))
    }

    /// The attention of the layer at `index`. If `values_are_keys`, it has no `v_proj`.
    pub fn attend(
        &mut self,
        weights: &Scope,
        attention: &Attention,
        index: usize,
        window: Option<usize>,
        values_are_keys: bool,
        x: Value,
    ) -> Result<Value> {
        if index >= self.first_sharing {
            ["k_proj", "v_proj", "k_norm", "v_norm"].iter().for_each(|name| weights.ignore(name));
            return attention.cross(weights, x, self.latest(index, window)?);
        }
        let latest = if window.is_some() { &mut self.sliding } else { &mut self.full };
        let heads = attention.heads();
        let q = attention.project_heads(&weights.at("q_proj"), x, heads.queries)?;
        let k = attention.project_heads(&weights.at("k_proj"), x, heads.keys)?;
        let v = if values_are_keys { k } else { attention.project_heads(&weights.at("v_proj"), x, heads.keys)? };
        let q = attention.prepare_queries(weights, q)?;
        let memory = *latest.insert(attention.prepare_memory(weights, k, self.value_norm.plain(v)?)?);
        attention.output(weights, attention.attend(q, memory)?, x.width())
    }
}
