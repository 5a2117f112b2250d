//! One node while it is lowered. An input or attribute that its function does not read is an
//! error, so that no variant of an op is silently taken for another.

mod attributes;
mod either;
mod operand;

use std::collections::HashMap;

pub use either::Either;
use lanecast_base::{Error, Result, bail, ensure, error};
use lanecast_io::format::onnx::{Attribute, NodeProto, TensorProto};
use lanecast_ir::{DType, Dim, Expr, Graph, Math, Number, Numbers, Reducer, Scalar, Value};
pub use operand::{Flow, LoopFlow, Operand, Repeated, Trip, dtype};

use super::OnnxFile;

pub type Outputs = Result<Vec<Operand>>;

pub fn one(value: Value) -> Outputs {
    Ok(vec![value.into()])
}

pub fn many(values: impl IntoIterator<Item = impl Into<Operand>>) -> Outputs {
    Ok(values.into_iter().map(Into::into).collect())
}

/// What all the calls of one import have in common.
pub struct ImportState<'a> {
    pub model: &'a OnnxFile,
    pub graph: Graph,
    /// The elements of the values that have been evaluated.
    pub known: HashMap<Value, Numbers>,
    pub checks: Vec<Check>,
    /// The flag of each `Either`.
    pub flags: Vec<Value>,
    /// How many nodes have been lowered.
    pub calls: u32,
    pub entropy: u32,
}

impl ImportState<'_> {
    pub fn elements(&self, value: Value) -> Option<&Numbers> {
        self.graph.literal(value).or(self.known.get(&value))
    }
}

/// Indices that must lie in a range. Kernels clamp them, so only this tells when they do not.
pub struct Check {
    pub indices: Value,
    pub least: Dim,
    pub end: Dim,
    /// An I64: one of the indices that are out of range, or `Check::NONE`.
    pub culprit: Value,
    /// The node and its input.
    pub place: String,
}

impl Check {
    pub const NONE: i64 = i64::MIN;

    pub fn failure(place: &str, index: &Dim, least: &Dim, end: &Dim) -> Error {
        error!(InvalidArgument, "{place} has the index {index:?}, outside the range from {least:?} to {:?}", end - 1)
    }
}

pub struct Call<'c, 'a> {
    pub graph: &'c mut Graph,
    pub opset: i64,
    /// Tells this call's random numbers from another's.
    pub serial: u32,
    pub entropy: u32,
    /// Set with the error that stops a lowering for want of a value's elements.
    pub needs: Option<Value>,
    /// What the lowering will read again when it is repeated after that, and is worth not computing twice.
    pub kept: Vec<Value>,
    /// Set by an op with subgraphs, in place of outputs.
    pub flow: Option<Flow<'a>>,
    model: &'a OnnxFile,
    node: &'a NodeProto,
    known: &'c HashMap<Value, Numbers>,
    checks: &'c mut Vec<Check>,
    /// Each is taken as it is read.
    inputs: Vec<Operand>,
    attributes: HashMap<&'a str, &'a Attribute>,
}

impl<'c, 'a> Call<'c, 'a> {
    pub fn new(
        shared: &'c mut ImportState<'a>,
        node: &'a NodeProto,
        opset: i64,
        inputs: Vec<Operand>,
        attributes: HashMap<&'a str, &'a Attribute>,
    ) -> Self {
        let ImportState { model, graph, known, checks, calls, entropy, .. } = shared;
        Self {
            graph,
            opset,
            serial: *calls,
            entropy: *entropy,
            needs: Default::default(),
            kept: Default::default(),
            flow: Default::default(),
            model,
            node,
            known,
            checks,
            inputs,
            attributes,
        }
    }

    pub fn finish(self) -> Result<Option<Flow<'a>>> {
        if let Some(index) = (0..self.inputs.len()).find(|&index| self.has(index)) {
            bail!(UnsupportedOp, "its input {index} ({:?}) is not supported", self.node.inputs[index]);
        }
        match self.attributes.keys().min() {
            Some(name) => bail!(UnsupportedOp, "its attribute {name} is not supported"),
            None => Ok(self.flow),
        }
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    pub fn has(&self, input: usize) -> bool {
        self.peek(input).is_some_and(|operand| !matches!(operand, Operand::Omitted))
    }

    pub fn peek(&self, input: usize) -> Option<&Operand> {
        self.inputs.get(input)
    }

    /// Whether anything reads the output.
    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(|name| !name.is_empty() && !self.node.last_reads.contains(name))
    }

    pub fn operand(&mut self, input: usize) -> Operand {
        self.inputs.get_mut(input).map_or(Operand::Omitted, |operand| std::mem::replace(operand, Operand::Omitted))
    }

    /// Gives the lowering of another op this value as an input.
    pub fn replace(&mut self, input: usize, value: Value) {
        if let Some(operand) = self.inputs.get_mut(input) {
            *operand = value.into();
        }
    }

    fn describe(&self, input: usize) -> String {
        match self.node.inputs.get(input).filter(|name| !name.is_empty()) {
            Some(name) => format!("its input {name:?}"),
            None => format!("its input {input}"),
        }
    }

    pub fn value(&mut self, input: usize) -> Result<Value> {
        let operand = match self.operand(input) {
            Operand::Either(either) if either.value(self.graph).is_none() => {
                either.chosen(self.elements(either.flag)? != [Dim::ZERO.into()]).into()
            }
            operand => operand,
        };
        operand.value(self.graph).map_err(|error| error.within(self.describe(input)))
    }

    pub fn optional(&mut self, input: usize) -> Result<Option<Value>> {
        self.has(input).then(|| self.value(input)).transpose()
    }

    /// The first `N` inputs.
    pub fn values<const N: usize>(&mut self) -> Result<[Value; N]> {
        let values = (0..N).map(|input| self.value(input)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|input| values[input]))
    }

    /// All the inputs, of which there must be one at least.
    pub fn all(&mut self) -> Result<Vec<Value>> {
        (0..self.input_count().max(1)).map(|input| self.value(input)).collect()
    }

    /// An input of one element, with no axes.
    pub fn scalar(&mut self, input: usize) -> Result<Value> {
        let value = self.value(input)?;
        let ty = self.graph.ty(value);
        ensure!(
            self.graph.count(value).is(1),
            InvalidModel,
            "{} must have one element, not {ty:?}",
            self.describe(input)
        );
        self.graph.reshape(value, &[])
    }

    pub fn scalar_or(&mut self, input: usize, default: impl Into<Expr>) -> Result<Expr> {
        Ok(if self.has(input) { self.scalar(input)?.into() } else { default.into() })
    }

    pub fn integers(&mut self, input: usize) -> Result<Value> {
        let value = self.value(input)?;
        let ty = self.graph.ty(value);
        ensure!(!ty.dtype.is_float(), InvalidModel, "{} must be integers, not {ty:?}", self.describe(input));
        Ok(value)
    }

    pub fn stored(&mut self, input: usize) -> Result<TensorProto> {
        match self.operand(input) {
            Operand::Stored(tensor) => Ok(tensor),
            _ => Err(error!(UnsupportedOp, "{} must be an initializer", self.describe(input))),
        }
    }

    /// The shape of a value that must have `N` axes.
    pub fn axes<const N: usize>(&self, value: Value) -> Result<[Dim; N]> {
        let wrong = |_| error!(InvalidModel, "it needs a tensor of {N} axes, not {:?}", self.graph.ty(value));
        self.graph.sizes(value).try_into().map_err(wrong)
    }

    /// The shape of a value that must have `least` axes or more.
    pub fn shape(&self, value: Value, least: usize) -> Result<Vec<Dim>> {
        let ty = self.graph.ty(value);
        ensure!(ty.shape.len() >= least, InvalidModel, "it needs a tensor of {least} axes or more, not {ty:?}");
        Ok(ty.shape.clone())
    }

    pub fn expect_shape(&self, value: Value, what: &str, shape: &[Dim]) -> Result<()> {
        let ty = self.graph.ty(value);
        ensure!(ty.shape == shape, InvalidModel, "its {what} must have the shape {shape:?}, not {ty:?}");
        Ok(())
    }

    /// The one type that all of these must have.
    pub fn common_type(&self, values: &[Value]) -> Result<DType> {
        let types: Vec<_> = values.iter().map(|&value| self.graph.ty(value)).collect();
        ensure!(types.iter().all(|ty| ty.dtype == types[0].dtype), InvalidModel, "its inputs {types:?} differ in type");
        Ok(types[0].dtype)
    }

    /// The elements of a value, on the host. Where that takes running the graph, this fails, and
    /// the lowering is repeated afterwards.
    pub fn elements(&mut self, value: Value) -> Result<Vec<Number>> {
        match self.graph.literal(value).or(self.known.get(&value)) {
            Some(elements) => Ok(elements.iter().cloned().collect()),
            None if self.graph.count(value).is(0) => Ok(Vec::new()),
            None => {
                self.needs = Some(value);
                Err(error!(Internal, "a value is not known yet"))
            }
        }
    }

    pub fn is_known(&self, value: Value) -> bool {
        self.graph.literal(value).is_some() || self.known.contains_key(&value)
    }

    pub fn dims(&mut self, input: usize) -> Result<Vec<Dim>> {
        self.integers(input).and_then(|value| self.dims_of(value))
    }

    pub fn dims_of(&mut self, value: Value) -> Result<Vec<Dim>> {
        Ok(self.elements(value)?.iter().flat_map(Number::dim).cloned().collect())
    }

    pub fn dim(&mut self, input: usize) -> Result<Dim> {
        let value = self.scalar(input)?;
        Ok(match self.elements(value)?.remove(0) {
            Number::Int(dim) => dim,
            real => Dim::int(real.at(Default::default()).int()),
        })
    }

    pub fn reals(&mut self, input: usize) -> Result<Vec<f32>> {
        let value = self.value(input)?;
        let real = |number: &Number| number.dim().map(known).transpose().map(|_| number.at(Default::default()).float());
        self.elements(value)?.iter().map(real).collect()
    }

    /// A list that newer opsets take as an input, and older ones as an attribute.
    pub fn list(&mut self, input: usize, attribute: &str) -> Result<Option<Vec<Dim>>> {
        match self.has(input) {
            true => self.dims(input).map(Some),
            false => self.sizes(attribute),
        }
    }

    pub fn at_most(&self, a: &Dim, b: &Dim) -> Result<bool> {
        self.graph
            .at_most(a, b)
            .ok_or_else(|| error!(UnsupportedArchitecture, "whether {a:?} exceeds {b:?} depends on the step"))
    }

    pub fn max(&self, a: Dim, b: Dim) -> Result<Dim> {
        Ok(if self.at_most(&b, &a)? { a } else { b })
    }

    pub fn min(&self, a: Dim, b: Dim) -> Result<Dim> {
        Ok(if self.at_most(&a, &b)? { a } else { b })
    }

    /// Demands that `indices`, which come from `input`, be from `least` up to before `end`.
    pub fn check(&mut self, input: usize, indices: Value, least: Dim, end: &Dim) -> Result<()> {
        if let Some(known) = self.graph.literal(indices) {
            for index in known.iter().flat_map(Number::dim) {
                if self.graph.at_most(&least, index) == Some(false) || self.graph.at_most(end, index) == Some(true) {
                    return Err(Check::failure(&self.describe(input), index, &least, end));
                }
            }
            return Ok(());
        }
        let index = indices.cast(DType::I64);
        let none = Scalar::Int(Check::NONE);
        let culprit = (index.greater_or_equal(&least) & index.less(end))
            .select(none, index.maximum(Scalar::Int(Check::NONE + 1)));
        let over = self.graph.sizes(indices);
        let culprit = self.graph.reduce(Reducer::Max, DType::I64, [&[], &over], culprit)?;
        let place = format!("node {:?} ({}): {}", self.node.label(), self.node.op, self.describe(input));
        self.checks.push(Check { indices, least, end: end.clone(), culprit, place });
        Ok(())
    }
}

/// An axis that may count from the end.
pub fn axis(axis: &Dim, rank: usize) -> Result<usize> {
    let within = axis.as_int().filter(|axis| (-(rank as i64)..rank as i64).contains(axis));
    within
        .map(|axis| axis.rem_euclid(rank as i64) as usize)
        .ok_or_else(|| error!(InvalidModel, "there is no axis {axis:?} among {rank}"))
}

pub fn distinct_axes(axes: &[Dim], rank: usize) -> Result<Vec<usize>> {
    let resolved = axes.iter().map(|index| axis(index, rank)).collect::<Result<Vec<_>>>()?;
    let distinct = resolved.iter().enumerate().all(|(at, index)| !resolved[..at].contains(index));
    ensure!(distinct, InvalidModel, "its axes {axes:?} name one twice");
    Ok(resolved)
}

/// A number that the lowering cannot leave symbolic. On this error, the graph is imported again
/// for the very sizes of its inputs.
pub fn known(dim: &Dim) -> Result<i64> {
    dim.as_int().ok_or_else(|| error!(UnsupportedArchitecture, "it needs a fixed size, not {dim:?}"))
}

/// As `known`, for a size.
pub fn fixed(dim: &Dim) -> Result<usize> {
    let size = known(dim)?;
    ensure!((0..=i32::MAX.into()).contains(&size), InvalidModel, "{size} is not a size");
    Ok(size as usize)
}

/// Rounds down. `divisor` is positive.
pub fn quotient(dividend: &Dim, divisor: usize) -> Result<Dim> {
    match dividend.checked_div(&divisor.into()) {
        Some(exact) => Ok(exact),
        None => Ok(Dim::int(known(dividend)?.div_euclid(divisor as i64))),
    }
}
