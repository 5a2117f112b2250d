//! The ops of a backward pass.

use lanecast_base::Result;
use lanecast_ir::{DType, Formula, GradientOp, MatMul, Reducer, Type, Value, View, dims};
use lanecast_kernels::{AttentionKernel, ExpertRouting, MatMulKernel, Path, Rounding, TensorView};

use super::matmul::plain;
use super::tensors::Lowering;

impl Lowering<'_> {
    pub(super) fn gradient(&mut self, op: &GradientOp, inputs: &[Value], outputs: &[Type]) -> Result<Vec<TensorView>> {
        match op {
            GradientOp::Recall => Ok(vec![self.tensor(inputs[0])]),
            GradientOp::MatMul { experts } => Ok(vec![self.transposed(inputs, *experts, &outputs[0])?]),
            GradientOp::Attention(attrs) => {
                let target = self.target;
                let x = self.tensors_of(inputs);
                let results = [0, 1, 2].map(|port| self.by_token(&outputs[port].shape));
                let extras = attrs.extras.take(&x[5..]);
                let kernel = AttentionKernel { q: &x[0], k: &x[1], v: &x[2], y: &x[3], attrs, extras };
                let dispatches = kernel.gradients(&target, &x[4], results.each_ref(), |it| self.dense(DType::F32, &it));
                self.dispatches.extend(dispatches);
                Ok(results.into())
            }
        }
    }

    /// Each split of each part of the weight gives some of the terms.
    fn transposed(&mut self, inputs: &[Value], experts: usize, ty: &Type) -> Result<TensorView> {
        let target = self.target;
        let parts = self.parts(inputs[1])?;
        let (mut rows, y) = self.by_rows(inputs[0], ty);
        let height = rows[0].width();
        let vectors = rows[0].shape[0].clone();
        let rounding = match target.path(&vectors) {
            Path::Matrix(units) => Rounding::Matrix { units, parts: 1 },
            _ => Rounding::None,
        };
        if rounding != Rounding::None {
            let rounded = self.dense(DType::U32, &dims![&vectors, rounding.words(height)]);
            self.dispatches.push(lanecast_kernels::round(&target, rounding, None, &rows[0], &rounded));
            rows[0] = rounded;
        }
        let groups = inputs.get(2).map(|&choices| self.grouped(choices, experts));
        let routing = groups.as_ref().map(|table| ExpertRouting { experts, choices: 1, table });
        let matmul = MatMulKernel { rounding, routing, is_tiled: true, ..plain(MatMul::default(), &rows, &[]) };

        let splits: Vec<_> = parts.iter().map(|part| matmul.splits(&target, part, height)).collect();
        let count: usize = splits.iter().sum();
        let shape = dims![count, &vectors, y.width()];
        let terms = if count == 1 { self.view(&y, &View::Reshape(shape)) } else { self.dense(DType::F32, &shape) };
        let mut first = 0;
        for (part, splits) in parts.iter().zip(splits) {
            self.dispatches.push(matmul.transposed(&target, part, height, &terms.slice(0, first, splits)));
            first += splits;
        }
        if count == 1 {
            return Ok(y);
        }
        let shape = [&ty.shape[..], &dims![count]].concat();
        let order: Vec<_> = [ty.shape.len()].into_iter().chain(0..ty.shape.len()).collect();
        let terms = TensorView::ordered(terms.buffer, DType::F32, &shape, &order);
        self.reduce(&Formula::copy(DType::F32), Reducer::Sum, &[terms], ty, &dims![count], None)
    }
}
