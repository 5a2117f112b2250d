//! Runs a graph node by node, slowly.
//!
//! The [`Interpreter`] is the reference that the kernels of the GPU and of the CPU are tested against. So it shares
//! nothing with them, and its ops are written as their definitions read. The `cpu` backend borrows only the ops that
//! it has no kernel for, through [`Plain`].

mod array;
mod caches;
mod elements;
mod gradient;
pub mod limits;
mod linear;
mod matmul;
mod matrix;
mod ops;
mod rare;
mod recurrence;
mod sample;
mod session;

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

pub use array::Array;
use array::Floats;
use caches::Caches;
use lanecast_base::{Reporter, Result, ensure, error, parts};
use lanecast_io::weight::{Weight, transfer};
use lanecast_ir::session::{Data, Place, missing_input};
use lanecast_ir::{Bindings, DType, Dim, GradientOp, Graph, Name, Norm, NormKind, Op, Scalar, Type, Value, View};
use matmul::Convolve;
use matrix::WeightMatrix;
use ndarray::Axis;
pub use ops::stored;
pub use sample::{History, draw, draw_rows, penalize, rule_out};
pub use session::Interpreter;

/// As in the file: rows are decoded when they are used.
pub type Weights = HashMap<Weight, Rc<Vec<u8>>>;

/// The ops that read no weight and no state.
#[derive(Clone, Copy)]
pub struct Plain {
    /// Only if it is needed, so that other graphs spare a page its code.
    convolution: Option<Convolve>,
}

/// Evaluates the graph for one sequence.
struct Evaluator {
    graph: Rc<Graph>,
    weights: Rc<Weights>,
    plain: Plain,
    /// Only if it is needed: the self-test has no such op, and the `cpu` backend has kernels for them.
    recurrent_op: Option<RecurrentOp>,
    /// The constants that are read as ordinary tensors, by node, once decoded.
    constants: HashMap<usize, Array>,
    /// Each as it was given, and decoded once a step has read it.
    inputs: HashMap<Name, (Rc<Vec<u8>>, Option<Array>)>,
    states: States,
    /// For each node, the last node that reads one of its outputs.
    last_use: Vec<usize>,
    is_optional: Vec<bool>,
    finished: VecDeque<Vec<Data>>,
}

/// What a sequence keeps from step to step.
#[derive(Default)]
struct States {
    caches: Caches,
    recurrent: HashMap<usize, Array>,
    /// Its tokens, if the sampler has penalties.
    history: Vec<u32>,
}

type RecurrentOp = fn(&Op, &[Array], &[usize]) -> Option<Vec<Array>>;

fn recurrent_op(op: &Op, args: &[Array], shape: &[usize]) -> Option<Vec<Array>> {
    match op {
        Op::LinearAttention(attrs) => {
            let floats: Vec<&Floats> = args.iter().flat_map(Array::floats).collect();
            Some(linear::attention(attrs, &floats, shape)?.into_iter().map(Array::from).collect())
        }
        Op::Recurrence(attrs) => recurrence::run(*attrs, args, shape),
        _ => None,
    }
}

impl Plain {
    pub async fn new(convolves: bool) -> Result<Self> {
        Ok(Self { convolution: if convolves { Some(matmul::convolution_part().await?) } else { None } })
    }

    /// `dtypes` are those of the first input and of the result, and `shape` is the result's.
    pub fn apply(
        self,
        op: &Op,
        args: &[Array],
        dtypes: [DType; 2],
        shape: &[usize],
        at: Bindings,
    ) -> Option<Vec<Array>> {
        let size = |dim: &Dim| dim.at(at).max(0) as usize;
        let [input, dtype] = dtypes;
        let result = match (op, args) {
            (Op::Map { formula, .. }, _) => Array::collect(dtype, shape, elements::tabulate(formula, args, shape, at))?,
            (Op::Reduce { formula, over, reducer, .. }, _) => {
                let space: Vec<usize> = shape.iter().copied().chain(over.iter().map(size)).collect();
                let terms = elements::tabulate(formula, args, &space, at);
                elements::reduce(*reducer, dtype, shape, size(&Dim::product(over)), terms)?
            }
            (Op::Cumulate(reducer), [x]) => elements::cumulate(*reducer, dtype, x)?,
            (Op::Scatter(reducer), [data, at, updates]) => elements::scatter(*reducer, dtype, [data, at, updates])?,
            (Op::Sort { descending }, [x]) => elements::sort(*descending, input, x)?,
            (Op::Suppress, _) => elements::suppress(args.first_chunk()?.each_ref())?,
            (Op::Route { chosen, normalized }, [scores]) => {
                return ops::route(scores.floats()?, *chosen, *normalized, shape);
            }
            (Op::Rare(op), _) => parts::more_decoders::fetched(|| rare::apply(*op, args, shape))?,
            (Op::BatchMatMul, _) => matmul::batch_matmul(dtype, args, shape)?,
            (Op::Conv(attrs), _) => self.convolution?(attrs, at, dtype, args, shape)?,
            _ => return None,
        };
        Some(vec![result])
    }
}

impl Evaluator {
    /// Adds to `weights` what they lack.
    async fn load(graph: Graph, weights: &mut Weights, reporter: &Reporter) -> Result<Self> {
        let plain =
            Plain::new(graph.nodes().iter().any(|node| matches!(node.op.without_epilogue(), Op::Conv(_)))).await?;
        let recurs = graph.nodes().iter().any(|node| matches!(*node.op, Op::LinearAttention(_) | Op::Recurrence(_)));
        let recurrent_op =
            if recurs { Some(parts::diagnostics(async || Ok(recurrent_op as RecurrentOp)).await?) } else { None };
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
        Ok(Self {
            is_optional: graph.optional_nodes(),
            last_use: graph.last_uses(),
            graph: graph.into(),
            weights: weights.clone().into(),
            plain,
            recurrent_op,
            constants: HashMap::new(),
            inputs: HashMap::new(),
            states: States::default(),
            finished: VecDeque::new(),
        })
    }

    fn step(&mut self, at: Bindings, places: &[Place]) -> Result<()> {
        let graph = self.graph.clone();
        limits::check_graph(&graph, &self.last_use, at)?;
        let wants_all = places.len() > graph.optional_output().unwrap_or(0);
        let mut values: Vec<Vec<Array>> = vec![Vec::new(); graph.nodes().len()];
        let mut body = Vec::new();
        let loops = graph.loops();
        for index in
            graph.order().into_iter().filter(|&index| wants_all || !self.is_optional[index]).collect::<Vec<_>>()
        {
            match *graph.nodes()[index].op {
                Op::Repeat { ref trips, carried } => {
                    values[index] =
                        self.repeat(index, (trips.at(at), carried), &std::mem::take(&mut body), &mut values, at)?;
                }
                Op::Carried { .. } => self.node(index, &mut values, at)?,
                _ if loops[index].is_some() => body.push(index),
                _ => self.node(index, &mut values, at)?,
            }
        }
        self.finish(&values, at, places)
    }

    fn node(&mut self, index: usize, values: &mut [Vec<Array>], at: Bindings) -> Result<()> {
        let node = self.graph.nodes()[index].clone();
        values[index] = self.evaluate(&node.op, &node.inputs, &node.outputs, values, at)?;
        for input in node.inputs.iter().filter(|input| self.last_use[input.node] == index) {
            values[input.node].clear();
        }
        Ok(())
    }

    /// The outputs of the `Repeat` at `index`, whose carried values are those of the first trip.
    fn repeat(
        &mut self,
        index: usize,
        (trips, count): (i64, usize),
        body: &[usize],
        values: &mut [Vec<Array>],
        at: Bindings,
    ) -> Result<Vec<Array>> {
        let node = self.graph.nodes()[index].clone();
        let mut collected = vec![Vec::new(); node.outputs.len() - count];
        for _ in 0..trips {
            body.iter().try_for_each(|&index| self.node(index, values, at))?;
            let given = node.inputs[count..].iter().map(|&value| self.array(value, values, at));
            let given = given.collect::<Result<Vec<_>>>()?;
            node.inputs[..count]
                .iter()
                .zip(&given)
                .for_each(|(carried, next)| values[carried.node] = vec![next.clone()]);
            collected.iter_mut().zip(&given[count..]).for_each(|(all, own)| all.extend(own.scalars()));
        }
        let stacks = node.outputs[count..].iter().zip(collected).flat_map(|(ty, all)| {
            Array::collect(ty.dtype, &Vec::from_iter(ty.shape.iter().map(|size| size.at(at) as usize)), all)
        });
        Ok(node.inputs[..count].iter().flat_map(|carried| values[carried.node].pop()).chain(stacks).collect())
    }

    /// Ends a step whose nodes have given `values`.
    fn finish(&mut self, values: &[Vec<Array>], at: Bindings, places: &[Place]) -> Result<()> {
        if !places.is_empty() {
            let outputs = self.graph.outputs.clone().into_iter().zip(places).map(|(output, &place)| {
                if place == Place::Nowhere {
                    return Ok(Vec::new().into());
                }
                let array = self.array(output, values, at)?.in_row_major_order();
                Ok(Data::from(self.graph.dtype(output).widened().encode(array.scalars())))
            });
            let outputs = outputs.collect::<Result<_>>()?;
            self.finished.push_back(outputs);
        }
        let mut updates = Vec::new();
        for node in 0..self.graph.nodes().len() {
            let (index, storage) = match *self.graph.op(Value { node, port: 0 }) {
                Op::State { index, storage, .. } => (index, Some(storage)),
                Op::Recurrent { index, .. } => (index, None),
                _ => continue,
            };
            let update = self.graph.updates[index];
            let appends = matches!(self.graph.op(update), Op::Append | Op::RopeAppend { .. });
            if !(appends && self.graph.inputs(update).contains(&Value { node, port: 0 })) {
                updates.push((index, storage, self.array(update, values, at)?.in_row_major_order()));
            }
        }
        for (index, storage, update) in updates {
            match (storage, update) {
                (Some(storage), Array::Floats(all)) => self.states.caches.replace(index, stored(&all, storage)),
                (_, update) => _ = self.states.recurrent.insert(index, update),
            }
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
        // These are read only if an op needs them as ordinary tensors.
        if matches!(op, Op::Constant { .. } | Op::State { .. }) {
            return Ok(Vec::new());
        }
        limits::check_op(op, &outputs[0], at)?;
        if let Op::Input { name, ty, stored } = op {
            let given = self.inputs.get(name).map(|(bytes, _)| bytes.len() / stored.bytes());
            let needed = Dim::product(&ty.shape).at(at);
            let given = given.ok_or_else(|| missing_input(name))?;
            ensure!(given as i64 >= needed, InvalidArgument, "input {name:?} has {given} of its {needed} elements");
        }
        let is_tensor = |input: usize| match op {
            Op::Gather | Op::Append => input != 0,
            Op::MatMul(_) | Op::Experts { .. } | Op::Gradient(GradientOp::MatMul { .. }) => input != 1,
            Op::RopeAppend { .. } => !matches!(input, 5 | 6),
            _ => true,
        };
        let (inner, rest) = inputs.split_at(if let Op::WithEpilogue(fused) = op { fused.operands } else { 0 });
        let tensors = rest.iter().enumerate().filter(|&(index, _)| is_tensor(index));
        let arranged = |array: Array| if let Op::Attention(_) = op { array } else { array.in_row_major_order() };
        let args = tensors.map(|(_, &input)| self.array(input, values, at).map(arranged));
        let mut args = args.collect::<Result<Vec<_>>>()?;
        if let Op::WithEpilogue(fused) = op {
            let types = self.graph.types_of(&fused.op, inner)?;
            args.extend(self.evaluate(&fused.op, inner, &types, values, at)?);
        }
        self.apply(op, inputs, &outputs[0], &args, at)
            .ok_or_else(|| error!(Internal, "{op:?} cannot be evaluated at {at:?}"))
    }

    /// For a `WithEpilogue`, the last of `args` is the result of its op.
    fn apply(&mut self, op: &Op, inputs: &[Value], ty: &Type, args: &[Array], at: Bindings) -> Option<Vec<Array>> {
        let size = |dim: &Dim| dim.at(at).max(0) as usize;
        let dtype = ty.dtype;
        let shape = &ty.shape.iter().map(size).collect::<Vec<_>>()[..];
        let floats: Vec<&Floats> = args.iter().flat_map(Array::floats).collect();
        let result = match (op, args, &floats[..]) {
            (Op::Input { name, stored, .. }, ..) => self.input(name, *stored, dtype, shape)?,
            (Op::Literal { values, .. }, ..) => Array::collect(dtype, shape, values.iter().map(|value| value.at(at)))?,
            (Op::Recurrent { index, .. }, ..) => match self.states.recurrent.get(index).filter(|_| at.past > 0) {
                Some(state) => state.clone(),
                None => Array::collect(dtype, shape, std::iter::repeat(Scalar::Int(0)))?,
            },
            (Op::WithEpilogue(fused), [others @ .., result], _) => {
                let args = fused.arguments(others, result.view(&View::Reshape(Vec::new()), shape, |_| None)?);
                Array::collect(dtype, shape, elements::tabulate(&fused.formula, &args, shape, at))?
            }
            (Op::Carried { .. }, [initial], _) => initial.clone(),
            (Op::View(view), [x], _) => x.view(view, shape, |dim| Some(size(dim)))?,
            (Op::Concat { axis }, ..) => Array::concat(*axis, args)?,
            (Op::Gather, [indices], _) => self.matrix(inputs[0])?.gather(indices, shape)?.into(),
            (Op::MatMul(attrs), _, [x, vectors @ ..]) => {
                self.matrix(inputs[1])?.multiply(x, *attrs, vectors, shape)?.into()
            }
            (Op::Experts { attrs, count }, ..) => self.matrix(inputs[1])?.experts(*attrs, *count, args, shape)?.into(),
            (Op::Gradient(op), ..) => {
                let matrix = inputs.get(1).and_then(|&weight| self.matrix(weight));
                return parts::training::fetched(|| gradient::apply(op, matrix, args, shape));
            }
            (Op::Softmax { log }, _, [x]) => ops::softmax(x, *log).into(),
            (Op::Norm(attrs), _, [x, affine @ ..]) => ops::norm(x, affine, *attrs).into(),
            (Op::AddNorm(attrs), _, [a, b, affine @ ..]) => {
                let sum = (*a + *b).into_shared();
                return Some(vec![ops::norm(&sum, affine, *attrs).into(), Array::Floats(sum)]);
            }
            (Op::Rope(attrs), _, [x, cos, sin]) => ops::rope(x, cos, sin, *attrs)?.into(),
            (Op::Append, _, [x]) => self.append(inputs[0], x, at)?,
            (Op::RopeAppend { rope, epsilons }, _, [q, k, v, cos, sin, norm_weights @ ..]) => {
                let [q, k] = [(0, q), (1, k)].map(|(side, &x)| {
                    let normed = epsilons.zip(norm_weights.first()).map(|(epsilons, norm_weights)| {
                        let norm_weight = norm_weights.index_axis(Axis(0), side).to_shared();
                        ops::norm(x, &[&norm_weight], Norm { epsilon: epsilons[side], kind: NormKind::Rms }).into()
                    });
                    ops::rope(normed.as_ref().unwrap_or(x), cos, sin, *rope)
                });
                let keys = self.append(inputs[5], &k?.into(), at)?;
                return Some(vec![q?.into(), keys, self.append(inputs[6], v, at)?]);
            }
            (Op::Attention(attrs), _, [q, k, v, ..]) => {
                ops::attention([q, k, v], attrs, attrs.extras.take(&args[3..]), at, shape)?.into()
            }
            (Op::LinearAttention(_) | Op::Recurrence(_), ..) => return self.recurrent_op?(op, args, shape),
            (Op::Sample { position }, ..) => {
                let drawn = sample::rows(args, size(position), at.past, &mut self.states.history)?;
                let drawn = drawn.into_iter().map(|token| Scalar::Int(token.into()));
                if let Some(Op::Input { name, .. }) = inputs.get(2).map(|&tokens| self.graph.op(tokens)) {
                    self.inputs.insert(name.clone(), (dtype.encode(drawn.clone().next_back()).into(), None));
                }
                Array::collect(dtype, shape, drawn)?
            }
            _ => {
                let input = inputs.first().map_or(dtype, |&first| self.graph.dtype(first));
                return self.plain.apply(op, args, [input, dtype], shape, at);
            }
        };
        Some(vec![result])
    }

    fn array(&mut self, value: Value, values: &[Vec<Array>], at: Bindings) -> Result<Array> {
        if let Some(array) = values[value.node].get(value.port).or(self.constants.get(&value.node)) {
            return Ok(array.clone());
        }
        let ty = self.graph.ty(value);
        if let Op::State { index, .. } = *self.graph.op(value) {
            let shape: Vec<_> = ty.shape.iter().map(|size| size.at(at).max(0) as usize).collect();
            return Ok(Array::Floats(self.states.caches.copy(index, &shape)));
        }
        let shape: Vec<usize> = ty.shape.iter().flat_map(Dim::fixed).collect();
        let array = self.matrix(value).and_then(|matrix| match ty.dtype.widened() == DType::F32 {
            true => matrix.decode(&shape).map(Array::from),
            false => Array::collect(ty.dtype, &shape, ty.dtype.decode(matrix.data[0])),
        });
        let array = array.ok_or_else(|| error!(Internal, "a value of {ty:?} was never computed"))?;
        Ok(self.constants.entry(value.node).or_insert(array).clone())
    }

    fn input(&mut self, name: &str, stored: DType, dtype: DType, shape: &[usize]) -> Option<Array> {
        let (bytes, decoded) = self.inputs.get_mut(name)?;
        decoded.take_if(|array| array.shape() != shape);
        if decoded.is_none() {
            *decoded = Array::collect(dtype, shape, stored.decode(bytes));
        }
        decoded.clone()
    }

    fn matrix(&self, value: Value) -> Option<WeightMatrix<'_>> {
        let weight = self.graph.weight(value)?;
        let data = weight.members().iter().map(|member| Some(&self.weights.get(member)?[..]));
        Some(WeightMatrix { weight, data: data.collect::<Option<_>>()? })
    }

    fn append(&mut self, state: Value, x: &Floats, at: Bindings) -> Option<Array> {
        let &Op::State { index, storage, .. } = self.graph.op(state) else { return None };
        self.states.caches.append(index, at.past, &stored(x, storage)).map(Array::Floats)
    }
}
