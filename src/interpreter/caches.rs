//! The interpreter's KV caches, in f32 and with room to grow.

use std::collections::HashMap;

use lanecast_ir::TOKEN_AXIS;
use ndarray::{Axis, Slice};

use super::Floats;

const TOKENS: Axis = Axis(TOKEN_AXIS);

#[derive(Default)]
pub struct Caches(HashMap<usize, Floats>);

impl Caches {
    /// Cut to `shape`. Positions that were never written are zero, as on a GPU.
    pub fn copy(&self, index: usize, shape: &[usize]) -> Floats {
        let mut copy = Floats::zeros(shape);
        if let Some(kept) = self.0.get(&index) {
            let common = Slice::from(..shape[TOKEN_AXIS].min(kept.len_of(TOKENS)));
            copy.slice_axis_mut(TOKENS, common).assign(&kept.slice_axis(TOKENS, common));
        }
        copy
    }

    pub fn replace(&mut self, index: usize, all: Floats) {
        self.0.insert(index, all);
    }

    /// Writes `x` after `past` tokens, and returns them all without a copy.
    pub fn append(&mut self, index: usize, past: usize, x: &Floats) -> Option<Floats> {
        let end = past + x.len_of(TOKENS);
        if self.0.get(&index).is_none_or(|kept| kept.len_of(TOKENS) < end) {
            let mut shape = x.shape().to_vec();
            shape[TOKEN_AXIS] = end + (end / 8).max(64);
            self.replace(index, self.copy(index, &shape));
        }
        let kept = self.0.get_mut(&index)?;
        kept.slice_axis_mut(TOKENS, (past..end).into()).assign(x);
        Some(kept.clone().slice_axis_move(TOKENS, (..end).into()))
    }
}
