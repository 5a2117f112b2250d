//! The intermediate representation (IR): a graph of single-assignment values, each with a dtype and a symbolic shape.
//!
//! GGUF, safetensors and ONNX models all become a [`Graph`], so each pass, kernel and backend is written once. Sizes
//! are polynomials ([`Dim`]) over symbols such as the number of new and of cached tokens, so one graph serves every
//! step. A constant is a reference to a range of a file, so building a graph reads no weights.
//!
//! The set of ops ([`Op`]) is small and closed. Most of what a model does beside matmuls, norms and attention is a
//! `Map` or a `Reduce` of a scalar expression ([`Expr`]), written as it reads: `graph.map(gate.silu() * up)`.
//!
//! [`Graph::add`] checks a node's inputs, infers its types, folds it if it can, and returns the existing node if there
//! is an equal one. Nodes therefore always follow their inputs.

mod attributes;
mod builders;
mod computed;
mod dim;
mod dtype;
mod expr;
mod fold;
mod formula;
mod gradient;
mod guards;
mod infer;
mod loops;
pub mod names;
mod op;
mod ports;
mod rare;
mod rebuild;
mod sampling;
mod scalar;
pub mod session;
mod stored;
mod table;
mod tensor_map;

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::rc::Rc;

pub use attributes::{
    AttentionForm, Cell, Conv, Extras, Gate, LinearAttention, MatMul, Norm, NormKind, Recurrence, Rope, WithEpilogue,
};
pub use dim::{Bindings, Dim, Seat, Symbol};
pub use dtype::{DType, Float, Scalar};
pub use expr::{Binary, Expr, Math, Term, Unary};
use fold::Folded;
pub use fold::concatenate;
use foldhash::fast::FixedState;
pub use formula::{Formula, FormulaStep, Reducer};
pub use gradient::GradientOp;
pub use guards::Guards;
pub use infer::broadcast;
use lanecast_base::{Result, ensure};
use lanecast_io::weight::Weight;
pub use loops::Loop;
pub use op::{Number, Numbers, Op, Storage, TOKEN_AXIS, Type, View};
pub use ports::{DeclaredInputs, Name};
pub use rare::RareOp;
pub use sampling::{NO_TOKEN, Penalties, Sampling};
use smallvec::SmallVec;
pub use table::{HostOperand, HostSlice};

/// In parts of about 50 bytes: a node has 16, and one for each input, step of its formula or element of its literal.
/// A small file can ask for any number of them, since some loops are unrolled.
const MAX_PARTS: usize = 1 << 24;
const NODE_PARTS: usize = 16;

/// One output of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value {
    pub node: usize,
    pub port: usize,
}

/// Copies of a graph share their nodes' ops and types, which makes a copy cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub op: Rc<Op>,
    pub inputs: SmallVec<[Value; 3]>,
    pub outputs: Rc<[Type]>,
    op_hash: u64,
}

impl Node {
    /// Whether it reads the number of the run, as the random ops do.
    pub fn differs_by_run(&self) -> bool {
        let formulas = self.op.formula().into_iter().chain(self.op.without_epilogue().formula());
        let has_run = |step: &FormulaStep| matches!(&step.term, Term::Size(dim) if dim.has(Symbol::Run));
        formulas.flat_map(Formula::steps).any(has_run)
            || matches!(&*self.op, Op::Literal { values, .. } if values.iter().flat_map(Number::dim).any(|it| it.has(Symbol::Run)))
    }
}

impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.inputs.iter().fold(self.op_hash, |hash, input| hash.wrapping_mul(31) ^ input.node as u64));
    }
}

#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    existing: HashMap<Node, usize, FixedState>,
    declared_inputs: DeclaredInputs,
    pub outputs: Vec<Value>,
    output_names: Vec<Name>,
    /// For each state, the value that it has in the next step.
    pub updates: Vec<Value>,
    /// The longest sequence that the graph's position tables cover.
    pub positions: Option<usize>,
    /// For an encoder whose decoder may round its activations: that it may too. The passes do not keep it.
    pub may_round: bool,
    guards: Option<Rc<Guards>>,
    parts: usize,
}

impl Graph {
    /// A graph that may decide as the guards' example does.
    pub fn guarded(guards: Rc<Guards>) -> Self {
        Self { guards: Some(guards), ..Self::default() }
    }

    /// Adds a node and returns its first output.
    pub fn add(&mut self, op: impl Into<Rc<Op>>, inputs: &[Value]) -> Result<Value> {
        ensure!(
            self.parts <= MAX_PARTS,
            OutOfMemory,
            "with its loops unrolled, the graph grows past the size of {} plain ops",
            MAX_PARTS / NODE_PARTS
        );
        let op = op.into();
        let outputs = self.types_of(&op, inputs)?;
        match fold::fold(self, &op, inputs, &outputs[0]) {
            Some(Folded::Same(value)) => Ok(value),
            Some(Folded::Known(op)) => self.add(op, &[]),
            Some(Folded::Viewed(value, view)) => self.view(value, view),
            None => {
                let op_hash = FixedState::default().hash_one(&op);
                Ok(self.insert(Node { op, inputs: inputs.into(), outputs: outputs.into(), op_hash }))
            }
        }
    }

    /// What an op would give.
    pub fn types_of(&self, op: &Op, inputs: &[Value]) -> Result<Vec<Type>> {
        infer::outputs(self, op, inputs)
    }

    fn insert(&mut self, node: Node) -> Value {
        let node = *self.existing.entry(node).or_insert_with_key(|node| {
            let steps = node.op.formula().map_or(0, |formula| formula.steps().len());
            let elements = if let Op::Literal { values, .. } = &*node.op { values.len() } else { 0 };
            self.parts += NODE_PARTS + node.inputs.len() + steps + elements;
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        });
        Value { node, port: 0 }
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
        self.uncast(value).is_some_and(|x| [x, value].map(|x| self.dtype(x)) == [DType::I32, DType::I64])
    }

    /// Whether its node reads, computes or gives doubles.
    pub fn needs_doubles(&self, value: Value) -> bool {
        let steps = self.op(value).formula().map_or(&[][..], Formula::steps);
        self.inputs(value).iter().chain([&value]).any(|&value| self.dtype(value) == DType::F64)
            || steps.iter().any(|step| step.dtype == DType::F64)
    }

    pub fn has_doubles(&self) -> bool {
        (0..self.nodes.len()).any(|node| self.needs_doubles(Value { node, port: 0 }))
    }

    /// The value that `value` is a cast of, if neither is a double.
    pub fn uncast(&self, value: Value) -> Option<Value> {
        let (Op::Map { formula, ty }, &[x]) = (self.op(value), self.inputs(value)) else { return None };
        (formula.is_cast_to(ty.dtype) && ty.shape == self.shape(x) && !self.needs_doubles(value)).then_some(x)
    }

    /// The value that `value` is, or is a view of.
    pub fn base(&self, mut value: Value) -> Value {
        while let Op::View(_) = self.op(value) {
            value = self.inputs(value)[0];
        }
        value
    }

    /// The element of a literal that has one, the same in every run.
    pub fn scalar(&self, value: Value) -> Option<Scalar> {
        self.literal(value).filter(|known| known.len() == 1)?.first()?.scalar()
    }

    /// As `scalar`, for floats.
    pub fn real(&self, value: Value) -> Option<f32> {
        self.scalar(value).filter(|_| self.dtype(value).is_float()).map(Scalar::float)
    }

    /// Whether `row` has just one element for each column of `x`.
    pub fn is_row_for(&self, row: Value, x: Value) -> bool {
        self.shape(x).last().is_some_and(|width| self.shape(row).last() == Some(width) && self.count(row) == *width)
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
