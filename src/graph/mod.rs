//! The one IR: single-assignment values with a dtype and a symbolic shape.
//!
//! Adding a node checks its inputs, infers its types, folds it if it can, and returns the existing
//! node if there is an equal one. Nodes therefore always follow their inputs.

mod build;
mod dim;
mod dtype;
mod expr;
mod fold;
mod formula;
mod guards;
mod infer;
mod op;
mod rebuild;
mod sampling;
mod scalar;

use std::collections::HashMap;
use std::rc::Rc;

pub(crate) use dim::dims;
pub use dim::{Bindings, Dim, Symbol};
pub use dtype::{DType, Float, Scalar};
pub use expr::{Binary, Expr, Math, Term, Unary};
use fold::Folded;
pub use formula::{Formula, Reducer};
pub use guards::Guards;
pub use infer::broadcast;
pub use op::{Attention, Conv, Extras, Norm, Number, Numbers, Op, Storage, TOKEN_AXIS, Type, View};
pub use sampling::{NO_TOKEN, Sampling};

use crate::error::Result;
use crate::weight::Weight;

/// One output of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value {
    pub node: usize,
    pub port: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Type>,
}

#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    existing: HashMap<(Op, Vec<Value>), usize>,
    pub outputs: Vec<Value>,
    /// For each state, the value that it has in the next step.
    pub updates: Vec<Value>,
    /// The longest sequence that the graph's position tables cover.
    pub positions: Option<usize>,
    guards: Option<Rc<Guards>>,
}

impl Graph {
    /// A graph that may decide as the guards' example does.
    pub fn guarded(guards: Rc<Guards>) -> Self {
        Self { guards: Some(guards), ..Self::default() }
    }

    /// Adds a node and returns its first output.
    pub fn add(&mut self, op: Op, inputs: &[Value]) -> Result<Value> {
        let outputs = infer::outputs(self, &op, inputs)?;
        match fold::fold(self, &op, inputs, &outputs[0]) {
            Some(Folded::Same(value)) => Ok(value),
            Some(Folded::Known(op)) => self.add(op, &[]),
            None => {
                let node = *self.existing.entry((op.clone(), inputs.to_vec())).or_insert_with(|| {
                    self.nodes.push(Node { op, inputs: inputs.to_vec(), outputs });
                    self.nodes.len() - 1
                });
                Ok(Value { node, port: 0 })
            }
        }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn op(&self, value: Value) -> &Op {
        &self.nodes[value.node].op
    }

    /// The inputs of the node that makes `value`.
    pub fn inputs(&self, value: Value) -> &[Value] {
        &self.nodes[value.node].inputs
    }

    pub fn ty(&self, value: Value) -> &Type {
        &self.nodes[value.node].outputs[value.port]
    }

    pub fn shape(&self, value: Value) -> &[Dim] {
        &self.ty(value).shape
    }

    /// The shape, to keep while the graph grows.
    pub fn sizes(&self, value: Value) -> Vec<Dim> {
        self.shape(value).to_vec()
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.ty(value).dtype
    }

    pub fn rank(&self, value: Value) -> usize {
        self.shape(value).len()
    }

    pub fn count(&self, value: Value) -> Dim {
        Dim::product(self.shape(value))
    }

    pub fn literal(&self, value: Value) -> Option<&Numbers> {
        if let Op::Literal { values, .. } = self.op(value) { Some(values) } else { None }
    }

    pub fn weight(&self, value: Value) -> Option<&Weight> {
        if let Op::Constant { weight, .. } = self.op(value) { Some(weight) } else { None }
    }

    /// The value that `value` only reshapes or widens.
    pub fn source(&self, value: Value) -> Value {
        let keeps_elements = self.is_widened(value) || matches!(self.op(value), Op::View(View::Reshape(_)));
        if keeps_elements { self.source(self.inputs(value)[0]) } else { value }
    }

    /// Whether it is a cast from I32 to I64.
    pub fn is_widened(&self, value: Value) -> bool {
        let (Op::Map { formula, ty }, &[x]) = (self.op(value), self.inputs(value)) else { return false };
        let widening = Formula::of([DType::I32], DType::I64, |[x]| x.into());
        self.dtype(x) == DType::I32 && ty.shape == self.shape(x) && widening.is_ok_and(|cast| cast == *formula)
    }

    /// The values that must outlive a step.
    pub fn roots(&self) -> impl Iterator<Item = Value> {
        self.outputs.iter().chain(&self.updates).copied()
    }
}

impl Value {
    /// Another output of the same node.
    pub fn port(self, port: usize) -> Self {
        Self { port, ..self }
    }
}
