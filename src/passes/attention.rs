//! Softmax attention that exports spell out.

use lanecast_base::Result;
use lanecast_ir::{AttentionForm, DType, Dim, Expr, Extras, Float, Graph, Math, Op, Term, Value, View, dims};

use super::Sweep;

/// How many scalings and masks may lie between the matmul and the softmax.
const MAX_STEPS: usize = 8;

/// A score that is overwritten with this, or less, weighs nothing beside any that is not.
pub const HIDING: f32 = -1e4;

/// Adding this overwrites any score.
const ABSORBING: f32 = -1e30;

/// `softcap(scale * q kᵀ) + mask`
struct Scores {
    q: Value,
    transposed_k: Value,
    scale: f32,
    softcap: Option<f32>,
    /// With the shape that it is added in.
    mask: Option<(Expr, Vec<Dim>)>,
    mask_inputs: Vec<Value>,
}

/// `softmax(scores) v`
pub fn softmax(sweep: &mut Sweep, y: Value) -> Option<()> {
    let [weights, v] = sweep.operands(y, |op| *op == Op::BatchMatMul)?;
    let mut weights = matrices(sweep, weights);
    // This zeroes a row that is all masked, as the Attention op does.
    if let Some([unguarded]) = sweep.matches(weights, |[p]| p.is_nan().cast(DType::Bool).select(0, p)).pop() {
        weights = matrices(sweep, unguarded);
    }
    let [logits] = sweep.operands(weights, |op| *op == Op::Softmax { log: false })?;
    let found = scores(sweep, logits, 0);
    let Scores { q, transposed_k, scale, softcap, mask, mask_inputs } =
        sweep.expect(found, "its scores are more than a matmul that is scaled, capped and masked")?;
    let is_narrow = |x: Value| sweep.graph.ty(x).width().is_some_and(|width| width <= AttentionForm::MAX_WIDTH);
    sweep.require(is_narrow(q) && is_narrow(v), "its heads are too wide, or of no fixed size")?;

    let leaves = [&[q, transposed_k, v], &mask_inputs[..]].concat();
    let (q, q_scale) = unscaled(sweep, q)?;
    let (transposed_k, k_scale) = unscaled(sweep, transposed_k)?;
    let attrs = AttentionForm { softcap: softcap.map(Float), ..AttentionForm::full(scale * q_scale * k_scale) };
    let shape = mask.as_ref().map_or(sweep.graph.sizes(weights), |(_, shape)| shape.clone());
    let leading = batch_and_heads(&shape);
    let transposed_k = matrices(sweep, transposed_k);
    sweep.fuse(y, &leaves, |graph| {
        let last = graph.rank(transposed_k) - 1;
        let k = graph.move_axis(transposed_k, last, last - 1)?;
        let [q, k, v] = [q, k, v].map(|x| graph.reshape(x, &[&leading, &graph.shape(x)[graph.rank(x) - 2..]].concat()));
        let mask = mask.map(|(mask, _)| mask_for(graph, mask, &shape, &leading)).transpose()?;
        let attended = graph.attention(attrs, [q?, k?, v?], Extras { mask, ..Extras::NONE })?;
        let attended = graph.map_to(graph.dtype(y), attended)?;
        graph.reshape(attended, &graph.sizes(y))
    })
}

/// Looks through casts, and reshapes that keep the last two axes.
fn matrices(sweep: &Sweep, mut value: Value) -> Value {
    loop {
        let inner = sweep.uncast(sweep.unreshaped(value));
        let [old, new] = [value, inner].map(|x| sweep.graph.shape(x).last_chunk::<2>());
        if inner == value || old != new {
            return value;
        }
        value = inner;
    }
}

fn scores(sweep: &mut Sweep, value: Value, depth: usize) -> Option<Scores> {
    let value = Some(matrices(sweep, value)).filter(|_| depth < MAX_STEPS)?;
    if let Some([q, transposed_k]) = sweep.operands(value, |op| *op == Op::BatchMatMul) {
        return Some(Scores { q, transposed_k, scale: 1.0, softcap: None, mask: None, mask_inputs: Vec::new() });
    }
    if let Some((inner, factor)) = scaling(sweep, value) {
        let own = scores(sweep, inner, depth + 1)?;
        let softcap = own.softcap.map(|cap| cap * factor);
        let mask = own.mask.map(|(mask, shape)| (mask * factor, shape));
        return Some(Scores { scale: own.scale * factor, softcap, mask, ..own });
    }
    if let Some([inner]) = sweep.matches(value, |[s]| s.tanh()).pop() {
        let own = scores(sweep, inner, depth + 1).filter(|own| own.softcap.is_none() && own.mask.is_none())?;
        return Some(Scores { softcap: Some(1.0), ..own });
    }
    let shape = sweep.graph.sizes(value);
    maskings(sweep, value, depth == 0).into_iter().find_map(|(inner, input, mask)| {
        let mut own = (sweep.graph.shape(inner) == shape).then(|| scores(sweep, inner, depth + 1))??;
        let earlier = own.mask.take().map(|(earlier, its_shape)| (its_shape == shape).then_some(earlier));
        own.mask = Some((earlier.map_or(Some(mask.clone()), |earlier| Some(earlier? + &mask))?, shape.clone()));
        own.mask_inputs.push(input);
        Some(own)
    })
}

/// Each way to read `value` as masked scores: those, the mask, and what it adds to them.
fn maskings(sweep: &mut Sweep, value: Value, is_last: bool) -> Vec<(Value, Value, Expr)> {
    let mut found: Vec<_> =
        sweep.matches(value, |[s, mask]| s + mask).into_iter().map(|[s, mask]| (s, mask, mask.into())).collect();
    for [flag, a, b] in sweep.matches(value, |[flag, a, b]| flag.select(a, b)) {
        // A milder fill would let a later mask decide among the overwritten scores.
        let hides = |x: Value| {
            sweep
                .graph
                .real(x)
                .filter(|&fill| fill <= if is_last { HIDING } else { ABSORBING })
                .map(|fill| fill.min(ABSORBING))
        };
        found.extend(hides(b).map(|fill| (a, flag, flag.select(0.0, fill))));
        found.extend(hides(a).map(|fill| (b, flag, flag.select(fill, 0.0))));
    }
    found
}

/// What `value` is a positive constant times.
fn scaling(sweep: &mut Sweep, value: Value) -> Option<(Value, f32)> {
    let products = sweep.matches(value, |[x, by]| x * by).into_iter().map(|found| (found, 1));
    let quotients = sweep.matches(value, |[x, by]| x / by).into_iter().map(|found| (found, -1));
    let mut factors =
        products.chain(quotients).filter_map(|([x, by], power)| Some((x, sweep.graph.real(by)?.powi(power))));
    factors.find(|&(x, factor)| factor.is_normal() && factor > 0.0 && sweep.graph.ty(x) == sweep.graph.ty(value))
}

/// Queries or keys without the scaling that only the attention sees, and that.
fn unscaled(sweep: &mut Sweep, x: Value) -> Option<(Value, f32)> {
    match scaling(sweep, sweep.graph.base(x)).filter(|&(inner, _)| sweep.is_private(x) && sweep.encloses(x, &[inner])) {
        Some((inner, factor)) => Some((sweep.graph.view_like(inner, x).ok()?, factor)),
        None => Some((x, 1.0)),
    }
}

fn batch_and_heads(scores: &[Dim]) -> Vec<Dim> {
    match &scores[..scores.len() - 2] {
        [batch @ .., heads] if heads.fixed().is_some_and(|heads| heads > 0) => dims![Dim::product(batch), heads],
        batch => dims![Dim::product(batch), 1],
    }
}

fn mask_for(graph: &mut Graph, mask: Expr, scores: &[Dim], leading: &[Dim]) -> Result<Value> {
    let mask = if let Term::Element(whole) = *mask.term() { whole } else { graph.map_to(DType::F32, mask)? };
    let (own, matrix) = scores.split_at(scores.len() - 2);
    if own == leading || graph.rank(mask) <= 2 {
        return Ok(mask);
    }
    let all = graph.expand(mask, scores)?;
    graph.reshape(all, &[leading, matrix].concat())
}

/// Keys and values whose heads are repeated to match the queries'. The op shares them by itself.
pub fn repeated_heads(sweep: &mut Sweep, y: Value) -> Option<()> {
    let op @ Op::Attention(_) = sweep.graph.op(y) else { return None };
    let op = op.clone();
    let mut inputs = sweep.graph.inputs(y).to_vec();
    let [k, v] = [1, 2].map(|input| unrepeated(sweep, inputs[input]));
    k.or(v)?;
    let both = k.zip(v).filter(|&(k, v)| sweep.graph.shape(k)[1] == sweep.graph.shape(v)[1]);
    (inputs[1], inputs[2]) = sweep.expect(both, "keys and values are not repeated alike")?;
    sweep.replace([y], |graph| Ok([graph.add(op, &inputs)?]))
}

fn unrepeated(sweep: &mut Sweep, repeated: Value) -> Option<Value> {
    let expanded = sweep.unreshaped(repeated);
    let [x] = sweep.operands(expanded, |op| matches!(op, Op::View(View::Expand(_))))?;
    let graph = &mut sweep.graph;
    let [batch, _, tokens, width] = graph.shape(repeated) else { return None };
    let wide = graph.shape(expanded);
    let heads = if wide.len() == 5 { wide[1].clone() } else { Dim::ONE };
    let fits = wide.first() == Some(batch)
        && wide.ends_with(&dims![tokens, width])
        && graph.shape(x) == [&wide[..wide.len().checked_sub(3)?], &dims![1, tokens, width]].concat();
    let shape = dims![batch, heads, tokens, width];
    fits.then(|| graph.reshape(x, &shape).ok())?
}
