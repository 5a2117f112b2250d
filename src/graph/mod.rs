//! The one IR: single-assignment values with a dtype and a symbolic shape.
//!
//! Adding a node checks its inputs, infers its types, folds it if it can, and returns the existing
//! node if there is an equal one. Nodes therefore always follow their inputs.

mod build;
mod dim;
mod expr;
mod fold;
mod infer;
mod op;
mod rebuild;
mod sampling;

use std::collections::HashMap;

use ndarray::ArrayD;

pub(crate) use dim::dims;
pub use dim::{Bindings, Dim, Symbol};
pub use expr::{Binary, Expr, Unary};
use fold::Folded;
pub use op::{DType, Float, Op, Storage, TOKEN_AXIS, Type, View};
pub use sampling::{NO_TOKEN, Sampling};

use crate::error::Result;
use crate::weight::Weight;

/// One output of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value {
    pub node: usize,
    pub port: usize,
}

#[derive(Clone, Debug)]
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
}

impl Graph {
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

    pub fn literal(&self, value: Value) -> Option<&ArrayD<Dim>> {
        if let Op::Literal { values, .. } = self.op(value) { Some(values) } else { None }
    }

    pub fn weight(&self, value: Value) -> Option<&Weight> {
        if let Op::Constant { weight, .. } = self.op(value) { Some(weight) } else { None }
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
