//! Adds LoRA's update to the matmuls of a graph that has been optimized: <https://arxiv.org/abs/2106.09685>.
//!
//! The passes have by then joined the weights as they do without an adapter. So the weights on a device serve any
//! adapter, or none.

use lanecast_base::Result;
use lanecast_io::weight::Weight;
use lanecast_ir::{DType, Graph, MatMul, Op, Value, dims};

use super::sweep::Sweep;
use super::{Hardware, elementwise};

/// `factors` gives a weight's `[a, b]`, if `b a` is to be added to it.
pub fn add_low_rank(graph: &Graph, factors: &mut dyn FnMut(&Weight) -> Option<[Weight; 2]>) -> Result<Graph> {
    let mut adapted = graph.clone();
    // What stands for each node in the copy, which grows after the nodes that are there.
    let mut copies: Vec<Value> = Vec::new();
    let copy_of = |copies: &[Value], value: &Value| copies[value.node].port(value.port);
    for node in graph.nodes() {
        let inputs: Vec<_> = node.inputs.iter().map(|input| copy_of(&copies, input)).collect();
        let update = match node.op.without_epilogue() {
            &Op::MatMul(attrs) => graph.weight(node.inputs[1]).and_then(&mut *factors).map(|both| (attrs, both)),
            _ => None,
        };
        copies.push(match (update, &*node.op) {
            (None, _) => adapted.add(node.op.clone(), &inputs)?,
            (Some((attrs, both)), Op::WithEpilogue(fused)) => {
                let (operands, others) = inputs.split_at(fused.operands);
                let result = with_update(&mut adapted, attrs, operands, both)?;
                let inputs = fused.arguments(others, adapted.reshape(result, &fused.ty.shape)?);
                adapted.add(Op::Map { formula: fused.formula.clone(), ty: fused.ty.clone() }, &inputs)?
            }
            (Some((attrs, both)), _) => with_update(&mut adapted, attrs, &inputs, both)?,
        });
    }
    adapted.outputs.iter_mut().chain(&mut adapted.updates).for_each(|root| *root = copy_of(&copies, root));
    let mut sweep = Sweep::new(&adapted, Hardware::default())?;
    sweep.exhaust(elementwise::merge)?;
    sweep.exhaust(elementwise::epilogue)?;
    Ok(sweep.graph)
}

fn with_update(graph: &mut Graph, attrs: MatMul, inputs: &[Value], [a, b]: [Weight; 2]) -> Result<Value> {
    let base = graph.add(Op::MatMul(MatMul { gate: None, ..attrs }), inputs)?;
    let norm_weight = attrs.norm.and(inputs.last().copied());
    let down: Vec<_> = [inputs[0], graph.matrix(a, DType::F32)?].into_iter().chain(norm_weight).collect();
    let down = graph.add(Op::MatMul(MatMul { norm: attrs.norm, ..MatMul::default() }), &down)?;
    let update = graph.project(down, b)?;
    let sum = graph.map(base + update)?;
    let Some(gate) = attrs.gate else { return Ok(sum) };
    let mut shape = graph.sizes(sum);
    let pairs = shape.pop().and_then(|rows| rows.checked_div(&2.into())).unwrap_or_default();
    let sum = graph.reshape(sum, &[&shape[..], &dims![pairs, 2]].concat())?;
    let [gates, ups] = [0, 1].map(|side: usize| graph.pick(sum, shape.len() + 1, side));
    graph.map(gate.of(gates?) * ups?)
}
