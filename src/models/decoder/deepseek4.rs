//! DeepSeek V4. A token attends to a short window, and to entries that each compress a group of earlier tokens: to all
//! of them where groups are long, and else to those that the lightning indexer chooses. Keys are values too.
//!
//! A cache has a row for each token, with the entry of the group that would end there. Only those of whole groups are read.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Dim, Expr, Float, Math, Op, RareOp, Reducer, Symbol, dims};
use lanecast_nn::{
    Affinity, Aliases, Angles, ChosenExperts, Heads, Keys, Normalizer, Rotary, Router, Scope, StreamStart, Value,
    concat, gated_mlp_by, linear, linear_to, op, reduce, tabulate, with_history,
};
use serde_json::Value as Json;

use super::hyper_connections::HyperConnections;
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const DEEPSEEK4: DecoderFamily = DecoderFamily {
    defaults: &[
        ("head_dim", 512.0),
        ("sliding_window", 128.0),
        ("o_groups", 8.0),
        ("index_topk", 512.0),
        ("compress_rope_theta", 160_000.0),
        ("hc_mult", 4.0),
        ("hc_sinkhorn_iters", 20.0),
        ("hc_eps", 1e-6),
        ("routed_scaling_factor", 1.5),
    ],
    tensors: &[
        ("embed_tokens", "embed"),
        ("lm_head", "head"),
        ("hc_head.fn", "hc_head_fn"),
        ("hc_head.fn", "hc_head.hc_fn"),
        ("hc_head.base", "hc_head_base"),
        ("hc_head.base", "hc_head.hc_base"),
        ("hc_head.scale", "hc_head_scale"),
        ("hc_head.scale", "hc_head.hc_scale"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn", "attn"),
        ("q_a_proj", "wq_a"),
        ("q_a_norm", "q_norm"),
        ("q_b_proj", "wq_b"),
        ("kv_proj", "wkv"),
        ("kv_norm", "norm"),
        ("o_a_proj", "wo_a"),
        ("o_b_proj", "wo_b"),
        ("sinks", "attn_sink"),
        ("position_bias", "ape"),
        ("indexer.compressor", "compressor.indexer"),
        ("indexer.q_b_proj", "indexer.wq_b"),
        ("indexer.q_b_proj", "compressor.indexer.q_b_proj"),
        ("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"),
        ("mlp", "ffn"),
        ("shared_mlp", "ffn.shared_experts"),
        ("shared_mlp", "mlp.shared_experts"),
        ("e_score_correction_bias", "bias"),
        ("gate_proj", "wgate"),
        ("gate_proj", "w1"),
        ("down_proj", "w2"),
        ("up_proj", "w3"),
    ],
    gguf_tensors: &[
        ("hc_head.fn", "output_hc_fn"),
        ("hc_head.base", "output_hc_base"),
        ("hc_head.scale", "output_hc_scale"),
        ("self_attn.q_a_proj", "attn_q_a"),
        ("self_attn.q_a_norm", "attn_q_a_norm"),
        ("self_attn.q_b_proj", "attn_q_b"),
        ("self_attn.kv_proj", "attn_kv"),
        ("self_attn.kv_norm", "attn_kv_a_norm"),
        ("self_attn.o_a_proj", "attn_output_a"),
        ("self_attn.o_b_proj", "attn_output_b"),
        ("self_attn.compressor.kv_proj", "attn_compressor_kv"),
        ("self_attn.compressor.gate_proj", "attn_compressor_gate"),
        ("self_attn.compressor.position_bias", "attn_compressor_ape"),
        ("self_attn.compressor.kv_norm", "attn_compressor_norm"),
        ("self_attn.indexer.q_b_proj", "indexer.attn_q_b"),
        ("self_attn.indexer.weights_proj", "indexer.proj"),
        ("self_attn.indexer.compressor.kv_proj", "indexer_compressor_kv"),
        ("self_attn.indexer.compressor.gate_proj", "indexer_compressor_gate"),
        ("self_attn.indexer.compressor.position_bias", "indexer_compressor_ape"),
        ("self_attn.indexer.compressor.kv_norm", "indexer_compressor_norm"),
        ("mlp.gate.tid2eid", "ffn_gate_tid2eid"),
    ],
    ..DecoderFamily::new("deepseek4", &["deepseek_v4"], build)
};

/// As published, and in GGUF.
const CONNECTION_TENSORS: Aliases = &[
    ("attn_hc.fn", "hc_attn_fn"),
    ("attn_hc.base", "hc_attn_base"),
    ("attn_hc.scale", "hc_attn_scale"),
    ("ffn_hc.fn", "hc_ffn_fn"),
    ("ffn_hc.base", "hc_ffn_base"),
    ("ffn_hc.scale", "hc_ffn_scale"),
];

const GGUF_KEYS: Aliases = &[
    ("qk_rope_head_dim", "rope.dimension_count"),
    ("o_groups", "attention.output_group_count"),
    ("index_topk", "attention.indexer.top_k"),
    ("compress_rope_theta", "attention.compress_rope_freq_base"),
    ("hc_mult", "hyper_connection.count"),
    ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"),
    ("hc_eps", "hyper_connection.epsilon"),
];

/// Of a group of tokens, of a window, and of the chosen entries.
const MAX_TOKENS: usize = 1 << 14;

struct CompressedAttention<'a> {
    model: &'a CausalLm<'a>,
    norm: Normalizer,
    heads: Heads,
    window: usize,
    chosen: usize,
    /// For the layers without compressed entries, and for the others.
    rotaries: [Rotary; 2],
    /// The heads' results are projected in so many groups.
    groups: usize,
}

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys.clone().aliased(if model.keys.is_gguf() { GGUF_KEYS } else { &[] });
    let norm = Normalizer::Rms(keys.need("rms_norm_eps")?);
    let connections = HyperConnections::read(keys, norm)?;
    if keys.or("scoring_func", String::from("sqrtsoftplus"))? != "sqrtsoftplus" {
        return Err(keys.unsupported("scoring_func"));
    }
    let mut router = Router { groups: [1, 1], ..Router::read(keys, Affinity::SqrtSoftplus, true)? };
    router.experts.normalized = true;
    let limit = keys.or("swiglu_clamp_exp", Vec::new())?.first().copied().unwrap_or(keys.or("swiglu_limit", 10.0f64)?);
    let heads = Heads::new(keys.need("num_attention_heads")?, 1, keys.need("head_dim")?)?;
    let attention = CompressedAttention {
        model,
        norm,
        heads,
        window: keys.count("sliding_window", MAX_TOKENS)?,
        chosen: keys.count("index_topk", MAX_TOKENS)?,
        rotaries: rotaries(keys, heads.width)?,
        groups: keys.count("o_groups", heads.queries)?,
    };

    let x = model.embed(1.0)?.unsqueeze(2)?.expand(&dims![1, Symbol::New, connections.streams, model.width])?;
    let x = model.layers(x, &mut |layer, _, x| {
        let layer = &layer.clone().aliased(CONNECTION_TENSORS);
        let attend = |x| attention.apply(&layer.at("self_attn"), norm.apply(&layer.at("input_layernorm"), x)?);
        let x = connections.around(&layer.at("attn_hc"), x, &attend)?;
        connections.around(&layer.at("ffn_hc"), x, &|x| {
            experts(model, layer, router, limit as f32, norm.apply(&layer.at("post_attention_layernorm"), x)?)
        })
    })?;
    let owner = if model.weights.has("hc_head.fn") { &model.weights } else { &model.root };
    model.finish(norm, connections.join(&owner.at("hc_head"), x)?)
}

/// Only the second is scaled, and YaRN leaves its amplitude as it is.
fn rotaries(keys: &Keys, width: usize) -> Result<[Rotary; 2]> {
    let rotated = keys.or("qk_rope_head_dim", (keys.or("partial_rotary_factor", 0.125f64)? * width as f64) as usize)?;
    ensure!(rotated <= width, InvalidModel, "RoPE cannot rotate {rotated} columns of {width}");
    let parameters = keys.at("rope_parameters")?;
    let main = parameters.at("main")?.or("rope_theta", keys.or("rope_theta", 10_000.0)?)?;
    let base: f64 = keys.need("compress_rope_theta")?;
    let compress = if keys.is_gguf() {
        keys.clone().with("rope_theta", base.into()).with("attention_factor", 1.0.into())
    } else {
        let given = parameters.get::<Json>("compress")?.or(keys.get("rope_scaling")?).or(keys.get("rope_parameters")?);
        let mut own = given.and_then(|it| it.as_object().cloned()).unwrap_or_default();
        let base = parameters.at("compress")?.or("rope_theta", base)?;
        own.extend([("rope_theta".into(), base.into()), ("partial_rotary_factor".into(), 1.into())]);
        own.entry("attention_factor").or_insert(1.into());
        keys.clone().with("rope_scaling", own.into())
    };
    Ok([Rotary::plain(main, rotated)?, Rotary::read(&compress, rotated)?])
}

/// In the first layers, a table gives each token its experts.
fn experts(model: &CausalLm, layer: &Scope, router: Router, limit: f32, x: Value) -> Result<Value> {
    let swiglu = |gate: Value, up: Value| gate.minimum(limit).silu() * up.limited(-limit, limit);
    let chosen = if layer.has("mlp.gate.tid2eid") {
        let table = layer.integers("mlp.gate.tid2eid", router.experts.chosen)?;
        let listed = table.at([model.tokens()?.at([0.into(), Expr::index(0)]), Expr::index(2)]).cast(DType::I32);
        let shape = dims![Symbol::New, router.experts.count];
        let is_listed =
            reduce(Reducer::Sum, &shape, &dims![table.width()], listed.equals(Expr::index(1)).select(1.0, 0.0))?;
        router.weighted(router.scores(layer, x)? * is_listed, router.experts.choose(x, is_listed)?)?
    } else {
        router.route(layer, x)?
    };
    Ok(chosen.gated(&layer.at("mlp.experts"), &swiglu)? + gated_mlp_by(&layer.at("shared_mlp"), x, &swiglu)?)
}

impl CompressedAttention<'_> {
    fn apply(&self, weights: &Scope, x: Value) -> Result<Value> {
        let &Self { model, norm, heads, window, .. } = self;
        let is_compressed = weights.has("compressor.kv_proj");
        let rotary = &self.rotaries[usize::from(is_compressed)];
        let angles = model.rope(rotary)?.interleaved(true);
        let attention = model.attention(heads, Some(window));
        let latent = norm.apply(&weights.at("q_a_norm"), linear(&weights.at("q_a_proj"), x)?)?;
        let q = norm.plain(attention.project_heads(&weights.at("q_b_proj"), latent, heads.queries)?)?;
        let q = rotate_end(rotary, &angles, q)?;
        let recent = norm.apply(&weights.at("kv_norm"), attention.project_heads(&weights.at("kv_proj"), x, 1)?)?;
        let recent = attention.remember(rotate_end(rotary, &angles, recent)?)?;
        let sinks = weights.constant("sinks", &[heads.queries])?;

        let attended = if is_compressed {
            let (entries, stride) = self.compress(&weights.at("compressor"), x)?;
            let positions = match weights.has("indexer.q_b_proj") {
                true => self.choose(&weights.at("indexer"), x, latent, &angles)?,
                false => self.all_entries(stride)?,
            };
            let sparse = RareOp::SparseAttention { scale: Float((heads.width as f32).sqrt().recip()), window };
            op(Op::Rare(sparse), &[q, entries, entries, positions, recent, sinks])?
        } else {
            attention.sinks(sinks).attend(q, [recent; 2])?
        };
        self.output(weights, rotate_end(rotary, &angles.inverse()?, attended)?, x.width())
    }

    /// The cache of entries, and the length of a group. Each column of an entry is a softmax-weighted mean over its
    /// group. Where the projections have two halves, the first half of the group before counts too.
    fn compress(&self, weights: &Scope, x: Value) -> Result<(Value, usize)> {
        let [stride, all] = weights.matrix_sizes("position_bias")?;
        let [width] = weights.sizes("kv_norm.weight")?;
        let fits = (1..=MAX_TOKENS).contains(&stride) && width > 0 && [width, 2 * width].contains(&all);
        ensure!(fits, InvalidModel, "{} does not fit entries of {width}", weights.name("position_bias"));
        let span = stride * all / width;
        let history =
            |name| with_history(linear_to(&weights.at(name), x, all)?.unsqueeze(1)?, span - 1, StreamStart::Zeros);
        let [values, gates] = [history("kv_proj")?, history("gate_proj")?];

        let [zero, _, token, col, member] = &std::array::from_fn(Expr::index);
        let own = member / stride as i32 * width as i32 + col;
        let at = [zero.clone(), zero.clone(), token + member, own.clone()];
        let logit = gates.at(&at) + weights.table("position_bias", all)?.at([member % stride as i32, own]);
        let logit = (token + member + Dim::from(Symbol::Past)).less(span as i32 - 1).select(-1e30, logit);
        let shape = dims![1, 1, Symbol::New, width];
        let total = reduce(Reducer::LogSumExp, &shape, &dims![span], logit.clone())?;
        let share = (logit - total.at([zero, zero, token, col])).exp();
        let entries = self
            .norm
            .apply(&weights.at("kv_norm"), reduce(Reducer::Sum, &shape, &dims![span], share * values.at(at))?)?;

        // An entry has the position of its group's first token.
        let position = Expr::index(1) + Dim::from(Symbol::Past);
        let angles = self.model.shifted_rope(&self.rotaries[1], Some(-(position % stride as i32)))?.interleaved(true);
        let entries = rotate_end(&self.rotaries[1], &angles, entries)?;
        Ok((self.model.attention(self.heads, None).remember(entries)?, stride))
    }

    /// The scales of the scores are left out, since they do not change their order.
    fn choose(&self, weights: &Scope, x: Value, latent: Value, angles: &Angles) -> Result<Value> {
        let (keys, stride) = self.compress(&weights.at("compressor"), x)?;
        let shares = linear(&weights.at("weights_proj"), x)?;
        let q = linear_to(&weights.at("q_b_proj"), latent, shares.width().saturating_mul(keys.width()))?;
        let q = rotate_end(&self.rotaries[1], angles, q.split_heads(shares.width())?)?;
        let chosen = self.chosen.min(self.model.most_tokens().div_ceil(stride));
        op(Op::Rare(RareOp::Indexer { stride, chosen }), &[q, keys, shares])
    }

    fn all_entries(&self, stride: usize) -> Result<Value> {
        let position = Expr::index(3) * stride as i32 + (stride as i32 - 1);
        let is_ahead = position.greater(Expr::index(2) + Dim::from(Symbol::Past));
        let shape = dims![1, 1, Symbol::New, self.model.most_tokens().div_ceil(stride)];
        tabulate(DType::I32, &shape, is_ahead.select(-1, position))
    }

    fn output(&self, weights: &Scope, heads: Value, width: usize) -> Result<Value> {
        let inputs = self.heads.queries * self.heads.width / self.groups;
        let grouped = heads.join_heads()?.reshape(&dims![Symbol::New, self.groups, inputs])?;
        let by_group = ChosenExperts::all(self.model.tokens()?.unsqueeze(2)?, self.groups)?;
        let stack = weights.rows("o_a_proj.weight", inputs)?;
        let outputs = stack.rows;
        let joined = by_group.linear(grouped, stack, None)?.reshape(&dims![1, Symbol::New, outputs])?;
        linear_to(&weights.at("o_b_proj"), joined, width)
    }
}

/// The last columns of a head are those that turn.
fn rotate_end(rotary: &Rotary, angles: &Angles, heads: Value) -> Result<Value> {
    let rotated = 2 * rotary.pairs();
    let [plain, turning] = heads.split([heads.width().saturating_sub(rotated), rotated])?;
    concat(&[plain, angles.rotate(turning)?], 3)
}
