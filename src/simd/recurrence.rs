//! LSTM and GRU. A task takes one direction of a few rows through a span of steps.

use std::ops::Range;

use lanecast_ir::{self as ir, Cell};

use crate::math::{sigmoid, tanh};
use crate::matmul::tile::{self, Floats, Left, Sums};
use crate::vector::{MOST_LANES, Vector, fill};
use crate::{SLACK, Size, Tensor};

/// The rows that share one reading of the weights.
const ROWS: usize = 8;

/// In the shapes of `Op::Recurrence`, with contiguous rows.
pub struct Recurrence {
    pub attrs: ir::Recurrence,
    pub projected: Tensor,
    /// As `[directions, panels, hidden, lanes]`.
    pub panels: Tensor,
    pub bias: Tensor,
    pub lengths: Tensor,
    /// They are updated in place.
    pub states: Tensor,
    pub out: Tensor,
    /// Counted in each direction's own order.
    pub steps: Range<usize>,
}

impl Recurrence {
    fn blocks(&self) -> usize {
        self.out.size(2).div_ceil(ROWS)
    }

    fn pitch(&self) -> usize {
        self.bias.width().next_multiple_of(8 * MOST_LANES)
    }

    /// Of one task in one step.
    pub fn step_work(&self) -> u64 {
        (self.out.size(2).min(ROWS) as u64 + 4) * (self.out.width() as u64 + 64) * self.bias.width() as u64
    }

    pub(crate) fn size(&self) -> Size {
        let tasks = self.out.size(1) * self.blocks();
        Size {
            tasks,
            work: tasks as u64 * self.steps.len() as u64 * self.step_work(),
            scratch: 4 * ROWS * self.pitch() + SLACK,
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, scratch: *mut u8) {
        let [direction, block] = [task / self.blocks(), task % self.blocks()];
        let rows = block * ROWS..self.out.size(2).min((block + 1) * ROWS);
        let hidden = self.out.width();
        let first = self.states.at([0, direction, rows.start]);
        let left = Left { first, row: self.states.stride(2), step: 1, rows: rows.len() };
        let panels = (self.panels.at::<f32, 1>([direction]).cast_const().cast(), 4 * self.panels.stride(1) as usize);
        let sums = Sums::new(scratch, self.pitch());
        let bias = self.bias.at::<f32, 1>([direction]);
        for count in self.steps.clone() {
            let step = if self.attrs.is_backwards(direction) { self.out.size(0) - 1 - count } else { count };
            tile::across::<V, Floats>(left, panels, self.bias.width(), hidden, sums);
            for row in rows.clone() {
                let y = self.out.at::<f32, 3>([step, direction, row]);
                if step as i64 >= (*self.lengths.at::<i32, 1>([row])).into() {
                    fill!(V, y, hidden, |at| V::zero());
                    continue;
                }
                let x = self.projected.at::<f32, 3>([step, row, direction]);
                let sums = sums.first.add((row - rows.start) * sums.pitch);
                let h = self.states.at::<f32, 3>([0, direction, row]);
                macro_rules! recalled {
                    ($gate:literal, $at:ident) => {
                        V::load(sums.add($gate * hidden + $at)) + V::load(bias.add($gate * hidden + $at))
                    };
                }
                macro_rules! gate {
                    ($gate:literal, $at:ident) => {
                        V::load(x.add($gate * hidden + $at)) + recalled!($gate, $at)
                    };
                }
                match self.attrs.cell {
                    Cell::Lstm => {
                        let c = self.states.at::<f32, 3>([1, direction, row]);
                        fill!(V, c, hidden, |at| sigmoid(gate!(2, at)) * V::load(c.add(at))
                            + sigmoid(gate!(0, at)) * tanh(gate!(3, at)));
                        fill!(V, h, hidden, |at| sigmoid(gate!(1, at)) * tanh(V::load(c.add(at))));
                    }
                    Cell::Gru => fill!(V, h, hidden, |at| {
                        let keep = sigmoid(gate!(0, at));
                        let new = tanh(V::load(x.add(2 * hidden + at)) + sigmoid(gate!(1, at)) * recalled!(2, at));
                        (V::float(1.0) - keep) * new + keep * V::load(h.add(at))
                    }),
                }
                fill!(V, y, hidden, |at| V::load(h.add(at)));
            }
        }
    }
}
