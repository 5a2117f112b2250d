//! The gradients of the ops that only move elements.

use lanecast_base::Result;
use lanecast_ir::{DType, Dim, Expr, Graph, Math, Reducer, Value, View};

use super::Backward;

/// Undoes broadcasting from `shape`.
pub fn summed_to(graph: &mut Graph, x: Value, shape: &[Dim]) -> Result<Value> {
    let own = graph.sizes(x);
    let added = own.len() - shape.len();
    let is_broadcast = |&axis: &usize| !own[axis].is(1) && (axis < added || shape[axis - added].is(1));
    let axes: Vec<_> = (0..own.len()).filter(is_broadcast).collect();
    let sum = if axes.is_empty() { x } else { graph.over(x, &axes, Reducer::Sum, |&x| x.into())? };
    graph.reshape(sum, shape)
}

impl Backward<'_> {
    pub(super) fn view(&mut self, view: &View) -> Result<()> {
        let dy = self.dy;
        let shape = self.graph.sizes(self.inputs[0]);
        self.give(0, |graph| match view {
            View::Reshape(_) | View::Widen => graph.reshape(dy, &shape),
            View::Transpose(order) => {
                let inverse = (0..order.len()).flat_map(|axis| order.iter().position(|&own| own == axis));
                graph.transpose(dy, &Vec::from_iter(inverse))
            }
            View::Slice { axis, start, length } => {
                let mut at = Expr::position(shape.len());
                at[*axis] = &at[*axis] - start;
                graph.tabulate(DType::F32, &shape, at[*axis].within(length).select(dy.at(&at), 0.0))
            }
            View::Expand(_) => summed_to(graph, dy, &shape),
        })
    }

    pub(super) fn concat(&mut self, axis: usize) -> Result<()> {
        let dy = self.dy;
        let mut start = Dim::ZERO;
        for (input, &part) in self.inputs.iter().enumerate() {
            let length = self.graph.sizes(part).swap_remove(axis);
            self.give(input, |graph| graph.slice(dy, axis, &start, &length))?;
            start = start + length;
        }
        Ok(())
    }
}
