//! A graph with its weights, and what is known of it before any step.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use lanecast_base::{Reporter, Result, sort};
use lanecast_interpreter::Plain;
use lanecast_io::encoding::{Conversion, Encoding};
use lanecast_io::weight::Weight;
use lanecast_ir::Symbol::Past;
use lanecast_ir::{Binary, DType, Dim, GradientOp, Graph, Node, Op, Storage, Term, Value, View};
use lanecast_simd::{Isa, Layout};
use smallvec::SmallVec;

use crate::weights::{self, Form, Loaded, Stored};

/// A transposed convolution is a job for each phase of its stride, up to this many.
const MOST_PHASES: usize = 4096;

/// A constant that is larger than all of its inputs is worth keeping only up to this size.
const MOST_GROWN: usize = 1 << 18;

pub struct Model {
    pub graph: Graph,
    pub isa: Isa,
    pub plain: Plain,
    pub nodes: Vec<Facts>,
    pub order: Vec<usize>,
    /// Whether the steps of several sequences can take turns node by node.
    pub can_batch: bool,
    /// Whether one step's plan can be taken on to the next position.
    pub can_advance: bool,
    /// The storage of a KV cache, if one is narrower than f32. Activations may then be rounded too.
    pub rounding: Option<Storage>,
    /// Whether its plan is the same for the same sizes.
    pub is_stateless: bool,
    /// The multiply-adds of all weights for one token.
    pub token_work: u64,
}

#[derive(Default)]
pub struct Facts {
    /// A constant's elements, or the parts of the weight that an op multiplies by or looks up in.
    pub weights: SmallVec<[Rc<Stored>; 2]>,
    /// Whether those are two parts, of the even rows and of the odd.
    pub takes_turns: bool,
    /// The nodes that nothing reads after this one.
    pub last_reads: SmallVec<[usize; 2]>,
    pub is_optional: bool,
    /// Whether it is the same in every step, and worth keeping.
    pub is_constant: bool,
    /// Whether its jobs follow from its inputs' tensors alone, and not from the position.
    pub is_steady: bool,
}

/// How large the integers of a value can be.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Span {
    /// No row has two that are over 255 apart.
    Bytes,
    Shorts,
    Any,
}

impl Model {
    pub async fn load(graph: Graph, isa: Isa, loaded: &mut Loaded, reporter: &Reporter) -> Result<Self> {
        let mut forms: Vec<_> = graph.nodes().iter().map(|node| matrix_forms(&graph, node, isa)).collect();
        // A tied embedding is looked up in the output layer's panels.
        let multiplied: HashSet<_> = forms.iter().flatten().chain(loaded.keys()).cloned().collect();
        let mut plain = HashMap::new();
        for (node, own) in graph.nodes().iter().zip(&mut forms) {
            let packed = match (&*node.op, graph.weight(*node.inputs.first().unwrap_or(&Value { node: 0, port: 0 }))) {
                (Op::Gather, Some(table)) => {
                    let shared = (table.clone(), Form::Matrices { count: 1, parity: None });
                    own.push(if multiplied.contains(&shared) { shared } else { (table.clone(), Form::Rows) });
                    Some(0)
                }
                _ => (!own.is_empty()).then_some(1),
            };
            let others = node.inputs.iter().enumerate().filter(|(index, _)| Some(*index) != packed);
            plain.extend(others.filter_map(|(_, &input)| Some((input.node, graph.weight(input)?))));
        }
        plain.extend(graph.roots().filter_map(|root| Some((root.node, graph.weight(root)?))));
        for (node, weight) in plain {
            let is_coded = matches!(weight.encoding, Encoding::Blocks(_) | Encoding::NBits(_));
            forms[node].push((if is_coded { weight.convert(Conversion::F32) } else { weight.clone() }, Form::Rows));
        }
        weights::load(&forms.concat(), isa.lanes, loaded, reporter).await?;

        let mut nodes: Vec<Facts> = Vec::new();
        let last_uses = graph.last_uses();
        for ((node, forms), is_optional) in graph.nodes().iter().zip(&forms).zip(graph.optional_nodes()) {
            let is_constant = node.inputs.iter().all(|input| nodes[input.node].is_constant) && is_fixed(&graph, node);
            let weights = forms.iter().map(|key| loaded[key].clone()).collect();
            let read = node.inputs.iter().map(|input| input.node);
            let last_reads = sort::distinct(read.filter(|&input| last_uses[input] == nodes.len())).into();
            nodes.push(Facts {
                weights,
                takes_turns: takes_turns(&graph, node),
                last_reads,
                is_optional,
                is_constant,
                is_steady: is_constant || is_steady(node),
            });
        }
        let ops = || graph.nodes().iter().map(|node| node.op.without_epilogue());
        let is_borrowed =
            |node: &Node| matches!(node.op.without_epilogue(), Op::Conv(_)) && !can_convolve(&graph, node);
        let has_loop = ops().any(|op| matches!(op, Op::Repeat { .. }));
        let token_work = forms.iter().flatten().map(|(weight, form)| match form {
            Form::Matrices { count, parity } => {
                weight.rows as u64 * weight.cols as u64 / (count << parity.iter().len()) as u64
            }
            _ => 0,
        });
        Ok(Self {
            plain: Plain::new(graph.nodes().iter().any(is_borrowed)).await?,
            rounding: ops().find_map(|op| match *op {
                Op::State { storage, .. } if storage != Storage::F32 => Some(storage),
                // It has no cache, and is rounded as beside one that is finer than int8.
                Op::Gradient(_) if graph.may_round => Some(Storage::BF16),
                _ => None,
            }),
            is_stateless: graph.updates.is_empty()
                && !graph.nodes().iter().any(|it| it.differs_by_run() || matches!(*it.op, Op::Sample { .. })),
            token_work: token_work.sum(),
            order: graph.order(),
            can_batch: !has_loop,
            can_advance: !has_loop && !graph.updates.is_empty(),
            graph,
            isa,
            nodes,
        })
    }
}

/// Whether its weight has gates and ups in turn. An adapter takes the gate out of a matmul, and the weight must stay as
/// it is.
fn takes_turns(graph: &Graph, node: &Node) -> bool {
    let (Op::MatMul(attrs) | Op::Experts { attrs, .. }) = node.op.without_epilogue() else { return false };
    attrs.gate.is_some() || graph.weight(node.inputs[1]).is_some_and(|weight| weight.interleaved().is_some())
}

/// The parts of the weight that a node multiplies by: its gates and then its ups, or else its rows in order.
fn matrix_forms(graph: &Graph, node: &Node, isa: Isa) -> Vec<(Weight, Form)> {
    let Some(weight) = node.inputs.get(1).and_then(|&input| graph.weight(input)) else { return Vec::new() };
    let count = match *node.op.without_epilogue() {
        Op::MatMul(_) => 1,
        Op::Experts { count, .. } => count,
        Op::Gradient(GradientOp::MatMul { experts }) => {
            return vec![(weight.clone(), Form::Matrices { count: experts, parity: None })];
        }
        Op::BatchMatMul if graph.rank(node.inputs[1]) == 2 && graph.dtype(node.inputs[1]).bytes() == 1 => {
            let layout = match span(graph, node.inputs[0]) {
                Span::Bytes if isa.largest_byte == u8::MAX => Layout::Bytes,
                Span::Any => return Vec::new(),
                _ => Layout::Pairs,
            };
            return vec![(weight.clone(), Form::Bytes { layout, is_signed: graph.dtype(node.inputs[1]).is_signed() })];
        }
        _ => return Vec::new(),
    };
    let part = |weight: &Weight, parity| (weight.clone(), Form::Matrices { count, parity });
    match (takes_turns(graph, node), weight.packing(0..weight.rows).in_turn) {
        (true, false) => vec![part(weight, Some(0)), part(weight, Some(1))],
        (false, _) if count > 1 => vec![part(weight, None)],
        _ => weight.members().iter().map(|member| part(member, None)).collect(),
    }
}

/// Quantized operators take a zero point off their bytes, which gives I32s.
pub fn span(graph: &Graph, value: Value) -> Span {
    let dtype = graph.dtype(value);
    if dtype.bytes() == 1 {
        return Span::Bytes;
    }
    let map = graph.base(value);
    let Op::Map { formula, .. } = graph.op(map) else {
        return if dtype == DType::I16 { Span::Shorts } else { Span::Any };
    };
    let steps = formula.steps();
    let is_byte = |step: usize| match steps[step].term {
        Term::Element(input) | Term::Load(input, _) => graph.dtype(graph.inputs(map)[input]).bytes() == 1,
        Term::Cast(to, _) => to.bytes() == 1,
        Term::Constant(value) => (-128..256).contains(&value.int()),
        _ => false,
    };
    let is_by_row = |step: usize| match steps[step].term {
        Term::Element(input) => graph.shape(graph.inputs(map)[input]).last().is_none_or(|size| size.is(1)),
        ref term => matches!(term, Term::Constant(_)),
    };
    let keeps_rows = graph.source(value) == map && graph.shape(value).last() == graph.shape(map).last();
    match steps[steps.len() - 1].term {
        Term::Binary(Binary::Sub, x, zero) if dtype == DType::I32 && is_byte(x) && is_byte(zero) => {
            if keeps_rows && is_by_row(zero) { Span::Bytes } else { Span::Shorts }
        }
        _ if dtype == DType::I16 => Span::Shorts,
        _ => Span::Any,
    }
}

/// Whether both factors of a node are floats of 32 bits, or else integers that 16 bits hold.
pub fn has_narrow_factors(graph: &Graph, inputs: &[Value]) -> bool {
    inputs[..2].iter().all(|&factor| graph.dtype(factor).widened() == DType::F32 || span(graph, factor) < Span::Any)
}

pub fn can_convolve(graph: &Graph, node: &Node) -> bool {
    let Op::Conv(attrs) = node.op.without_epilogue() else { return false };
    let phases = attrs.strides.iter().fold(1, |all, &stride| stride.saturating_mul(all));
    has_narrow_factors(graph, &node.inputs) && !(attrs.transposed && phases > MOST_PHASES)
}

/// Whether a node of constant inputs is one too.
fn is_fixed(graph: &Graph, node: &Node) -> bool {
    let count = |shape: &[Dim]| shape.iter().try_fold(1usize, |count, size| count.checked_mul(size.fixed()?));
    let Some(own) = count(&node.outputs[0].shape) else { return false };
    let inputs = node.inputs.iter().flat_map(|&input| count(graph.shape(graph.base(input))));
    let is_small = own <= inputs.fold(MOST_GROWN, usize::saturating_add);
    match &*node.op {
        Op::Constant { .. } => true,
        Op::Literal { values, .. } => values.iter().all(|value| value.scalar().is_some()),
        Op::View(View::Slice { start, .. }) => start.fixed().is_some(),
        Op::View(_) | Op::Concat { .. } => is_small,
        Op::Map { formula, .. } => formula.is_fixed() && is_small,
        _ => false,
    }
}

fn is_steady(node: &Node) -> bool {
    match &*node.op {
        Op::WithEpilogue(fused) => matches!(fused.op, Op::MatMul(_)) && fused.formula.is_fixed(),
        Op::View(View::Slice { start, .. }) if start.fixed().is_none() => false,
        Op::View(_) => !node.outputs[0].shape.iter().any(|size| size.has(Past)),
        Op::Constant { .. } | Op::MatMul(_) | Op::Norm(_) | Op::AddNorm(_) => true,
        _ => false,
    }
}
