//! Interprets the graph, sharing nothing with the plan or the shaders. It is the reference that
//! the kernels are tested against, so it is plain rather than fast.

mod array;
mod elements;
mod linear;
mod matrix;
mod ops;
mod products;
mod sample;

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use async_trait::async_trait;
use ndarray::{Axis, Slice};

use super::{CHECKPOINTS, Data, Forks, Session, Step, transfer};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{
    Bindings, Dim, Graph, Norm, NormKind, Op, Sampling, Scalar, Storage, TOKEN_AXIS, Type, Value, View,
};
use crate::report::Reporter;
use crate::weight::Weight;
use array::{Array, Floats};
use matrix::Matrix;
use ops::stored;
pub use sample::draw;

/// A failed allocation cannot be caught, so larger tensors are refused.
const MAX_ELEMENTS: i64 = if cfg!(target_arch = "wasm32") { 1 << 27 } else { 1 << 29 };

/// As in the file: rows are decoded when they are used.
pub type Weights = HashMap<Weight, Rc<Vec<u8>>>;

pub struct Interpreter {
    graph: Rc<Graph>,
    bounds: Bindings,
    weights: Weights,
    /// The constants that are read as ordinary tensors, by node, once decoded.
    constants: HashMap<usize, Array>,
    inputs: HashMap<usize, Rc<Vec<u8>>>,
    caches: HashMap<usize, Array>,
    recurrent: HashMap<usize, Array>,
    checkpoints: [HashMap<usize, Array>; CHECKPOINTS],
    /// For each node, the last node that reads one of its outputs.
    last_use: Vec<usize>,
    finished: VecDeque<Vec<Data>>,
}

impl Interpreter {
    /// Adds to `weights` what they lack.
    pub async fn load(graph: Graph, bounds: Bindings, weights: &mut Weights, reporter: &Reporter) -> Result<Self> {
        let mut missing = HashMap::new();
        for node in graph.nodes() {
            if let Op::Constant { weight, .. } = &*node.op {
                let lacking = weight.members().iter().filter(|member| !weights.contains_key(member));
                missing.extend(lacking.map(|member| (member.clone(), Vec::new())));
            }
        }

        let (wanted, mut data): (Vec<_>, Vec<_>) =
            missing.iter_mut().map(|(weight, data)| ((weight, 0..weight.rows), data)).unzip();
        for ((weight, _), data) in wanted.iter().zip(&mut data) {
            let reserved = data.try_reserve_exact(weight.rows.saturating_mul(weight.row_bytes()));
            reserved.map_err(|_| error!(OutOfMemory, "there is no memory for a weight of {weight:?}"))?;
        }
        transfer::stream(&wanted, reporter, async |index, _, piece| {
            data[index].extend(piece);
            Ok(())
        })
        .await?;
        weights.extend(missing.into_iter().map(|(weight, data)| (weight, Rc::new(data))));
        Ok(Self::new(graph.into(), bounds, weights.clone()))
    }

    fn new(graph: Rc<Graph>, bounds: Bindings, weights: Weights) -> Self {
        let mut last_use = vec![0; graph.nodes().len()];
        for (index, node) in graph.nodes().iter().enumerate() {
            node.inputs.iter().for_each(|input| last_use[input.node] = index);
        }
        graph.roots().for_each(|root| last_use[root.node] = usize::MAX);
        let (constants, inputs, caches, recurrent, checkpoints, finished) = Default::default();
        Self { graph, bounds, weights, constants, inputs, caches, recurrent, checkpoints, last_use, finished }
    }

    fn run(&mut self, at: Bindings, wanted_outputs: usize) -> Result<()> {
        let mut values: Vec<Vec<Array>> = Vec::new();
        for index in 0..self.graph.nodes().len() {
            let node = self.graph.nodes()[index].clone();
            values.push(self.evaluate(&node.op, &node.inputs, &node.outputs, &values, at)?);
            for input in node.inputs.iter().filter(|input| self.last_use[input.node] == index) {
                values[input.node].clear();
            }
        }
        if wanted_outputs > 0 {
            let outputs = self.graph.outputs.clone().into_iter().take(wanted_outputs).map(|output| {
                let array = self.array(output, &values)?;
                Ok(Data::from(self.graph.dtype(output).widened().encode(array.scalars())))
            });
            let outputs = outputs.collect::<Result<_>>()?;
            self.finished.push_back(outputs);
        }
        for node in 0..self.graph.nodes().len() {
            let (index, storage) = match *self.graph.op(Value { node, port: 0 }) {
                Op::State { index, storage, .. } => (index, Some(storage)),
                Op::Recurrent { index, .. } => (index, None),
                _ => continue,
            };
            let update = self.array(self.graph.updates[index], &values)?;
            let rounded = update.floats().map(|x| Array::Floats(stored(x, storage.unwrap_or(Storage::F32))));
            let states = if storage.is_some() { &mut self.caches } else { &mut self.recurrent };
            states.insert(index, rounded.unwrap_or(update));
        }
        Ok(())
    }

    fn evaluate(
        &mut self,
        op: &Op,
        inputs: &[Value],
        outputs: &[Type],
        values: &[Vec<Array>],
        at: Bindings,
    ) -> Result<Vec<Array>> {
        if matches!(op, Op::Constant { .. }) {
            return Ok(Vec::new());
        }
        let (ty, count) = (&outputs[0], Dim::product(&outputs[0].shape).at(at));
        ensure!(count <= MAX_ELEMENTS, OutOfMemory, "a tensor of {ty:?} is too large for the cpu backend");
        let is_matrix = |input: usize| matches!((op, input), (Op::Gather, 0) | (Op::MatMul(_) | Op::Experts { .. }, 1));
        let (inner, rest) = inputs.split_at(if let Op::Then(then) = op { then.operands } else { 0 });
        let tensors = rest.iter().enumerate().filter(|&(index, _)| !is_matrix(index));
        let mut args = tensors.map(|(_, &input)| self.array(input, values)).collect::<Result<Vec<_>>>()?;
        if let Op::Then(then) = op {
            args.extend(self.evaluate(&then.op, inner, &self.graph.types_of(&then.op, inner)?, values, at)?);
        }
        self.apply(op, inputs, &outputs[0], &args, at)
            .ok_or_else(|| error!(Internal, "{op:?} cannot be evaluated at {at:?}"))
    }

    /// For a `Then`, the last of `args` is the result of its op.
    fn apply(&mut self, op: &Op, inputs: &[Value], ty: &Type, args: &[Array], at: Bindings) -> Option<Vec<Array>> {
        let size = |dim: &Dim| dim.at(at).max(0) as usize;
        let (dtype, shape) = (ty.dtype, &ty.shape.iter().map(size).collect::<Vec<_>>()[..]);
        let floats: Vec<&Floats> = args.iter().flat_map(Array::floats).collect();
        let result = match (op, args, &floats[..]) {
            (Op::Input { index, stored, .. }, ..) => {
                Array::collect(dtype, shape, stored.decode(self.inputs.get(index)?))?
            }
            (Op::Literal { values, .. }, ..) => Array::collect(dtype, shape, values.iter().map(|value| value.at(at)))?,
            (Op::State { index, .. }, ..) => Array::Floats(self.state(*index, shape)),
            (Op::Recurrent { index, .. }, ..) => match self.recurrent.get(index).filter(|_| at.past > 0) {
                Some(state) => state.clone(),
                None => Array::collect(dtype, shape, std::iter::repeat(Scalar::Int(0)))?,
            },
            (Op::Then(then), [others @ .., result], _) => {
                let args = then.arguments(others, result.view(&View::Reshape(Vec::new()), shape, |_| None)?);
                Array::collect(dtype, shape, elements::tabulate(&then.formula, &args, shape, at))?
            }
            (Op::View(view), [x], _) => x.view(view, shape, |dim| Some(size(dim)))?,
            (Op::Concat { axis }, ..) => Array::concat(*axis, args)?,
            (Op::Map { formula, .. }, ..) => {
                Array::collect(dtype, shape, elements::tabulate(formula, args, shape, at))?
            }
            (Op::Reduce { formula, over, reducer, .. }, ..) => {
                let space: Vec<usize> = shape.iter().copied().chain(over.iter().map(size)).collect();
                let terms = elements::tabulate(formula, args, &space, at);
                elements::reduce(*reducer, dtype, shape, size(&Dim::product(over)), terms)?
            }
            (Op::Cumulate(reducer), [x], _) => elements::cumulate(*reducer, dtype, x)?,
            (Op::Scatter(reducer), [data, at, updates], _) => elements::scatter(*reducer, dtype, [data, at, updates])?,
            (Op::Sort { descending }, [x], _) => elements::sort(*descending, self.graph.dtype(inputs[0]), x)?,
            (Op::Suppress, ..) => elements::suppress(args.first_chunk()?.each_ref())?,
            (Op::Gather, [indices], _) => self.matrix(inputs[0])?.gather(indices, shape)?.into(),
            (Op::MatMul(form), _, [x, vectors @ ..]) => {
                self.matrix(inputs[1])?.multiply(x, *form, vectors, shape)?.into()
            }
            (Op::Route { chosen, normalized }, _, [scores]) => return ops::route(scores, *chosen, *normalized, shape),
            (Op::Experts { form, count }, ..) => self.matrix(inputs[1])?.experts(*form, *count, args, shape)?.into(),
            (Op::BatchMatMul, ..) => products::batch_product(dtype, args, shape)?,
            (Op::Conv(form), ..) => products::convolution(form, at, dtype, args, shape)?,
            (Op::Softmax { log }, _, [x]) => ops::softmax(x, *log).into(),
            (Op::Norm(form), _, [x, affine @ ..]) => ops::norm(x, affine, *form).into(),
            (Op::AddNorm(form), _, [a, b, affine @ ..]) => {
                let sum = (*a + *b).into_shared();
                return Some(vec![ops::norm(&sum, affine, *form).into(), Array::Floats(sum)]);
            }
            (Op::Rope(form), _, [x, cos, sin]) => ops::rope(x, cos, sin, *form)?.into(),
            (Op::Append, _, [state, x]) => self.append(inputs[0], state, x)?,
            (Op::RopeAppend { rope, epsilons }, _, [q, k, v, cos, sin, keys, values, gains @ ..]) => {
                let [q, k] = [(0, q), (1, k)].map(|(side, &x)| {
                    let normed = epsilons.zip(gains.first()).map(|(epsilons, gains)| {
                        let gain = gains.index_axis(Axis(0), side).to_shared();
                        ops::norm(x, &[&gain], Norm { epsilon: epsilons[side], kind: NormKind::Rms }).into()
                    });
                    ops::rope(normed.as_ref().unwrap_or(x), cos, sin, *rope)
                });
                let keys = self.append(inputs[5], keys, &k?.into())?;
                return Some(vec![q?.into(), keys, self.append(inputs[6], values, v)?]);
            }
            (Op::Attention(form), _, [q, k, v, ..]) => {
                ops::attention([q, k, v], form, form.extras.take(&args[3..]), at, shape)?.into()
            }
            (Op::LinearAttention(form), ..) => {
                return Some(linear::attention(form, &floats, shape)?.into_iter().map(Array::from).collect());
            }
            (Op::Sample { position }, _, [logits, settings]) => {
                let sampling = Sampling::decode(settings.as_slice()?);
                let token = [Scalar::Int(sample::sample(logits.as_slice()?, sampling, size(position) as u32).into())];
                if let Op::Input { index, .. } = self.graph.op(inputs[2]) {
                    self.inputs.insert(*index, dtype.encode(token).into());
                }
                Array::collect(dtype, shape, token)?
            }
            _ => return None,
        };
        Some(vec![result])
    }

    fn array(&mut self, value: Value, values: &[Vec<Array>]) -> Result<Array> {
        if let Some(array) = values[value.node].get(value.port).or(self.constants.get(&value.node)) {
            return Ok(array.clone());
        }
        let ty = self.graph.ty(value);
        let shape: Vec<usize> = ty.shape.iter().flat_map(Dim::fixed).collect();
        let array = self.matrix(value).and_then(|matrix| match ty.dtype.is_float() {
            true => matrix.decode(&shape).map(Array::from),
            false => Array::collect(ty.dtype, &shape, ty.dtype.decode(matrix.data[0])),
        });
        let array = array.ok_or_else(|| error!(Internal, "a value of {ty:?} was never computed"))?;
        Ok(self.constants.entry(value.node).or_insert(array).clone())
    }

    fn matrix(&self, value: Value) -> Option<Matrix<'_>> {
        let weight = self.graph.weight(value)?;
        let data = weight.members().iter().map(|member| Some(&self.weights.get(member)?[..]));
        Some(Matrix { weight, data: data.collect::<Option<_>>()? })
    }

    /// Cut to `shape`. Positions that were never written are zero, as on a GPU.
    fn state(&self, index: usize, shape: &[usize]) -> Floats {
        let mut state = Floats::zeros(shape);
        if let Some(kept) = self.caches.get(&index).and_then(Array::floats) {
            let (axis, common) = (Axis(TOKEN_AXIS), Slice::from(..shape[TOKEN_AXIS].min(kept.shape()[TOKEN_AXIS])));
            state.slice_axis_mut(axis, common).assign(&kept.slice_axis(axis, common));
        }
        state
    }

    fn append(&self, source: Value, state: &Floats, x: &Floats) -> Option<Array> {
        let &Op::State { storage, .. } = self.graph.op(source) else { return None };
        Array::concat(TOKEN_AXIS, &[state.clone(), stored(x, storage)].map(Array::Floats))
    }
}

#[async_trait(?Send)]
impl Session for Interpreter {
    fn bounds(&self) -> Bindings {
        self.bounds
    }

    fn most_in_flight(&self) -> usize {
        1
    }

    fn kernels(&self, _new: usize) -> Vec<&str> {
        Vec::new()
    }

    fn save(&mut self, checkpoint: usize) {
        self.checkpoints[checkpoint] = self.recurrent.clone();
    }

    fn restore(&mut self, checkpoint: usize) {
        self.recurrent = self.checkpoints[checkpoint].clone();
    }

    fn forks(&self) -> Forks {
        let (graph, bounds, weights) = (self.graph.clone(), self.bounds, self.weights.clone());
        Box::new(move |_| {
            let fork: Box<dyn Session> = Box::new(Self::new(graph.clone(), bounds, weights.clone()));
            Box::pin(async { Ok(fork) })
        })
    }

    async fn submit(&mut self, Step { at, inputs, outputs }: Step<'_>) -> Result<()> {
        for (index, data) in inputs {
            let Data::Host(bytes) = data else { bail!(InvalidArgument, "the cpu backend cannot read a GPU buffer") };
            self.inputs.insert(*index, bytes.clone());
        }
        self.run(at, outputs.len())
    }

    async fn receive(&mut self) -> Result<Option<Vec<Data>>> {
        // Gives the caller a chance to cancel between steps.
        futures_lite::future::yield_now().await;
        Ok(self.finished.pop_front())
    }
}
