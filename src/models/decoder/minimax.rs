//! MiniMax M3. In most layers, an indexer chooses a few blocks of keys for each group of heads.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Dim, Expr, Math, Op, Reducer, Symbol, dims};
use lanecast_nn::{
    Affinity, Aliases, Attention, Heads, Normalizer, Rotary, Router, Scope, Value, gated_mlp_by, op, reduce, tabulate,
};

use super::gpt_oss::ClampedSwiglu;
use super::{CausalLm, DecoderFamily, LmOutputs, llama};

pub const MINIMAX_M3: DecoderFamily = DecoderFamily {
    defaults: &[
        ("head_dim", 128.0),
        ("max_position_embeddings", 524_288.0),
        ("rope_theta", 5e6),
        ("num_local_experts", 128.0),
        ("num_experts_per_tok", 4.0),
        ("routed_scaling_factor", 2.0),
    ],
    tensors: &[
        ("mlp.gate.e_score_correction_bias", "block_sparse_moe.e_score_correction_bias"),
        ("mlp", "block_sparse_moe"),
        ("shared_mlp", "block_sparse_moe.shared_experts"),
        ("shared_mlp", "mlp.shared_experts"),
        ("gate_proj", "w1"),
        ("down_proj", "w2"),
        ("up_proj", "w3"),
        ("indexer.q_proj", "index_q_proj"),
        ("indexer.k_proj", "index_k_proj"),
        ("indexer.q_norm", "index_q_norm"),
        ("indexer.k_norm", "index_k_norm"),
    ],
    gguf_tensors: &[("self_attn.indexer", "indexer")],
    ..DecoderFamily::new("minimax-m3", &["minimax_m3_vl", "minimax_m3_vl_text"], build)
};

/// As published, as transformers saves them, and in GGUF.
const INDEXER_KEYS: Aliases = &[
    ("sparse_block_size", "index_block_size"),
    ("sparse_block_size", "attention.indexer.block_size"),
    ("sparse_topk_blocks", "index_topk_blocks"),
    ("sparse_topk_blocks", "attention.indexer.top_k"),
    ("sparse_local_block", "index_local_blocks"),
    ("sparse_local_block", "attention.indexer.local_blocks"),
];

struct Indexer {
    /// The tokens of a block, and the blocks of the longest sequence.
    size: usize,
    blocks: usize,
    /// How many a query sees, and how many of those are always the latest.
    chosen: usize,
    local: usize,
}

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let keys = &model.keys;
    let norm = Normalizer::OffsetRms(keys.need("rms_norm_eps")?);
    let heads = Heads::read(keys)?;
    let angles = model.rope(&Rotary::read_partial(keys, heads.width)?)?;
    let attention = |heads| model.attention(heads, None).qk_norm(norm).rope(angles.clone());
    let indexer = Indexer::read(model)?;
    let attend = |weights: &Scope, x| {
        let own = attention(heads);
        if !weights.has("indexer.k_proj") {
            return own.apply(weights, x);
        }
        let [width, _] = weights.matrix_sizes("indexer.k_proj")?;
        let positions = indexer.choose(&weights.at("indexer"), &attention(Heads::new(heads.keys, 1, width)?), x)?;
        let [q, k, v] = own.project(weights, x)?;
        let seen =
            own.attend_sparsely(own.prepare_queries(weights, q)?, own.prepare_memory(weights, k, v)?, positions)?;
        own.output(weights, seen, x.width())
    };

    let router = Router::read(keys, Affinity::Sigmoid, true)?;
    let clamped = ClampedSwiglu::read(keys)?;
    let swiglu = |gate, up| clamped.of(gate, up);
    let feed = |layer: &Scope, x| {
        if !layer.has("mlp.gate") {
            return gated_mlp_by(&layer.at("mlp"), x, &swiglu);
        }
        let routed = router.route(layer, x)?.gated(&layer.at("mlp.experts"), &swiglu)?;
        Ok(routed + gated_mlp_by(&layer.at("shared_mlp"), x, &swiglu)?)
    };
    let x = model.layers(model.embed(1.0)?, &mut |weights, _, x| llama::blocks(weights, norm, x, &attend, &feed))?;
    model.finish(norm, x)
}

impl Indexer {
    fn read(model: &CausalLm) -> Result<Self> {
        const NESTED: &str = "sparse_attention_config";
        let keys =
            if model.keys.has(NESTED) { model.keys.at(NESTED)? } else { model.keys.clone().aliased(INDEXER_KEYS) };
        let keys = keys.with_defaults(&[("sparse_block_size", 128.0), ("sparse_topk_blocks", 16.0)]);
        let size = keys.count("sparse_block_size", 1 << 12)?;
        let blocks = model.most_tokens().div_ceil(size);
        let chosen = keys.count("sparse_topk_blocks", 1 << 12)?;
        let local = keys.or("sparse_local_block", 1)?;
        ensure!(local <= chosen, InvalidModel, "{local} local blocks are more than the {chosen} that a query sees");
        Ok(Self { size, blocks, chosen: chosen.min(blocks), local })
    }

    /// A block is as good as its best key.
    fn choose(&self, weights: &Scope, attention: &Attention, x: Value) -> Result<Value> {
        let Heads { queries: heads, width, .. } = attention.heads();
        let q = attention.prepare_queries(weights, attention.project_heads(&weights.at("q_proj"), x, heads)?)?;
        let k = attention.project_heads(&weights.at("k_proj"), x, 1)?;
        let k = attention.remember(attention.prepare_keys(weights, k)?)?;
        let by = |last: Dim| dims![1, heads, Symbol::New, last];
        let [zero, head, token, outer, inner] = &std::array::from_fn(Expr::index);
        let term = q.at([zero, head, token, inner]) * k.at([zero, zero, outer, inner]);
        let scores = reduce(Reducer::Sum, &by(Dim::total()), &dims![width], term)?;

        let size = self.size as i32;
        let position = token + Dim::from(Symbol::Past);
        let key = outer * size + inner;
        let is_local = (&position / size - outer).less(self.local as i32);
        let merit =
            key.greater(&position).select(f32::MIN, is_local.select(f32::MAX, scores.at([zero, head, token, &key])));
        let merits = reduce(Reducer::Max, &by(self.blocks.into()), &dims![self.size], merit)?;
        let order = op(Op::Sort { descending: true }, &[merits])?;
        let key = order.at([zero, head, token, &(outer / size)]) * size + outer % size;
        tabulate(DType::I32, &by((self.chosen * self.size).into()), key.greater(position).select(-1, key))
    }
}
