//! DeepSeek V2, <https://arxiv.org/abs/2405.04434>, and V3, <https://arxiv.org/abs/2412.19437>, with multi-head latent
//! attention (MLA). Kimi, Youtu and GLM-4.7-Flash have their layer.
//!
//! A token's keys and values are projections of one latent vector. Only that is cached, beside one rotated key for all
//! heads. The projections move to the queries and to the results, so all heads attend to the latents themselves.

use lanecast_base::{Result, error};
use lanecast_io::encoding::Conversion;
use lanecast_io::weight::Weight;
use lanecast_ir::{Symbol, dims};
use lanecast_nn::{
    Activation, Affinity, Angles, Attention, ChosenExperts, Heads, Keys, Normalizer, Rotary, Router, Scope, Value,
    concat, linear, linear_parts, linear_to,
};

use super::{CausalLm, DecoderFamily, LmOutputs, llama};

/// transformers has this in the norms of the two latents, whatever the configuration says.
const LATENT_NORM: Normalizer = Normalizer::Rms(1e-6);

pub const DEEPSEEK2: DecoderFamily = DecoderFamily {
    defaults: &[
        ("kv_lora_rank", 512.0),
        ("qk_nope_head_dim", 128.0),
        ("qk_rope_head_dim", 64.0),
        ("v_head_dim", 128.0),
    ],
    tensors: &[("shared_mlp", "mlp.shared_experts")],
    gguf_tensors: &[
        ("self_attn.q_a_proj", "attn_q_a"),
        ("self_attn.q_a_layernorm", "attn_q_a_norm"),
        ("self_attn.q_b_proj", "attn_q_b"),
        ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
        ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
        ("self_attn.kv_b_proj", "attn_kv_b"),
        ("self_attn.k_b_proj", "attn_k_b"),
        ("self_attn.v_b_proj", "attn_v_b"),
    ],
    ..DecoderFamily::new("deepseek2", &["deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", "youtu"], build)
};

struct LatentAttention {
    attention: Attention,
    angles: Angles,
    /// For the matrices that each head has its own of.
    by_head: ChosenExperts,
    /// The widths of the latent, of a key's parts without and with RoPE, and of a value.
    latent: usize,
    plain: usize,
    rotated: usize,
    value: usize,
}

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys;
    Activation::Silu.expect(keys, "hidden_act")?;
    // transformers knows each family's kind of scores by its class. GGUF tells V3's by its bias.
    let has_bias = |layer: &Scope| layer.has("mlp.gate.e_score_correction_bias") || layer.has("exp_probs_b.bias");
    let is_biased = model.weights.list("layers").iter().any(has_bias);
    let router = router(&if is_biased { keys.clone().with("scoring_func", "sigmoid".into()) } else { keys.clone() })?;
    let attention = LatentAttention::read(model)?;
    let norm = Normalizer::Rms(keys.need("rms_norm_eps")?);
    llama::with_router(model, norm, router, &|weights, _, x| attention.apply(weights, x))
}

/// V2 has a softmax, and groups only if its method says so. V3 has sigmoids.
pub fn router(keys: &Keys) -> Result<Router> {
    let is_sigmoid = match keys.get::<String>("scoring_func")?.as_deref() {
        None => keys.or::<usize>("expert_gating_func", 1)? == 2,
        Some("softmax") => false,
        Some("sigmoid") => true,
        Some(_) => return Err(keys.unsupported("scoring_func")),
    };
    if is_sigmoid {
        return Router::read(keys, Affinity::Sigmoid, !keys.is_gguf());
    }
    let router = Router::read(keys, Affinity::Softmax, false)?;
    let is_greedy = !keys.is_gguf() && keys.or("topk_method", String::from("greedy"))? == "greedy";
    Ok(Router { groups: if is_greedy { [1, 1] } else { router.groups }, ..router })
}

impl LatentAttention {
    fn read(model: &CausalLm) -> Result<Self> {
        let mut keys = model.keys.clone();
        let width = |key| model.keys.count(key, Heads::MAX);
        let [latent, plain, rotated, value] = if keys.is_gguf() {
            // Older files have no entries for MLA, and these widths under the usual names.
            let own = |key| if keys.has(key) { width(key) } else { width(key.trim_end_matches("_mla")) };
            let rotated = width("rope.dimension_count")?;
            let plain = own("attention.key_length_mla")?.saturating_sub(rotated);
            [width("attention.kv_lora_rank")?, plain, rotated, own("attention.value_length_mla")?]
        } else {
            [width("kv_lora_rank")?, width("qk_nope_head_dim")?, width("qk_rope_head_dim")?, width("v_head_dim")?]
        };
        // GGUF has a tenth of this, and no `mscale`, which equals it in all published models.
        if let Some(tenth) = keys.get::<f64>("mscale_all_dim")?.filter(|_| keys.is_gguf()) {
            keys = keys.with("mscale_all_dim", (10.0 * tenth).into()).with("mscale", (10.0 * tenth).into());
        }
        let rotary = Rotary::read(&keys, rotated)?;
        let heads = Heads::new(keys.need("num_attention_heads")?, 1, latent + rotated)?;
        let scale = rotary.score_factor / ((plain + rotated) as f32).sqrt();
        Ok(Self {
            attention: model.attention(heads, None).scale(scale),
            angles: model.rope(&rotary)?.interleaved(keys.or("rope_interleave", true)?),
            by_head: ChosenExperts::all(model.tokens()?.unsqueeze(2)?, heads.queries)?,
            latent,
            plain,
            rotated,
            value,
        })
    }

    fn apply(&self, weights: &Scope, x: Value) -> Result<Value> {
        let heads = self.attention.heads().queries;
        let by_head = |x: Value, stack| self.by_head.linear(x.pick(0, 0)?, stack, None)?.unsqueeze(0);
        let [to_latent, from_latent] = self.projections(weights)?;

        let [plain, rotated] = self
            .queries(weights, x)?
            .unflatten(&[heads, self.plain + self.rotated])?
            .split([self.plain, self.rotated])?;
        let q =
            concat(&[by_head(plain, to_latent)?.move_axis(1, 2)?, self.angles.rotate(rotated.move_axis(1, 2)?)?], 3)?;

        let [latent, rotated] = linear_parts(&weights.at("kv_a_proj_with_mqa"), x, [self.latent, self.rotated])?;
        let latent = LATENT_NORM.apply(&weights.at("kv_a_layernorm"), latent)?.unsqueeze(1)?;
        let keys = self.attention.remember(concat(&[latent, self.angles.rotate(rotated.unsqueeze(1)?)?], 3)?)?;
        let attended = self.attention.attend(q, [keys, keys.slice(3, 0, self.latent)?])?;

        let values = by_head(attended.move_axis(1, 2)?, from_latent)?;
        linear_to(&weights.at("o_proj"), values.reshape(&dims![1, Symbol::New, heads * self.value])?, x.width())
    }

    /// The larger models make them through a latent too.
    fn queries(&self, weights: &Scope, x: Value) -> Result<Value> {
        let outputs = self.attention.heads().queries * (self.plain + self.rotated);
        if !weights.has("q_a_proj") {
            return linear_to(&weights.at("q_proj"), x, outputs);
        }
        let latent = LATENT_NORM.apply(&weights.at("q_a_layernorm"), linear(&weights.at("q_a_proj"), x)?)?;
        linear_to(&weights.at("q_b_proj"), latent, outputs)
    }

    /// For each head, the matrix that takes a query to the latents, and the one that makes a value of those.
    fn projections(&self, weights: &Scope) -> Result<[Weight; 2]> {
        let &Self { latent, plain, value, .. } = self;
        let heads = self.attention.heads().queries;
        if weights.has("k_b_proj") {
            weights.ignore("kv_b_proj");
            let to_latent = weights.matrix("k_b_proj", &[heads, latent, plain])?;
            return Ok([to_latent, weights.matrix("v_b_proj", &[heads, value, latent])?]);
        }
        let both = weights.matrix("kv_b_proj", &[heads * (plain + value), latent])?;
        let mut stacks = [Vec::new(), Vec::new()];
        for first in (0..heads).map(|head| head * (plain + value)) {
            let keys = both.stored_rows(first..first + plain)?;
            let keys = if keys.encoding.is_float() { keys } else { keys.convert(Conversion::F32) };
            stacks[0].push(keys.transpose().ok_or_else(|| error!(Internal, "the keys' matrix is not of floats"))?);
            stacks[1].push(both.stored_rows(first + plain..first + plain + value)?);
        }
        Ok(stacks.map(Weight::stack))
    }
}
