//! A loop is a range of dispatches that is encoded once for each trip. Its carried values stay in their buffers.

use lanecast_ir::{Dim, Recurrence, Type, Value};
use lanecast_kernels::TensorView;

use super::Repeat;
use super::tensors::Lowering;

impl Lowering<'_> {
    pub(super) fn carried(&mut self, initial: Value) -> TensorView {
        let initial = self.tensor(initial);
        let own = self.dense_copy(&initial);
        self.body_start = self.dispatches.len();
        own
    }

    pub(super) fn repeat(&mut self, trips: &Dim, count: usize, inputs: &[Value], outputs: &[Type]) -> Vec<TensorView> {
        let mut results = self.tensors_of(&inputs[..count]);
        let mut next = self.tensors_of(&inputs[count..2 * count]);
        // One may be a view of a carried value that is about to be overwritten.
        for next in next.iter_mut().filter(|next| results.iter().any(|carried| carried.buffer == next.buffer)) {
            *next = self.dense_copy(next);
        }
        for (&value, ty) in inputs[2 * count..].iter().zip(&outputs[count..]) {
            let x = self.flat(value);
            let stack = self.dense(ty.dtype, &ty.shape);
            let rows = self.joined(&stack, 1);
            self.dispatches.push(lanecast_kernels::collect(&results[0], &x, &rows));
            results.push(stack);
        }
        next.iter().zip(&results).for_each(|(next, carried)| self.copy(next, carried));
        self.repeats.push(Repeat { dispatches: self.body_start..self.dispatches.len(), trips: trips.clone() });
        results
    }

    pub(super) fn recurrence(&mut self, attrs: Recurrence, inputs: &[Value], ty: &Type) -> Vec<TensorView> {
        let mut tensors = self.tensors_of(inputs);
        // Neighbouring threads then read neighbouring weights.
        if !ty.shape[0].is(1) && !tensors[1].is_dense() {
            tensors[1] = self.dense_copy(&tensors[1]);
        }
        tensors[3] = self.dense_copy(&tensors[3]);
        let y = self.dense(ty.dtype, &ty.shape);
        self.dispatches.push(lanecast_kernels::recurrence(attrs, &tensors, &y));
        vec![y, tensors.swap_remove(3)]
    }
}
