//! The fused ops that models are written with and that have no rule, as ops that have one.

use lanecast_base::{Result, error};
use lanecast_ir::{
    AttentionForm, DType, Expr, Extras, Graph, MatMul, Math, Op, RareOp, Reducer, TOKEN_AXIS, Value, dims,
};

use super::attention::repeat_heads;

/// As `Graph::add`, for a sequence without a past.
pub fn add_differentiable(graph: &mut Graph, op: Op, inputs: &[Value]) -> Result<Value> {
    match op {
        Op::Experts { attrs: MatMul { gate: Some(gate), .. }, count } => {
            let both =
                graph.weight(inputs[1]).and_then(|stack| stack.interleaved().cloned()).filter(|_| inputs.len() == 3);
            let both = both.ok_or_else(|| error!(UnsupportedOp, "the model's experts cannot be trained through"))?;
            let [gates, ups] = both.map(|stack| {
                let stack = graph.matrix(stack, DType::F32)?;
                graph.add(Op::Experts { attrs: MatMul::default(), count }, &[inputs[0], stack, inputs[2]])
            });
            graph.map(gate.of(gates?) * ups?)
        }
        Op::Rare(RareOp::SparseAttention { scale, window }) => sparse_attention(graph, scale.0, window, inputs),
        Op::Rare(RareOp::Sinkhorn { rounds, epsilon }) => {
            let x = graph.add(Op::Softmax { log: false }, inputs)?;
            let mut x = graph.map(x + epsilon.0)?;
            for axis in [1, 2].into_iter().cycle().take(2 * rounds - 1) {
                let sums = graph.over(x, &[axis], Reducer::Sum, |&x| x.into())?;
                x = graph.map(x / (sums + epsilon.0))?;
            }
            Ok(x)
        }
        op => graph.add(op, inputs),
    }
}

/// As attention to all keys, with a mask.
fn sparse_attention(graph: &mut Graph, scale: f32, window: usize, inputs: &[Value]) -> Result<Value> {
    let [q, mut k, mut v, positions] = [0, 1, 2, 3].map(|input| inputs[input]);
    let mut shape = graph.sizes(positions);
    let count = std::mem::replace(&mut shape[3], graph.sizes(k).swap_remove(TOKEN_AXIS));
    let [row, head, query, key, slot] = &std::array::from_fn(Expr::index);
    let is_listed = positions.at([row, head, query, slot]).equals(key);
    let mut is_seen = graph.reduce(Reducer::Max, DType::I32, [&shape, &dims![count]], is_listed)?;
    if let Some(&recent) = inputs.get(4) {
        let is_near = graph.tabulate(DType::I32, &shape, (query - key).within(window as i32))?;
        is_seen = graph.concat(&[is_seen, is_near], 3)?;
        k = graph.concat(&[k, recent], TOKEN_AXIS)?;
        v = graph.concat(&[v, recent], TOKEN_AXIS)?;
    }
    let mask = graph.map_to(DType::F32, is_seen.select(0.0, f32::NEG_INFINITY))?;
    let mask = if shape[1].is(1) { mask } else { repeat_heads(graph, mask, &graph.sizes(q)[1])? };
    let extras = Extras { mask: Some(mask), sinks: inputs.get(5).copied(), ..Extras::NONE };
    graph.attention(AttentionForm::full(scale), [q, k, v], extras)
}
