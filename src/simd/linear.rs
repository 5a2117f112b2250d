//! Linear attention, token by token. A task has one head, whose state stays in the cache.

use lanecast_ir as ir;

use crate::vector::{Vector, fill};
use crate::{SLACK, Size, Tensor};

/// All are floats with contiguous rows, in the shapes of `Op::LinearAttention`.
pub struct LinearAttention {
    pub attrs: ir::LinearAttention,
    /// The queries, the keys, the values and the state.
    pub inputs: [Tensor; 4],
    /// The decay, beta and the gates.
    pub optional: [Option<Tensor>; 3],
    pub out: Tensor,
    pub state: Tensor,
    pub trail: Option<Tensor>,
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

impl LinearAttention {
    pub(crate) fn size(&self) -> Size {
        let work = 16 * self.state.count() as u64 * (self.out.size(2) as u64 + 1);
        Size { tasks: self.state.size(0) * self.state.size(1), work, scratch: 4 * self.state.width() + SLACK }
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, scratch: *mut u8) {
        let [q, k, v, past] = &self.inputs;
        let [decay, beta, gates] = &self.optional;
        let [heads, depth, width] = [1, 2, 3].map(|axis| self.state.size(axis));
        let [batch, head] = [task / heads, task % heads];
        let state = self.state.at::<f32, 2>([batch, head]);
        let update = scratch.cast::<f32>();
        for row in 0..depth {
            let from = past.at::<f32, 3>([batch, head, row]);
            fill!(V, state.add(row * width), width, |at| V::load(from.add(at)));
        }
        for token in 0..self.out.size(2) {
            if let Some(decay) = decay {
                let mut factor = V::zero();
                for row in 0..depth {
                    if row < decay.width() {
                        let input = *decay.at::<f32, 4>([batch, head, token, row]);
                        let gate = |gates: &Tensor, which: usize| *gates.at::<f32, 2>([which, head]);
                        let log = gates.as_ref().map_or(input, |it| gate(it, 0) * softplus(input + gate(it, 1)));
                        factor = V::float(log.exp());
                    }
                    let own = state.add(row * width);
                    fill!(V, own, width, |at| V::load(own.add(at)) * factor);
                }
            }
            let key = k.at::<f32, 3>([batch, head * k.size(1) / heads, token]);
            let mut value = v.at::<f32, 3>([batch, head, token]);
            if let Some(beta) = beta {
                let input = *beta.at::<f32, 3>([batch, head % beta.size(1), token]);
                let beta = V::float(if self.attrs.squashes_beta { 1.0 / (1.0 + (-input).exp()) } else { input });
                times_state::<V>(key, state, [depth, width], update);
                fill!(V, update, width, |at| (V::load(value.add(at)) - V::load(update.add(at))) * beta);
                value = update;
            }
            for row in 0..depth {
                let own = state.add(row * width);
                let factor = V::broadcast(key.add(row));
                fill!(V, own, width, |at| V::load(value.add(at)).mul_add(factor, V::load(own.add(at))));
            }
            let outputs = self.out.size(1);
            for output in head * outputs / heads..(head + 1) * outputs / heads {
                times_state::<V>(q.at([batch, output * q.size(1) / outputs, token]), state, [depth, width], update);
                let out = self.out.at::<f32, 3>([batch, output, token]);
                fill!(V, out, width, |at| V::load(update.add(at)) * V::float(self.attrs.scale.0));
            }
            if let Some(trail) = &self.trail {
                fill!(V, trail.at::<f32, 3>([batch, token, head]), depth * width, |at| V::load(state.add(at)));
            }
        }
    }
}

/// `out` has room for four more vectors.
#[inline(always)]
unsafe fn times_state<V: Vector>(x: *const f32, state: *const f32, [depth, width]: [usize; 2], out: *mut f32) {
    for col in (0..width).step_by(4 * V::LANES) {
        let mut sums = [V::zero(); 4];
        for row in 0..depth {
            for part in 0..4 {
                sums[part] = V::broadcast(x.add(row))
                    .mul_add(V::load(state.add(row * width + col + part * V::LANES)), sums[part]);
            }
        }
        for part in 0..4 {
            sums[part].store(out.add(col + part * V::LANES));
        }
    }
}
