//! Llama 4: <https://ai.meta.com/blog/llama-4-multimodal-intelligence/>. Most layers have RoPE and see a chunk of the
//! sequence. The others have no positions, and see all of it with queries that grow along it.

use lanecast_base::Result;
use lanecast_ir::{DType, Dim, Expr, Math, Symbol};
use lanecast_nn::{
    Activation, Angles, Experts, Keys, Rotary, Scope, Value, gated_mlp, linear_to, tabulate, with_shared,
};

use super::layer_types::period;
use super::llama::{self, Config};
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const LLAMA4: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 8.0),
        ("head_dim", 128.0),
        ("max_position_embeddings", 131_072.0),
        ("rms_norm_eps", 1e-5),
        ("rope_theta", 5e5),
        ("num_local_experts", 16.0),
        ("num_experts_per_tok", 1.0),
        ("no_rope_layer_interval", 4.0),
        ("attention_chunk_size", 8192.0),
        ("floor_scale", 8192.0),
        ("attn_scale", 0.1),
    ],
    tensors: &[("mlp", "feed_forward"), ("shared_mlp", "feed_forward.shared_expert")],
    ..DecoderFamily::new("llama4", &["llama4", "llama4_text"], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys;
    let Config { norm, heads, .. } = Config::read(model)?;
    let experts = Experts::read(keys, "num_local_experts")?;
    let angles = model.rope(&Rotary::read(keys, heads.width)?)?.interleaved(true);
    // GGUF says only if there are no chunks, with a window of zero. Of the published models, Maverick has no QK-norm.
    let has_chunks = keys.get::<usize>("sliding_window")? != Some(0);
    let chunk = period(keys, "attention_chunk_size")?.filter(|_| has_chunks);
    let has_qk_norm = keys.or("use_qk_norm", !keys.is_gguf() || experts.is_none_or(|it| it.count != 128))?;
    let listed: Vec<usize> = keys.or("no_rope_layers", Vec::new())?;
    let interval = keys.count("no_rope_layer_interval", u32::MAX as usize)?;
    let temperature = temperature(keys)?;

    let x = model.layers(model.embed(1.0)?, &mut |weights, index, x| {
        // Despite its name, that list flags the layers that have RoPE.
        let rotates = listed.get(index).map_or(!has_chunks || !(index + 1).is_multiple_of(interval), |&flag| flag != 0);
        let attention = match rotates {
            true => model.attention(heads, chunk).chunked().rope(angles.clone()),
            false => model.attention(heads, None).rope(Angles::zero()?),
        };
        let attend = |weights: &Scope, x| {
            let [mut q, mut k, v] = attention.project(weights, x)?;
            // A rotation keeps a head's length, so this may come before it.
            if rotates && has_qk_norm {
                q = norm.plain(q)?;
                k = norm.plain(k)?;
            }
            let q = temperature.as_ref().filter(|_| !rotates).map_or(q, |factor| q * factor);
            let q = attention.prepare_queries(weights, q)?;
            attention.output(weights, attention.attend(q, attention.prepare_memory(weights, k, v)?)?, model.width)
        };
        llama::blocks(weights, norm, x, &attend, &|weights, x| feed_forward(weights, experts, x))
    })?;
    model.finish(norm, x)
}

/// The factor of each query of `[batch, heads, tokens, width]`.
fn temperature(keys: &Keys) -> Result<Option<Expr>> {
    // The first checkpoints have a number for this flag.
    let is_tuned =
        keys.get::<serde_json::Value>("attn_temperature_tuning")?.is_none_or(|flag| flag != false && flag != 0);
    let passed = (Expr::index(2) + Dim::from(Symbol::Past) + 1) / keys.count("floor_scale", i32::MAX as usize)? as i32;
    let scale: f32 = keys.need("attn_scale")?;
    Ok(is_tuned.then(|| passed.cast(DType::F32).log1p() * scale + 1.0))
}

/// An expert's weight scales its input, and not its result.
fn feed_forward(layer: &Scope, experts: Option<Experts>, x: Value) -> Result<Value> {
    let Some(experts) = experts.filter(|_| layer.has("mlp.router")) else {
        return gated_mlp(&layer.at("mlp"), Activation::Silu, x);
    };
    let logits = linear_to(&layer.at("mlp.router"), x, experts.count)?.pick(0, 0)?;
    let mut chosen = experts.choose(x, logits)?;
    let weight = logits.at([Expr::index(0), chosen.choices.at([Expr::index(0), Expr::index(1)])]).sigmoid();
    chosen.tokens = chosen.tokens * tabulate(DType::F32, &chosen.choices.shape(), weight)?.unsqueeze(2)?;
    chosen.weights = tabulate(DType::F32, &chosen.choices.shape(), 1.0.into())?;
    with_shared(layer, x, chosen.swiglu(&layer.at("mlp.experts").transposed())?)
}
