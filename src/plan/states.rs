//! The ops that write a state in place, and the copies for the states that none does.

use super::places::Lowering;
use crate::error::Result;
use crate::graph::{DType, Float, LinearAttention, Norm, NormKind, Op, Rope, TOKEN_AXIS, Type, Value, View};
use crate::kernels::{self, BufferId, Rotation, Tensor};

impl Lowering<'_> {
    pub(super) fn append(&mut self, inputs: &[Value]) -> Tensor {
        let places = self.places_of(inputs);
        let (tail, whole) = extend(&places[0], &places[1]);
        self.dispatches.push(kernels::append(&places[1], &tail));
        whole
    }

    pub(super) fn rope_append(
        &mut self,
        inputs: &[Value],
        form: Rope,
        mut epsilons: Option<[Float; 2]>,
    ) -> Vec<Tensor> {
        let mut places = self.places_of(inputs);
        // The gains fit among the bindings only where two of the others share one.
        let shares = |(a, b): (usize, usize)| places[a].buffer == places[b].buffer;
        if ![(0, 1), (0, 2), (1, 2)].into_iter().any(shares) {
            for (side, epsilon) in epsilons.take().into_iter().flatten().enumerate() {
                places[side] = self.norm_heads(&places[side], epsilon, &places[7].slice(0, side, 1));
            }
        }
        let [q, k, v, cos, sin, keys, values] = std::array::from_fn(|input| &places[input]);
        let (y, (new_keys, keys), (new_values, values)) = (self.by_token(&q.shape), extend(keys, k), extend(values, v));
        let norm = epsilons.zip(places.get(7));
        self.dispatches.push(Rotation { form, cos, sin }.rope_append(
            &self.target,
            [q, k, v],
            norm,
            [&y, &new_keys, &new_values],
        ));
        vec![y, keys, values]
    }

    fn norm_heads(&mut self, x: &Tensor, epsilon: Float, gain: &Tensor) -> Tensor {
        let (x, gain) = (self.view(x, &View::Transpose(vec![0, 2, 1, 3])), self.joined(gain, 0));
        let y = self.dense(DType::F32, &x.shape);
        let (rows, form) = ([self.rows(&x), self.rows(&y)], Norm { epsilon, kind: NormKind::Rms });
        self.dispatches.push(kernels::norm(&self.target, form, rows.each_ref(), &[gain], None, None));
        self.view(&y, &View::Transpose(vec![0, 2, 1, 3]))
    }

    pub(super) fn linear_attention(
        &mut self,
        inputs: &[Value],
        form: &LinearAttention,
        outputs: &[Type],
    ) -> Result<Vec<Tensor>> {
        let mut places = self.places_of(inputs);
        if !self.may_overwrite(inputs[3]) {
            places[3] = self.dense_copy(&places[3]);
        }
        let (y, target) = (self.by_token(&outputs[0].shape), self.target);
        let trail = outputs.get(2).map(|ty| self.dense(ty.dtype, &ty.shape));
        let attention = kernels::LinearAttention { form, inputs: &places, y: &y, trail: trail.as_ref() };
        let dispatches = attention.dispatches(&target, |shape| self.dense(DType::F32, &shape))?;
        self.dispatches.extend(dispatches);
        Ok([y, places.swap_remove(3)].into_iter().chain(trail).collect())
    }

    /// Whether it is a recurrent state that one node reads, and turns into the next.
    fn may_overwrite(&self, state: Value) -> bool {
        let Op::Recurrent { index, .. } = self.graph.op(state) else { return false };
        let reads = self.graph.nodes().iter().flat_map(|node| node.inputs.iter().copied()).chain(self.graph.roots());
        let update = self.graph.updates[*index];
        update.port == 1
            && self.graph.inputs(update).get(3) == Some(&state)
            && reads.filter(|&read| read == state).count() == 1
    }

    /// Copies each new state into its buffer, unless it was made there.
    pub(super) fn update_states(&mut self) {
        let mut copies = Vec::new();
        for node in self.graph.nodes() {
            let (index, state, grows) = match &*node.op {
                Op::State { index, ty, storage } => (index, self.kept.state(*index, ty, *storage), true),
                Op::Recurrent { index, ty } => (index, self.kept.recurrent(*index, ty), false),
                _ => continue,
            };
            let update = self.graph.updates[*index];
            let is_in_place =
                matches!(self.graph.op(update), Op::Append | Op::RopeAppend { .. } | Op::LinearAttention(_));
            let update = self.place(update);
            match update.buffer {
                buffer if buffer == state.buffer && is_in_place => {}
                // It may lie in a state that is about to be overwritten.
                BufferId::Kept(_) => copies.push((self.dense_copy(&update), state, grows)),
                BufferId::Scratch(_) => copies.push((update, state, grows)),
            }
        }
        for (update, state, grows) in copies {
            if grows { self.dispatches.push(kernels::append(&update, &state)) } else { self.copy(&update, &state) }
        }
    }
}

/// Where `x` goes at the end of `state`, and the state with it.
fn extend(state: &Tensor, x: &Tensor) -> (Tensor, Tensor) {
    let (past, new) = (&state.shape[TOKEN_AXIS], &x.shape[TOKEN_AXIS]);
    (state.slice(TOKEN_AXIS, past, new), state.slice(TOKEN_AXIS, 0, past + new))
}
