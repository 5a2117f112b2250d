//! The ops that read a weight by units, with a dispatch for each of its parts.

use lanecast_base::{Result, error};
use lanecast_ir::{DType, Norm, NormKind, Op, Symbol, Type, Value, dims};
use lanecast_kernels::{
    Dispatch, Epilogue, ExpertRouting, MatMulKernel, Path, RopeKernel, Rounding, TensorView, WeightPart,
};

use super::tensors::Lowering;

/// WebGPU's default limit for one shader.
const MAX_BINDINGS: usize = 8;

/// With neither experts nor an epilogue, and by the vector kernel. `vectors` are the bias and the norm weight, if it
/// has them.
pub(super) fn plain<'a>(
    attrs: lanecast_ir::MatMul,
    [x, y]: &'a [TensorView; 2],
    vectors: &'a [TensorView],
) -> MatMulKernel<'a> {
    MatMulKernel {
        x,
        rounding: Rounding::None,
        norm: attrs.norm.zip(vectors.last()),
        is_tiled: false,
        bias: vectors.first().filter(|_| attrs.biased),
        gate: attrs.gate,
        routing: None,
        y,
        epilogue: None,
    }
}

impl Lowering<'_> {
    pub(super) fn gather(&mut self, inputs: &[Value], ty: &Type) -> Result<TensorView> {
        let indices = self.flat(inputs[1]);
        let y = self.dense(ty.dtype, &ty.shape);
        let rows = self.rows(&y);
        for part in self.parts(inputs[0])? {
            self.dispatches.push(lanecast_kernels::gather(&part, &self.graph.shape(inputs[0])[0], &indices, &rows));
        }
        Ok(y)
    }

    pub(super) fn matmul(
        &mut self,
        inputs: &[Value],
        attrs: lanecast_ir::MatMul,
        ty: &Type,
        epilogue: Option<&Epilogue>,
    ) -> Result<TensorView> {
        let (rows, y) = self.by_rows(inputs[0], ty);
        let vectors = &self.tensors_of(&inputs[2..]);
        let (rows, epilogue) = self.across_slots(&rows, vectors, epilogue).unwrap_or((rows, epilogue.cloned()));
        let path = self.target.path(&rows[0].shape[0]);
        self.multiply(MatMulKernel { epilogue: epilogue.as_ref(), ..plain(attrs, &rows, vectors) }, path, inputs[1])?;
        Ok(y)
    }

    pub(super) fn route(&mut self, scores: Value, normalized: bool, outputs: &[Type]) -> Vec<TensorView> {
        let scores = self.tensor(scores);
        let [choices, weights] = [0, 1].map(|port| self.dense(outputs[port].dtype, &outputs[port].shape));
        self.dispatches.push(lanecast_kernels::route(&self.target, normalized, [&scores, &choices, &weights]));
        vec![choices, weights]
    }

    pub(super) fn experts(
        &mut self,
        inputs: &[Value],
        attrs: lanecast_ir::MatMul,
        experts: usize,
        ty: &Type,
    ) -> Result<TensorView> {
        let (rows, y) = self.by_rows(inputs[0], ty);
        let vectors = &self.tensors_of(&inputs[3..]);
        let path = self.target.path(&ty.shape[0]);
        let table = if path == Path::Vector { self.flat(inputs[2]) } else { self.grouped(inputs[2], experts) };
        let choices = if self.graph.shape(inputs[0])[1].is(1) { y.size(1) } else { 1 };
        let routing = Some(ExpertRouting { experts, choices, table: &table });
        self.multiply(MatMulKernel { routing, ..plain(attrs, &rows, vectors) }, path, inputs[1])?;
        Ok(y)
    }

    /// The tokens of each expert. Matmuls by the same choices share that list.
    pub(super) fn grouped(&mut self, choices: Value, experts: usize) -> TensorView {
        if !self.groups.contains_key(&choices) {
            let table = self.flat(choices);
            let members = self.dense(DType::I32, &dims![experts, &self.graph.shape(choices)[0] + 1]);
            self.dispatches.extend(lanecast_kernels::group(&self.target, &table, &members));
            self.groups.insert(choices, members);
        }
        self.groups[&choices].clone()
    }

    fn multiply(&mut self, mut matmul: MatMulKernel, path: Path, weight: Value) -> Result<()> {
        let parts = self.parts(weight)?;
        let x = matmul.x;
        let target = self.target;
        let tokens = &x.shape[0];
        let may_round_or_tile = match matmul.routing {
            Some(_) => path != Path::Vector,
            // A row for each slot is the last position of a prompt, which is computed as one token is.
            None if tokens.has(Symbol::Slots) => false,
            None => tokens.at(target.bounds) > 1 && x.width() <= lanecast_kernels::MAX_TILED_COLS,
        };
        if may_round_or_tile {
            matmul.rounding = target.rounding(path, tokens, parts.iter().flat_map(WeightPart::formats));
            matmul.is_tiled = matmul.routing.is_some() || target.is_tiled(matmul.rounding, tokens);
        }
        let prepared = self.prepared(&matmul);
        let matmul = prepared.as_ref().map_or(matmul, |x| MatMulKernel { x, norm: None, ..matmul });
        self.dispatches.extend(parts.iter().map(|part| matmul.dispatch(&target, part)));
        Ok(())
    }

    /// What the matmul's kernel reads in place of x and its norm, unless it takes those as they are.
    fn prepared(&mut self, &MatMulKernel { x, rounding, norm, is_tiled, .. }: &MatMulKernel) -> Option<TensorView> {
        if rounding != Rounding::None {
            let rounded = self.dense(DType::U32, &dims![&x.shape[0], rounding.words(x.width())]);
            self.dispatches.push(lanecast_kernels::round(&self.target, rounding, norm, x, &rounded));
            return Some(rounded);
        }
        let (epsilon, norm_weight) = norm.filter(|_| is_tiled)?;
        let normed = self.dense(DType::F32, &x.shape);
        let attrs = Norm { epsilon, kind: NormKind::Rms };
        self.dispatches.push(lanecast_kernels::norm(
            &self.target,
            attrs,
            [x, &normed],
            std::slice::from_ref(norm_weight),
            None,
            None,
        ));
        Some(normed)
    }

    /// The matmul of which a decode step's `heads` are the whole result, as a dispatch that also rotates them and writes
    /// the caches. `None` if it cannot be, or if anything else reads that result.
    pub(super) fn rotated_matmul(
        &mut self,
        heads: &[Value],
        rotation: &RopeKernel,
        to: [&TensorView; 3],
    ) -> Option<Dispatch> {
        let graph = self.graph;
        let bounds = self.target.bounds;
        let result = graph.base(heads[0]);
        let &Op::MatMul(attrs @ lanecast_ir::MatMul { gate: None, .. }) = graph.op(result) else { return None };
        let y = self.tensor(result);
        let width = to[0].width();
        let mut end = 0;
        let lie_in_order = self.tensors_of(heads).iter().all(|own| {
            let start = end;
            end += own.size(1) * width;
            let is_dense = own.strides[3].is(1) && (own.size(1) == 1 || own.strides[1] == width.into());
            own.buffer == y.buffer && own.offset == start.into() && is_dense
        });
        let is_one_token = y.count().upper_bound(bounds) == end;
        let are_tokens = self.target.is_decoding && to[0].shape[0].is(1) && y.count() == &to[0].shape[2] * end;
        let is_whole = (is_one_token || are_tokens) && y.width() == end;
        let pairs_up = width.is_multiple_of(4)
            && (rotation.attrs.interleaved || 2 * rotation.attrs.pairs(rotation.cos.width()) == width);
        (lie_in_order && is_whole && pairs_up && to[1].code_bits.is_none() && to[2].code_bits.is_none())
            .then_some(())?;

        let readers = graph.nodes().iter().filter(|node| !matches!(*node.op, Op::View(_)));
        let reads = readers.flat_map(|node| &node.inputs).chain(&graph.outputs).chain(&graph.updates);
        (reads.filter(|&&value| graph.base(value) == result).count() == heads.len()).then_some(())?;

        let inputs = graph.inputs(result);
        let [part] = &self.parts(inputs[1]).ok()?[..] else { return None };
        let x = self.tensor(inputs[0]);
        let vectors = self.tensors_of(&inputs[2..]);
        let rows = [x.reshape(&dims![x.count().checked_div(&part.cols.into())?, part.cols])?, self.rows(&y)];
        let rows = if self.is_batched() { self.across_slots(&rows, &vectors, None)?.0 } else { rows };
        let fused = plain(attrs, &rows, &vectors).rotated(&self.target, part, rotation, to);
        (fused.bindings.len() <= MAX_BINDINGS).then_some(())?;
        self.dispatches.retain(|dispatch| dispatch.bindings.iter().all(|binding| binding.buffer != y.buffer));
        Some(fused)
    }

    pub(super) fn parts(&mut self, value: Value) -> Result<Vec<WeightPart>> {
        let weight = self.graph.weight(value).ok_or_else(|| error!(Internal, "a weight is not a constant"))?;
        Ok(self.persistent.parts(weight))
    }
}
