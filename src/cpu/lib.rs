//! Runs a graph on the CPU, node by node.
//!
//! The [`Interpreter`] is the reference that the GPU's kernels are tested against. So it shares nothing with the plan
//! or the shaders, and its ops are written as their definitions read. The `cpu` backend is the same interpreter with
//! the SIMD matmuls of `fast`, which work straight on a file's quantized blocks. [`MatMulMode`] chooses between the
//! two.

mod array;
mod batch;
mod caches;
mod elements;
mod fast;
mod limits;
mod linear;
mod matmul;
mod matrix;
mod ops;
mod sample;
mod session;

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use array::{Array, Floats};
use caches::Caches;
use lanecast_base::{Reporter, Result, ensure, error};
use lanecast_io::weight::{Weight, transfer};
use lanecast_ir::session::{CHECKPOINTS, Data, Place, missing_input};
use lanecast_ir::{Bindings, DType, Dim, Graph, Name, Norm, NormKind, Op, Scalar, Storage, Type, Value, View};
use matmul::{Convolve, convolution_for};
use matrix::WeightMatrix;
use ndarray::Axis;
use ops::stored;
pub use sample::{draw, penalize, rule_out};
pub use session::Interpreter;

/// A browser gives a module 4 GiB, some of which go to the tokenizer, the caches and the values between ops.
const WASM_WEIGHT_BYTES: u64 = 7 << 29;

#[derive(Clone, Copy, PartialEq)]
pub enum MatMulMode {
    Plain,
    Fast,
    /// With activations in 16 bits. `Fast` becomes this for a decoder whose cache has no more than that.
    Rounding,
}

/// As in the file: rows are decoded when they are used.
pub type CpuWeights = HashMap<Weight, Rc<Vec<u8>>>;

/// Evaluates the graph for one sequence.
struct Evaluator {
    graph: Rc<Graph>,
    weights: Rc<CpuWeights>,
    matmul_mode: MatMulMode,
    /// Only if the graph has one, so that other graphs spare a page its code.
    convolution: Option<Convolve>,
    /// The constants that are read as ordinary tensors, by node, once decoded.
    constants: HashMap<usize, Array>,
    /// Each as it was given, and decoded once a step has read it.
    inputs: HashMap<Name, (Rc<Vec<u8>>, Option<Array>)>,
    states: States,
    /// For each node, the last node that reads one of its outputs.
    last_use: Vec<usize>,
    only_drafts: Vec<bool>,
    finished: VecDeque<Vec<Data>>,
}

/// What a sequence keeps from step to step.
#[derive(Default)]
struct States {
    caches: Caches,
    recurrent: HashMap<usize, Array>,
    checkpoints: [HashMap<usize, Array>; CHECKPOINTS],
    /// Its tokens, if the sampler has penalties.
    history: Vec<u32>,
}

impl Evaluator {
    /// Adds to `weights` what they lack.
    async fn load(
        graph: Graph,
        matmul_mode: MatMulMode,
        weights: &mut CpuWeights,
        reporter: &Reporter,
    ) -> Result<Self> {
        let convolution = convolution_for(&graph).await?;
        let mut missing = HashMap::new();
        for node in graph.nodes() {
            if let Op::Constant { weight, .. } = &*node.op {
                let lacking = weight.members().iter().filter(|member| !weights.contains_key(member));
                missing.extend(lacking.map(|member| (member.clone(), Vec::new())));
            }
        }
        let sizes = missing.keys().map(|weight| (weight.rows as u64).saturating_mul(weight.row_bytes() as u64));
        let bytes = sizes.fold(0, u64::saturating_add);
        ensure!(
            !cfg!(target_arch = "wasm32") || bytes <= WASM_WEIGHT_BYTES,
            OutOfMemory,
            "the model's weights take {bytes} bytes, and the cpu backend holds {WASM_WEIGHT_BYTES} in wasm memory; \
             try a smaller or a quantized one"
        );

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
        Ok(Self { convolution, ..Self::new(graph.into(), matmul_mode, weights.clone().into()) })
    }

    fn new(graph: Rc<Graph>, matmul_mode: MatMulMode, weights: Rc<CpuWeights>) -> Self {
        let is_coarse = |op: &Op| matches!(op, Op::State { storage, .. } if *storage != Storage::F32);
        let rounds = matmul_mode == MatMulMode::Fast && graph.nodes().iter().any(|node| is_coarse(&node.op));
        let matmul_mode = if rounds { MatMulMode::Rounding } else { matmul_mode };
        let mut last_use = vec![0; graph.nodes().len()];
        for (index, node) in graph.nodes().iter().enumerate() {
            node.inputs.iter().for_each(|input| last_use[input.node] = index);
        }
        graph.roots().for_each(|root| last_use[root.node] = usize::MAX);
        Self {
            only_drafts: graph.only_drafts(),
            graph,
            weights,
            matmul_mode,
            convolution: None,
            constants: HashMap::new(),
            inputs: HashMap::new(),
            states: States::default(),
            last_use,
            finished: VecDeque::new(),
        }
    }

    /// For another sequence.
    fn fork(&self) -> Self {
        let fresh = Self::new(self.graph.clone(), self.matmul_mode, self.weights.clone());
        Self { convolution: self.convolution, constants: self.constants.clone(), ..fresh }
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

    /// A matmul's `product` may have been computed already, with those of other sequences.
    fn evaluate(
        &mut self,
        op: &Op,
        inputs: &[Value],
        outputs: &[Type],
        values: &[Vec<Array>],
        at: Bindings,
        mut product: Option<Array>,
    ) -> Result<Vec<Array>> {
        if let Some(product) = product.take_if(|_| matches!(op, Op::MatMul(_))) {
            return Ok(vec![product]);
        }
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
            Op::MatMul(_) | Op::Experts { .. } => input != 1,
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
            args.extend(self.evaluate(&fused.op, inner, &types, values, at, product)?);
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
                Array::collect_inline(dtype, shape, elements::tabulate(&fused.formula, &args, shape, at))?
            }
            (Op::View(view), [x], _) => x.view(view, shape, |dim| Some(size(dim)))?,
            (Op::Concat { axis }, ..) => Array::concat(*axis, args)?,
            (Op::Map { formula, .. }, ..) => {
                Array::collect_inline(dtype, shape, elements::tabulate(formula, args, shape, at))?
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
            (Op::MatMul(attrs), _, [x, vectors @ ..]) => {
                self.matrix(inputs[1])?.multiply(x, *attrs, vectors, shape)?.into()
            }
            (Op::Route { chosen, normalized }, _, [scores]) => return ops::route(scores, *chosen, *normalized, shape),
            (Op::Experts { attrs, count }, ..) => self.matrix(inputs[1])?.experts(*attrs, *count, args, shape)?.into(),
            (Op::BatchMatMul, ..) => matmul::batch_matmul(dtype, args, shape)?,
            (Op::Conv(attrs), ..) => self.convolution?(attrs, at, dtype, args, shape)?,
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
            (Op::LinearAttention(attrs), ..) => {
                return Some(linear::attention(attrs, &floats, shape)?.into_iter().map(Array::from).collect());
            }
            (Op::Sample { position }, ..) => {
                let drawn = sample::rows(args, size(position), at.past, &mut self.states.history)?;
                let drawn = drawn.into_iter().map(|token| Scalar::Int(token.into()));
                if let Some(Op::Input { name, .. }) = inputs.get(2).map(|&tokens| self.graph.op(tokens)) {
                    self.inputs.insert(name.clone(), (dtype.encode(drawn.clone().next_back()).into(), None));
                }
                Array::collect(dtype, shape, drawn)?
            }
            _ => return None,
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
            *decoded = Array::collect_inline(dtype, shape, stored.decode(bytes));
        }
        decoded.clone()
    }

    fn matrix(&self, value: Value) -> Option<WeightMatrix<'_>> {
        let weight = self.graph.weight(value)?;
        let data = weight.members().iter().map(|member| Some(&self.weights.get(member)?[..]));
        Some(WeightMatrix { weight, data: data.collect::<Option<_>>()?, matmul_mode: self.matmul_mode })
    }

    fn append(&mut self, state: Value, x: &Floats, at: Bindings) -> Option<Array> {
        let &Op::State { index, storage, .. } = self.graph.op(state) else { return None };
        self.states.caches.append(index, at.past, &stored(x, storage)).map(Array::Floats)
    }
}
