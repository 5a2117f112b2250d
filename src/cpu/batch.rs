//! Takes the steps of several sequences through the graph together, so that each matmul reads its weight once.

use lanecast_base::Result;
use lanecast_ir::session::Place;
use lanecast_ir::{Bindings, Node, Op};
use ndarray::ArrayD;

use super::{Array, Evaluator, Floats, limits};

/// One sequence's share of a step. Its evaluator has its inputs.
pub struct SlotStep {
    pub slot: usize,
    pub at: Bindings,
    pub outputs: Vec<Place>,
}

pub fn run(slots: &mut [Evaluator], steps: &[SlotStep]) -> Result<()> {
    let graph = slots[0].graph.clone();
    // A decoder's steps are cut to size, and are too short to spend this on.
    if graph.updates.is_empty() {
        steps.iter().try_for_each(|step| limits::check_graph(&graph, &slots[0].last_use, step.at))?;
    }
    let draft = graph.draft_output().unwrap_or(0);
    // For each step, the outputs of each node.
    let mut values: Vec<Vec<Vec<Array>>> = vec![Vec::new(); steps.len()];
    for (index, node) in graph.nodes().iter().enumerate() {
        let is_shared = steps.len() > 1 && !slots[0].only_drafts[index];
        let products = is_shared.then(|| products(&mut slots[0], node, steps, &values)).flatten();
        let mut products = products.into_iter().flatten();
        for (step, values) in steps.iter().zip(&mut values) {
            let own = &mut slots[step.slot];
            values.push(match own.only_drafts[index] && step.outputs.len() <= draft {
                true => Vec::new(),
                false => own.evaluate(&node.op, &node.inputs, &node.outputs, values, step.at, products.next())?,
            });
            for input in node.inputs.iter().filter(|input| own.last_use[input.node] == index) {
                values[input.node].clear();
            }
        }
    }
    steps.iter().zip(&values).try_for_each(|(step, values)| slots[step.slot].finish(values, step.at, &step.outputs))
}

/// If the node is a matmul by constants, its result for each step.
fn products(any: &mut Evaluator, node: &Node, steps: &[SlotStep], values: &[Vec<Vec<Array>>]) -> Option<Vec<Array>> {
    let (op, operands) = match &*node.op {
        Op::WithEpilogue(fused) => (&fused.op, &node.inputs[..fused.operands]),
        op => (op, &node.inputs[..]),
    };
    let (&Op::MatMul(attrs), [x, weight, vectors @ ..]) = (op, operands) else { return None };
    let vectors = vectors.iter().map(|&vector| {
        any.graph.weight(any.graph.base(vector))?;
        any.array(vector, &values[0], steps[0].at).ok()?.floats().cloned()
    });
    let vectors = vectors.collect::<Option<Vec<_>>>()?;
    let parts = values.iter().map(|own| own[x.node].get(x.port)?.floats()).collect::<Option<Vec<_>>>()?;
    let matrix = any.matrix(*weight)?;
    let cols = matrix.weight.cols;
    let width = matrix.weight.rows / if attrs.gate.is_some() { 2 } else { 1 };
    let all: Vec<f32> = parts.iter().flat_map(|part| part.iter().copied()).collect();
    let rows = all.len() / cols;
    let x = Floats::from_shape_vec(&[rows, cols][..], all).ok()?;
    let y = matrix.multiply(&x, attrs, &Vec::from_iter(&vectors), &[rows, width])?;
    let mut rest = y.as_slice()?;
    let results = parts.iter().map(|part| {
        let shape = [&part.shape()[..part.ndim() - 1], &[width]].concat();
        Some(ArrayD::from_shape_vec(shape, rest.split_off(..part.len() / cols * width)?.to_vec()).ok()?.into())
    });
    results.collect()
}
