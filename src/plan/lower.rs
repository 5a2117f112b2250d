//! Gives each op its dispatches.

mod long;

use std::collections::HashSet;

use lanecast_base::{Result, bail, parts};
use lanecast_ir::{
    Bindings, Conv, DType, Dim, Formula, Graph, Norm, Op, Reducer, Type, Value, View, WithEpilogue, dims,
};
use lanecast_kernels::{BufferId, ConvKernel, Epilogue, Reduction, RopeKernel, SampleKernel, Target, TensorView};

use super::tensors::Lowering;
use super::{PersistentBuffers, Program, scratch};

/// `None` if the target is for several slots, and the graph cannot be batched.
pub fn program(graph: &Graph, target: Target, persistent: &mut PersistentBuffers) -> Result<Option<Program>> {
    let mut lowering = Lowering::new(graph, target, persistent);
    let is_optional = graph.optional_nodes();
    let wanted = graph.optional_output().unwrap_or(graph.outputs.len());
    lowering.nodes(&|node| !is_optional[node])?;
    let mut outputs: Vec<_> = graph.outputs[..wanted].iter().map(|&output| lowering.output(output)).collect();
    lowering.update_states();
    let optional_from = lowering.dispatches.len();
    // A decoder drafts only in the programs that score all their tokens.
    if target.bounds.scored > 1 || graph.updates.is_empty() {
        lowering.nodes(&|node| is_optional[node])?;
        outputs.extend(graph.outputs[wanted..].iter().map(|&output| lowering.output(output)));
    }
    for output in &mut outputs {
        let origin = lowering.origin(output.buffer).checked_div(&output.element.bytes().into());
        output.offset = origin.unwrap_or_default() + &output.offset;
    }
    if lowering.is_batched() && !lowering.serve_slots() {
        return Ok(None);
    }
    let Lowering { dispatches, repeats, scratch, .. } = lowering;
    let Bindings { new: max_new, scored, slots, .. } = target.bounds;
    let mut program = Program {
        max_new,
        scores_all: scored > 1,
        is_batched: slots > 1,
        dispatches,
        repeats,
        optional_from,
        scratch,
        outputs,
    };
    scratch::share(&mut program, target.bounds);
    Ok(Some(program))
}

impl Lowering<'_> {
    fn nodes(&mut self, is_wanted: &dyn Fn(usize) -> bool) -> Result<()> {
        let mut sources = HashSet::new();
        for index in self.graph.order().into_iter().filter(|&index| is_wanted(index)) {
            let node = &self.graph.nodes()[index];
            let first = self.dispatches.len();
            let tensors = match self.on_caches(node)? {
                Some(tensors) => tensors,
                None => {
                    self.node(&node.op, &node.inputs, &node.outputs, None)?.into_iter().map(|it| vec![it]).collect()
                }
            };
            // Unrolled loops have thousands of dispatches of a few shaders.
            for dispatch in &mut self.dispatches[first..] {
                dispatch.source = sources.get(&dispatch.source).unwrap_or(&dispatch.source).clone();
                sources.insert(dispatch.source.clone());
            }
            self.tensors
                .extend(tensors.into_iter().enumerate().map(|(port, tensor)| (Value { node: index, port }, tensor)));
        }
        Ok(())
    }

    /// Returns the op's outputs. It has an epilogue only if `Op::takes_epilogue`.
    fn node(
        &mut self,
        op: &Op,
        inputs: &[Value],
        outputs: &[Type],
        epilogue: Option<&Epilogue>,
    ) -> Result<Vec<TensorView>> {
        let ty = &outputs[0];
        let target = self.target;
        let Type { dtype, ref shape } = *ty;
        let tensor = match op {
            // How a constant is stored depends on who reads it.
            Op::Constant { .. } | Op::Literal { .. } => return Ok(Vec::new()),
            Op::Input { name, stored, .. } => self.persistent.input(name, *stored, shape),
            Op::Recurrent { index, .. } => self.persistent.recurrent(*index, ty),
            Op::WithEpilogue(fused) => self.with_epilogue(fused, inputs)?,
            Op::View(view) => {
                let x = self.tensor(inputs[0]);
                self.view(&x, view)
            }
            Op::Map { formula, .. } => {
                let args = self.tensors_of(inputs);
                let y = self.dense(dtype, shape);
                self.dispatches.push(lanecast_kernels::map(formula, &args, &y));
                y
            }
            Op::Reduce { formula, over, reducer, .. } => {
                let args = self.tensors_of(inputs);
                self.reduce(formula, *reducer, &args, ty, over, epilogue)?
            }
            Op::Cumulate(reducer) => {
                let ([x, rows], y) = self.by_rows(inputs[0], ty);
                let passes =
                    lanecast_kernels::cumulate(&target, *reducer, dtype, [&x, &rows], |it| self.dense(dtype, &it))?;
                self.dispatches.extend(passes);
                y
            }
            Op::Softmax { log } => {
                let ([x, rows], y) = self.by_rows(inputs[0], ty);
                match lanecast_kernels::is_long(&target, &x) {
                    true => self.long_softmax(*log, &x, &rows)?,
                    false => self.dispatches.push(lanecast_kernels::softmax(&target, *log, &x, &rows)),
                }
                y
            }
            Op::Scatter(reducer) => {
                let data = self.tensor(inputs[0]);
                let indices = self.flat(inputs[1]);
                let updates = self.flat(inputs[2]);
                let y = self.dense_copy(&data);
                self.dispatches.extend(lanecast_kernels::scatter(&target, *reducer, dtype, [&indices, &updates, &y])?);
                y
            }
            Op::Sort { descending } => self.sort(inputs[0], *descending, ty)?,
            Op::Suppress => {
                let args = self.tensors_of(inputs);
                let y = self.dense(dtype, shape);
                let blocks = lanecast_kernels::suppress(&target, &args, &y, |shape| self.dense(DType::I32, &shape));
                self.dispatches.extend(blocks);
                y
            }
            Op::Concat { axis } => {
                let parts = self.tensors_of(inputs);
                self.concat(&parts, *axis, ty)
            }
            Op::Gather => self.gather(inputs, ty)?,
            Op::MatMul(attrs) => self.matmul(inputs, *attrs, ty, epilogue)?,
            Op::Route { normalized, .. } => return Ok(self.route(inputs[0], *normalized, outputs)),
            Op::Experts { attrs, count } => self.experts(inputs, *attrs, *count, ty)?,
            Op::BatchMatMul => self.batch_matmul(inputs, ty, epilogue)?,
            Op::Conv(attrs) => self.convolution(inputs, attrs, ty, epilogue)?,
            Op::Norm(attrs) | Op::AddNorm(attrs) => return self.norm(inputs, *attrs, outputs, epilogue),
            Op::Rope(attrs) => {
                let tensors = self.tensors_of(inputs);
                let y = self.by_token(shape);
                self.dispatches
                    .push(RopeKernel { attrs: *attrs, cos: &tensors[1], sin: &tensors[2] }.rope(&tensors[0], &y));
                y
            }
            Op::LinearAttention(attrs) => return self.linear_attention(inputs, attrs, outputs),
            Op::Recurrence(attrs) => return Ok(self.recurrence(*attrs, inputs, ty)),
            Op::Rare(op) => parts::more_decoders::fetched(|| self.rare(*op, inputs, ty))?,
            Op::Gradient(op) => return parts::training::fetched(|| self.gradient(op, inputs, outputs)),
            Op::Carried { .. } => self.carried(inputs[0]),
            Op::Repeat { trips, carried } => return Ok(self.repeat(trips, *carried, inputs, outputs)),
            Op::State { .. } | Op::Append | Op::RopeAppend { .. } | Op::Attention(_) => {
                bail!(Internal, "{op:?} is lowered with the caches")
            }
            Op::Sample { position } => self.sample(inputs, position, ty),
        };
        Ok(vec![tensor])
    }

    fn sample(&mut self, inputs: &[Value], position: &Dim, ty: &Type) -> TensorView {
        let logits = self.tensor(inputs[0]);
        let logits = self.rows(&logits);
        let others: Vec<_> = inputs[1..].iter().map(|&input| self.flat(input)).collect();
        let history = (others.len() > 2).then(|| self.persistent.history());
        let drawn = self.dense(ty.dtype, &ty.shape);
        let kernel = SampleKernel {
            position,
            logits: &logits,
            settings: &others[0],
            tokens: others.get(1),
            penalties: history.as_ref().map(|history| [&others[2], &others[3], history]),
            drawn: &drawn,
        };
        let target = self.target;
        let dispatches = kernel.dispatches(&target, |shape| self.dense(DType::F32, &shape));
        self.dispatches.extend(dispatches);
        drawn
    }

    fn with_epilogue(&mut self, fused: &WithEpilogue, inputs: &[Value]) -> Result<TensorView> {
        let operands = &inputs[..fused.operands];
        let tensors = self.tensors_of(&inputs[fused.operands..]);
        let own = self.graph.types_of(&fused.op, operands)?;
        let given = TensorView::dense(BufferId::Scratch(0), own[0].dtype.widened(), &fused.ty.shape);
        let epilogue = Epilogue {
            formula: &fused.formula,
            inputs: fused.arguments(&tensors, given),
            result_input: fused.result_input,
        };
        let y = self.node(&fused.op, operands, &own, Some(&epilogue))?;
        Ok(TensorView::dense(y[0].buffer, fused.ty.dtype.widened(), &fused.ty.shape))
    }

    pub(super) fn reduce(
        &mut self,
        formula: &Formula,
        reducer: Reducer,
        inputs: &[TensorView],
        ty: &Type,
        over: &[Dim],
        epilogue: Option<&Epilogue>,
    ) -> Result<TensorView> {
        let y = self.dense(ty.dtype, &ty.shape);
        let target = self.target;
        let reduction = Reduction { formula, reducer, dtype: ty.dtype, inputs, over, y: &y, epilogue };
        let dispatches = reduction.dispatches(&target, |shape| self.dense(ty.dtype, &shape))?;
        self.dispatches.extend(dispatches);
        Ok(y)
    }

    fn sort(&mut self, x: Value, descending: bool, ty: &Type) -> Result<TensorView> {
        let ([x, mut rows], mut y) = self.by_rows(x, ty);
        let mut order = None;
        for run in (0..).map(|round| 1 << round).take_while(|&run| run == 1 || run < x.width()) {
            if order.is_some() {
                y = self.dense(ty.dtype, &ty.shape);
                rows = self.rows(&y);
            }
            self.dispatches.push(lanecast_kernels::merge(descending, run, &x, order.as_ref(), &rows)?);
            order = Some(rows.clone());
        }
        Ok(y)
    }

    fn batch_matmul(&mut self, inputs: &[Value], ty: &Type, epilogue: Option<&Epilogue>) -> Result<TensorView> {
        let [mut a, mut b] = [0, 1].map(|input| self.tensor(inputs[input]));
        let rank = ty.shape.len();
        // A thin matmul would leave most of a tile empty, and tiles have no 64-bit integers. But a reduction takes 15
        // instructions or more for each product, so with a LoRA's rank of four or more on one side, tiles are cheaper.
        let sides = &ty.shape[rank - 2..];
        let is_low_rank = sides.iter().all(|size| !self.target.is_vector(size) || size.fixed() >= Some(4));
        let thin_sides = sides.iter().filter(|size| self.target.is_vector(size)).count();
        if thin_sides > usize::from(is_low_rank) || ty.dtype.bytes() == 8 {
            let formula = Formula::of([ty.dtype; 2], ty.dtype, |[a, b]| a * b)?;
            b.shape.swap(rank - 2, rank - 1);
            b.strides.swap(rank - 2, rank - 1);
            for (tensor, axis) in [(&mut a, rank - 1), (&mut b, rank - 2)] {
                tensor.shape.insert(axis, Dim::ONE);
                tensor.strides.insert(axis, Dim::ZERO);
            }
            let depth = [a.shape[rank].clone()];
            return self.reduce(&formula, Reducer::Sum, &[a, b], ty, &depth, epilogue);
        }
        let y = self.dense(ty.dtype, &ty.shape);
        let [a, b, batches] = [&a, &b, &y].map(|tensor| {
            let (batch, matrix) = tensor.shape.split_at(rank - 2);
            let (outer, inner) = batch.split_at(batch.len().saturating_sub(1));
            self.view(tensor, &View::Reshape(dims![Dim::product(outer), Dim::product(inner), &matrix[0], &matrix[1]]))
        });
        let target = self.target;
        let dispatches =
            lanecast_kernels::batch_matmul(&target, [&a, &b, &batches], epilogue, |it| self.dense(ty.dtype, &it))?;
        self.dispatches.extend(dispatches);
        Ok(y)
    }

    fn convolution(
        &mut self,
        inputs: &[Value],
        attrs: &Conv,
        ty: &Type,
        epilogue: Option<&Epilogue>,
    ) -> Result<TensorView> {
        let tensors = self.tensors_of(inputs);
        let y = self.dense(ty.dtype, &ty.shape);
        let mut weight = self.joined(&tensors[1], 2);
        let positions = self.joined(&y, 2);
        if !attrs.transposed {
            let rows = self.joined(&weight, 1);
            let strides = dims![&rows.strides[0], &rows.strides[1] * &weight.shape[2], &rows.strides[1]];
            weight = TensorView { shape: weight.shape, strides, ..rows };
        }
        let x = &tensors[0];
        let taps = &tensors[1].shape[2..];
        let bias = tensors.get(2);
        let convolution = ConvKernel { attrs, x, weight: &weight, taps, bias, y: &positions, epilogue };
        let target = self.target;
        let dispatches = convolution.dispatches(&target, |shape| self.dense(ty.dtype, &shape))?;
        self.dispatches.extend(dispatches);
        Ok(y)
    }

    /// With two outputs it is the fused form, which has two addends.
    fn norm(
        &mut self,
        inputs: &[Value],
        attrs: Norm,
        outputs: &[Type],
        epilogue: Option<&Epilogue>,
    ) -> Result<Vec<TensorView>> {
        let (rows, mut tensors): (Vec<_>, Vec<_>) =
            inputs.iter().zip(outputs).map(|(&x, ty)| self.by_rows(x, ty)).unzip();
        let affine = self.tensors_of(&inputs[outputs.len()..]);
        if lanecast_kernels::is_long(&self.target, &rows[0][0]) {
            self.long_norm(attrs, &rows, &affine)?;
            if let Some(epilogue) = epilogue {
                tensors[0] = self.apply(epilogue, &tensors[0]);
            }
            return Ok(tensors);
        }
        let residual = rows.get(1).map(<[TensorView; 2]>::each_ref);
        self.dispatches.push(lanecast_kernels::norm(
            &self.target,
            attrs,
            rows[0].each_ref(),
            &affine,
            residual,
            epilogue,
        ));
        Ok(tensors)
    }

    fn output(&mut self, value: Value) -> TensorView {
        let tensor = self.tensor(value);
        if tensor.is_dense() && tensor.element == tensor.element.widened() { tensor } else { self.dense_copy(&tensor) }
    }
}
