//! The ops of sparse attention and of hyper-connections.

use lanecast_base::Result;
use lanecast_ir::{DType, RareOp, Type, Value};
use lanecast_kernels::TensorView;

use super::tensors::Lowering;

impl Lowering<'_> {
    pub(super) fn rare(&mut self, op: RareOp, inputs: &[Value], ty: &Type) -> Result<TensorView> {
        let target = self.target;
        let x = self.tensors_of(inputs);
        let is_attention = matches!(op, RareOp::SparseAttention { .. });
        let y = if is_attention { self.by_token(&ty.shape) } else { self.dense(ty.dtype, &ty.shape) };
        let dispatches = match op {
            RareOp::Indexer { stride, .. } => {
                lanecast_kernels::indexer(&target, stride, [&x[0], &x[1], &x[2], &y], |it| self.dense(DType::F32, &it))?
            }
            RareOp::SparseAttention { scale, window } => {
                lanecast_kernels::sparse_attention(&target, (scale.0, window), &x, &y, |it| self.after(&y, &it))
            }
            RareOp::Sinkhorn { rounds, epsilon } => vec![lanecast_kernels::sinkhorn(rounds, epsilon.0, &x[0], &y)],
        };
        self.dispatches.extend(dispatches);
        Ok(y)
    }
}
