//! The gradients of attention, and the sharing of heads that linear attention has too.

use lanecast_base::{Result, error};
use lanecast_ir::{AttentionForm, Dim, GradientOp, Graph, Op, Value, dims};

use super::Backward;
use super::views::summed_to;

/// The shape of `shared` with an axis for the neighbours among `heads` that share each of its own, and that with one.
fn grouped(graph: &Graph, shared: Value, heads: &Dim) -> Result<[Vec<Dim>; 2]> {
    let shape = graph.shape(shared);
    let group = heads.checked_div(&shape[1]);
    let group = group.ok_or_else(|| error!(UnsupportedOp, "{heads:?} heads cannot share those of {shape:?}"))?;
    Ok([group, Dim::ONE].map(|group| [&shape[..2], &[group], &shape[2..]].concat()))
}

/// With a copy of a head for each that shares it.
pub fn repeat_heads(graph: &mut Graph, shared: Value, heads: &Dim) -> Result<Value> {
    let [all, own] = grouped(graph, shared, heads)?;
    let x = graph.reshape(shared, &own)?;
    let x = graph.expand(x, &all)?;
    graph.reshape(x, &[&dims![&all[0], heads], &all[3..]].concat())
}

/// The gradient of `shared`, from that of each head that shares it.
pub fn sum_heads(graph: &mut Graph, by_head: Value, shared: Value) -> Result<Value> {
    let [all, own] = grouped(graph, shared, &graph.shape(by_head)[1])?;
    let x = graph.reshape(by_head, &all)?;
    let x = summed_to(graph, x, &own)?;
    graph.reshape(x, &graph.sizes(shared))
}

impl Backward<'_> {
    pub(super) fn attention(&mut self, form: &AttentionForm) -> Result<()> {
        let inputs = [&self.inputs[..3], &[self.y, self.dy], &self.inputs[3..]].concat();
        let all = self.graph.add(Op::Gradient(GradientOp::Attention(form.clone().into())), &inputs)?;
        (0..3).try_for_each(|input| self.give(input, |graph| sum_heads(graph, all.port(input), inputs[input])))
    }
}
