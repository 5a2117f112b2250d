//! Multi-head attention.

use lanecast_base::{Result, ensure};
use lanecast_ir::{self as ir, AttentionForm, Dim, Extras, Float, Op, RareOp, Storage, Symbol, TOKEN_AXIS};

use crate::{Angles, Keys, Normalizer, Scope, Value, concat, linear_parts, linear_to, op, update, with_graph};

/// Those of one attention.
#[derive(Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    /// Of the keys, and of the values. Neighbouring heads of queries share one.
    pub keys: usize,
    pub width: usize,
}

impl Heads {
    /// Of their number and of their width. It keeps products of two sizes within 32 bits.
    pub const MAX: usize = 1 << 14;

    pub fn new(queries: usize, keys: usize, width: usize) -> Result<Self> {
        let in_range = [queries, keys, width].iter().all(|size| (1..=Self::MAX).contains(size));
        let fits = in_range && queries.is_multiple_of(keys);
        ensure!(fits, InvalidModel, "{queries} heads of {width} cannot share {keys} KV heads");
        Ok(Self { queries, keys, width })
    }

    /// `count` heads that share nothing, and together are `width` wide.
    pub fn dividing(width: usize, count: usize) -> Result<Self> {
        let fits = width > 0 && width.is_multiple_of(count);
        ensure!(fits, InvalidModel, "a width of {width} cannot be split into {count} heads");
        Self::new(count, count, width / count)
    }

    /// From `num_attention_heads`, `num_key_value_heads`, and `head_dim` or `hidden_size`.
    pub fn read(keys: &Keys) -> Result<Self> {
        let queries: usize = keys.need("num_attention_heads")?;
        let width = keys.or("head_dim", keys.need::<usize>("hidden_size")? / queries.max(1))?;
        Self::new(queries, keys.or("num_key_value_heads", queries)?, width)
    }
}

/// As it is made, each token sees all, and scores are divided by the root of a head's width.
///
/// [`apply`](Self::apply) is the usual block. Its stages are public for the models that do something between them.
#[derive(Clone)]
pub struct Attention {
    heads: Heads,
    form: AttentionForm,
    extras: Extras<ir::Value>,
    is_fused: bool,
    qk_norm: Option<Normalizer>,
    angles: Option<Angles>,
    cache: Option<Storage>,
}

impl Attention {
    pub fn new(heads: Heads) -> Self {
        let form = AttentionForm::full((heads.width as f32).sqrt().recip());
        Self { heads, form, extras: Extras::NONE, is_fused: false, qk_norm: None, angles: None, cache: None }
    }

    /// A query sees the keys up to its own position. `first` is that of the first query.
    pub fn causal(mut self, first: impl Into<Dim>) -> Self {
        self.form.offset = first.into();
        self.form.after = Some(0);
        self
    }

    /// Causal, with a KV cache of the earlier steps.
    pub fn cached(mut self, storage: Storage) -> Self {
        self.cache = Some(storage);
        self.causal(Symbol::Past)
    }

    /// A sliding window: a token sees so many, itself and those before it.
    pub fn window(mut self, tokens: Option<usize>) -> Self {
        self.form.before = tokens.map(|tokens| tokens.saturating_sub(1));
        self
    }

    /// Its window does not slide: a token sees only those of its own chunk.
    pub fn chunked(mut self) -> Self {
        self.form.is_chunked = true;
        self
    }

    /// An encoder's sliding window: a token sees so many on each side.
    pub fn radius(mut self, tokens: usize) -> Self {
        self.form.before = Some(tokens);
        self.form.after = Some(tokens);
        self
    }

    /// Whether a query sees `Symbol::Ahead` keys further, which is how an image's tokens see each other in a decoder.
    pub fn sees_ahead(mut self, sees_ahead: bool) -> Self {
        self.form.sees_ahead = sees_ahead;
        self
    }

    /// The factor of the scores.
    pub fn scale(mut self, scale: f32) -> Self {
        self.form.scale = Float(scale);
        self
    }

    /// Scores are squashed to within `cap` of zero.
    pub fn softcap(mut self, cap: Option<f32>) -> Self {
        self.form.softcap = cap.map(Float);
        self
    }

    /// `[heads]`: a score that joins the softmax and has no value.
    pub fn sinks(mut self, sinks: Value) -> Self {
        self.extras.sinks = Some(sinks.id());
        self
    }

    /// Added to the scores. It broadcasts to `[batch, heads, queries, keys]`; minus infinity hides a key.
    pub fn bias(mut self, bias: Value) -> Self {
        self.extras.mask = Some(bias.id());
        self
    }

    /// For a padded batch, `[batch, 2]` of I32: each row's first position, and how many of its keys are no padding.
    pub fn lengths(mut self, lengths: Option<Value>) -> Self {
        self.extras.rows = lengths.map(Value::id);
        self
    }

    /// Whether queries, keys and values come from one `qkv_proj`.
    pub fn fused(mut self, is_fused: bool) -> Self {
        self.is_fused = is_fused;
        self
    }

    /// Each head of the queries and of the keys is normalized, by `q_norm` and `k_norm`.
    pub fn qk_norm(mut self, norm: Normalizer) -> Self {
        self.qk_norm = Some(norm);
        self
    }

    /// Queries and keys are rotated, after their norm.
    pub fn rope(mut self, angles: Angles) -> Self {
        self.angles = Some(angles);
        self
    }

    pub fn heads(&self) -> Heads {
        self.heads
    }

    /// Self-attention on `[batch, tokens, width]`, with `q_proj`, `k_proj`, `v_proj` and `o_proj`.
    pub fn apply(&self, weights: &Scope, x: Value) -> Result<Value> {
        let [q, k, v] = self.project(weights, x)?;
        let q = self.prepare_queries(weights, q)?;
        let memory = self.prepare_memory(weights, k, v)?;
        self.output(weights, self.attend(q, memory)?, x.width())
    }

    /// Attention on keys and values that are given: an encoder's, or an earlier layer's.
    pub fn cross(&self, weights: &Scope, x: Value, memory: [Value; 2]) -> Result<Value> {
        let q = self.project_heads(&weights.at("q_proj"), x, self.heads.queries)?;
        let q = self.prepare_queries(weights, q)?;
        self.output(weights, self.attend(q, memory)?, x.width())
    }

    /// The keys and values of `x`, for [`cross`](Self::cross).
    pub fn memory(&self, weights: &Scope, x: Value) -> Result<[Value; 2]> {
        let [k, v] = self.project_memory(weights, x)?;
        self.prepare_memory(weights, k, v)
    }

    /// The queries, keys and values, each `[batch, heads, tokens, width]`.
    pub fn project(&self, weights: &Scope, x: Value) -> Result<[Value; 3]> {
        let Heads { queries, keys, width } = self.heads;
        if self.is_fused {
            let [q, k, v] = linear_parts(&weights.at("qkv_proj"), x, [queries * width, keys * width, keys * width])?;
            return Ok([q.split_heads(queries)?, k.split_heads(keys)?, v.split_heads(keys)?]);
        }
        let q = self.project_heads(&weights.at("q_proj"), x, queries)?;
        let [k, v] = self.project_memory(weights, x)?;
        Ok([q, k, v])
    }

    /// The keys and values alone.
    pub fn project_memory(&self, weights: &Scope, x: Value) -> Result<[Value; 2]> {
        let k = self.project_heads(&weights.at("k_proj"), x, self.heads.keys)?;
        let v = self.project_heads(&weights.at("v_proj"), x, self.heads.keys)?;
        Ok([k, v])
    }

    /// One linear layer, as `count` heads.
    pub fn project_heads(&self, weights: &Scope, x: Value, count: usize) -> Result<Value> {
        linear_to(weights, x, count * self.heads.width)?.split_heads(count)
    }

    /// Normalizes and rotates them.
    pub fn prepare_queries(&self, weights: &Scope, q: Value) -> Result<Value> {
        let temperature = self.angles.as_ref().and_then(|angles| angles.temperature.as_ref());
        self.position(&weights.at("q_norm"), temperature.map_or(q, |factor| q * factor))
    }

    pub fn prepare_keys(&self, weights: &Scope, k: Value) -> Result<Value> {
        self.position(&weights.at("k_norm"), k)
    }

    /// Normalizes and rotates the keys. With a cache, both come back after those of all earlier tokens.
    pub fn prepare_memory(&self, weights: &Scope, k: Value, v: Value) -> Result<[Value; 2]> {
        Ok([self.remember(self.prepare_keys(weights, k)?)?, self.remember(v)?])
    }

    /// The softmax of the scores, times the values: `[batch, heads, tokens, width]`.
    pub fn attend(&self, q: Value, [k, v]: [Value; 2]) -> Result<Value> {
        with_graph(|graph| graph.attention(self.form.clone(), [q.id(), k.id(), v.id()], self.extras))
    }

    /// As `attend`, where each query sees only the keys at its `positions`. See `RareOp::SparseAttention`.
    pub fn attend_sparsely(&self, q: Value, [k, v]: [Value; 2], positions: Value) -> Result<Value> {
        op(Op::Rare(RareOp::SparseAttention { scale: self.form.scale, window: 0 }), &[q, k, v, positions])
    }

    /// Joins the heads, and applies `o_proj`, which gives `width` outputs.
    pub fn output(&self, weights: &Scope, heads: Value, width: usize) -> Result<Value> {
        linear_to(&weights.at("o_proj"), heads.join_heads()?, width)
    }

    fn position(&self, weights: &Scope, heads: Value) -> Result<Value> {
        let heads = self.qk_norm.map_or(Ok(heads), |norm| norm.apply(weights, heads))?;
        self.angles.as_ref().map_or(Ok(heads), |angles| angles.rotate(heads))
    }

    /// With a cache, `x` after that of all earlier tokens.
    pub fn remember(&self, x: Value) -> Result<Value> {
        let Some(storage) = self.cache else { return Ok(x) };
        let past = with_graph(|graph| graph.state_for(x.id(), graph.updates.len(), storage))?;
        let all = concat(&[past, x], TOKEN_AXIS)?;
        update(all);
        Ok(all)
    }
}
