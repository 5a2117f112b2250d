//! Reverse-mode differentiation, as a table with a rule for each op.
//!
//! It works on a graph as a model writes it, before the passes have fused anything. They then fuse the gradients too.
//! Weights are frozen, so no rule gives a gradient for one.

mod attention;
mod formulas;
mod layers;
mod linear_attention;
mod plainer;
mod views;

use std::collections::HashMap;

use lanecast_base::{Result, bail};
use lanecast_ir::{GradientOp, Graph, Op, Value};
pub use plainer::add_differentiable;

/// What a rule is given. It hands `give` the gradient of each input that is `wanted`.
struct Backward<'a> {
    graph: &'a mut Graph,
    inputs: &'a [Value],
    /// One of the node's outputs, and its gradient.
    y: Value,
    dy: Value,
    wanted: Vec<bool>,
    gradients: &'a mut HashMap<Value, Value>,
}

impl Backward<'_> {
    fn rule(&mut self, op: &Op) -> Result<()> {
        match (op, self.y.port) {
            (Op::Map { formula, .. }, _) => self.formula(formula, None),
            (Op::Reduce { formula, over, reducer, .. }, _) => self.reduction(formula, over, *reducer),
            (Op::View(view), _) => self.view(view),
            (Op::Concat { axis }, _) => self.concat(*axis),
            (Op::MatMul(attrs), _) => self.matmul(*attrs, 1, None),
            (Op::Experts { attrs, count }, _) => self.matmul(*attrs, *count, Some(self.inputs[2])),
            (Op::BatchMatMul, _) => self.batch_matmul(),
            (Op::Route { normalized, .. }, 1) => self.route(*normalized),
            (Op::Softmax { log }, _) => self.softmax(*log),
            (Op::Norm(attrs), _) => self.norm(*attrs),
            (Op::Rope(attrs), _) if !attrs.per_column => self.rope(*attrs),
            (Op::Attention(form), _) => self.attention(form),
            (Op::LinearAttention(form), 0) => self.linear_attention(*form),
            _ => Ok(()),
        }
    }

    /// Adds to an input's gradient, if that is wanted.
    fn give(&mut self, input: usize, gradient: impl FnOnce(&mut Graph) -> Result<Value>) -> Result<()> {
        if std::mem::take(&mut self.wanted[input]) {
            let gradient = gradient(self.graph)?;
            accumulate(self.graph, self.gradients, self.inputs[input], gradient)?;
        }
        Ok(())
    }
}

/// Adds a term to the gradient of `value`.
pub fn accumulate(graph: &mut Graph, gradients: &mut HashMap<Value, Value>, value: Value, term: Value) -> Result<()> {
    let sum = gradients.get(&value).map_or(Ok(term), |&earlier| graph.map(earlier + term))?;
    gradients.insert(value, sum);
    Ok(())
}

/// From the `gradients` of some values, adds the nodes that give those of `leaves`. A leaf on which nothing depends has
/// none. No gradient passes through a `GradientOp::Recall`.
pub fn backward(
    graph: &mut Graph,
    mut gradients: HashMap<Value, Value>,
    leaves: &[Value],
) -> Result<Vec<Option<Value>>> {
    let mut varies = vec![false; graph.nodes().len()];
    leaves.iter().for_each(|leaf| varies[leaf.node] = true);
    let is_varying = |graph: &Graph, varies: &[bool], x: Value| varies[x.node] && graph.dtype(x).is_float();
    for (index, node) in graph.nodes().iter().enumerate() {
        varies[index] |= *node.op != Op::Gradient(GradientOp::Recall)
            && node.inputs.iter().any(|&input| is_varying(graph, &varies, input));
    }
    for index in (0..varies.len()).rev().filter(|&index| varies[index]) {
        let node = graph.nodes()[index].clone();
        for y in (0..node.outputs.len()).map(|port| Value { node: index, port }) {
            let Some(&dy) = gradients.get(&y).filter(|_| !leaves.contains(&y)) else { continue };
            let wanted = node.inputs.iter().map(|&input| is_varying(graph, &varies, input)).collect();
            let mut step = Backward { graph, inputs: &node.inputs, y, dy, wanted, gradients: &mut gradients };
            step.rule(&node.op)?;
            if let Some(input) = step.wanted.iter().position(|&is_wanted| is_wanted) {
                let name: String = format!("{:?}", node.op).chars().take_while(char::is_ascii_alphabetic).collect();
                bail!(UnsupportedOp, "the model cannot be trained: there is no gradient for input {input} of {name}");
            }
        }
    }
    Ok(leaves.iter().map(|leaf| gradients.get(leaf).copied()).collect())
}
