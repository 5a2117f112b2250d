//! Attention's backward pass. A task has one head, and holds the scores of one panel of its queries at a time.

use std::ops::Range;

use super::{Attention, KEYS, pieces};
use crate::math::{exp_of_negative, tanh};
use crate::matmul::tile::{self, Floats, Left, Sums};
use crate::vector::{MOST_LANES, Vector, fill};
use crate::{SLACK, Size, Tensor};

pub struct AttentionGradient {
    /// Its `out` is read.
    pub forward: Attention,
    /// With contiguous rows.
    pub dy: Tensor,
    /// Of the queries, keys and values. The rows of the last two have room for whole panels.
    pub results: [Tensor; 3],
}

/// A panel's queries, or their `dy`, in the two layouts of a right factor.
#[derive(Clone, Copy)]
struct Packed {
    /// With a lane for each query.
    by_query: *mut f32,
    /// With a lane for each column.
    by_column: *mut f32,
}

impl AttentionGradient {
    /// The floats of one layout of `Packed`.
    fn panel_size(&self) -> usize {
        let lanes = 2 * self.forward.lanes;
        self.dy.width().max(self.results[0].width()).next_multiple_of(lanes) * lanes
    }

    pub(crate) fn size(&self) -> Size {
        let scores = (2 * self.results[1].size(2) + KEYS) * 2 * self.forward.lanes;
        Size {
            tasks: self.dy.size(0) * self.dy.size(1),
            work: 3 * self.forward.size().work,
            scratch: 4 * (5 * self.panel_size() + scores) + SLACK,
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, scratch: *mut u8) {
        let head = [task / self.dy.size(1), task % self.dy.size(1)];
        for all in &self.results[1..] {
            for key in 0..all.size(2) {
                fill!(V, all.at::<f32, 3>([head[0], head[1], key]), all.stride(2) as usize, |at| V::zero());
            }
        }
        for first in (0..self.dy.size(2)).step_by(2 * V::LANES) {
            self.panel::<V>(head, first..self.dy.size(2).min(first + 2 * V::LANES), scratch.cast());
        }
    }

    #[inline(always)]
    unsafe fn panel<V: Vector>(&self, [batch, head]: [usize; 2], queries: Range<usize>, room: *mut f32) {
        let Attention { inputs: [q, k, v], out: y, .. } = &self.forward;
        let [dq, dk, dv] = &self.results;
        let lanes = 2 * V::LANES;
        let part = |index: usize| room.add(index * self.panel_size());
        let [packed_q, packed_dy] = [0, 2].map(|index| Packed { by_query: part(index), by_column: part(index + 1) });
        let [sums, gradients, weights] = [part(4), part(5), part(5).add(KEYS * lanes)];
        let slopes = weights.add(k.size(2) * lanes);

        let mut totals = [0f32; 2 * MOST_LANES];
        fill!(V, room, 5 * self.panel_size(), |at| V::zero());
        for (lane, query) in queries.clone().enumerate() {
            let [q_row, dy_row, y_row] = [q, &self.dy, y].map(|all| all.at::<f32, 3>([batch, head, query]));
            for (row, width, packed) in [(q_row, q.width(), packed_q), (dy_row, v.width(), packed_dy)] {
                for col in 0..width {
                    packed.by_query.add(col * lanes + lane).write(*row.add(col));
                    packed.by_column.add((col / lanes * lanes + lane) * lanes + col % lanes).write(*row.add(col));
                }
            }
            totals[lane] = (0..v.width()).map(|col| *dy_row.add(col) * *y_row.add(col)).sum();
        }

        let seen = self.forward.reach(batch, queries.start).1.start..self.forward.reach(batch, queries.end - 1).1.end;
        let rows = |all: &Tensor, keys: &Range<usize>| Left {
            first: all.at([batch, head * all.size(1) / q.size(1), keys.start]),
            row: all.stride(2),
            step: 1,
            rows: keys.len(),
        };
        let scores = Sums::new(weights.add(seen.start * lanes), lanes);
        tile::across::<V, Floats>(rows(k, &seen), (packed_q.by_query.cast(), 0), lanes, q.width(), scores);
        for side in [0, V::LANES] {
            self.softmax::<V>([batch, head, queries.start + side], seen.clone(), weights.add(side), slopes.add(side));
        }

        for piece in pieces(seen) {
            let [weights, slopes] = [weights, slopes].map(|all| all.add(piece.start * lanes));
            let of_weights = Sums::new(gradients, lanes);
            tile::across::<V, Floats>(rows(v, &piece), (packed_dy.by_query.cast(), 0), lanes, v.width(), of_weights);
            fill!(V, gradients, piece.len() * lanes, |at| {
                let excess = V::load(gradients.add(at)) - V::load(totals.as_ptr().add(at % lanes));
                excess * V::load(weights.add(at)) * V::load(slopes.add(at))
            });
            let columns = Left { row: 1, step: k.stride(2), rows: k.width(), ..rows(k, &piece) };
            let of_queries = Sums { continues: true, ..Sums::new(sums, lanes) };
            tile::across::<V, Floats>(columns, (gradients.cast(), 0), lanes, piece.len(), of_queries);
            for (out, factors, packed) in [(dk, gradients, packed_q), (dv, weights, packed_dy)] {
                let left = Left { first: factors.cast(), row: lanes as isize, step: 1, rows: piece.len() };
                let own = Sums::new(out.at::<f32, 3>([batch, head, piece.start]), out.stride(2) as usize);
                let panels = (packed.by_column.cast_const().cast(), 4 * lanes * lanes);
                tile::across::<V, Floats>(left, panels, out.width(), queries.len(), Sums { continues: true, ..own });
            }
        }
        for (lane, query) in queries.enumerate() {
            let out = dq.at::<f32, 3>([batch, head, query]);
            (0..q.width()).for_each(|col| out.add(col).write(*sums.add(col * lanes + lane)));
        }
    }

    /// Makes weights of the products of a vector of queries, from `first` on, and writes each score's derivative.
    #[inline(always)]
    unsafe fn softmax<V: Vector>(
        &self,
        [batch, head, first]: [usize; 3],
        keys: Range<usize>,
        weights: *mut f32,
        slopes: *mut f32,
    ) {
        let Attention { scale, softcap, ref extras, .. } = self.forward;
        let query = |lane: usize| (first + lane).min(self.dy.size(2) - 1);
        let mut reaches = [[0; MOST_LANES]; 2];
        for lane in 0..V::LANES {
            let seen = self.forward.reach(batch, query(lane)).1;
            [reaches[0][lane], reaches[1][lane]] = [seen.start as i32, seen.end as i32];
        }
        let [start, end] = [V::load(reaches[0].as_ptr()), V::load(reaches[1].as_ptr())];
        let sink = extras.sinks.as_ref().map_or(f32::NEG_INFINITY, |all| all.at::<f32, 1>([head]).read());
        let hidden = V::float(f32::NEG_INFINITY);
        let mut top = V::float(sink.max(f32::MIN));
        for key in keys.clone() {
            let place = weights.add(key * 2 * V::LANES);
            let mut score = V::load(place) * V::float(scale);
            let mut slope = V::float(scale);
            if let Some(cap) = softcap {
                let squashed = tanh(score / V::float(cap));
                score = V::float(cap) * squashed;
                slope = slope * (V::float(1.0) - squashed * squashed);
            }
            if let Some(mask) = &extras.mask {
                (0..V::LANES).for_each(|lane| place.add(lane).write(*mask.at([batch, head, query(lane), key])));
                score = score + V::load(place);
            }
            let own = V::int(key as i32);
            score = own.int_less(start).select(hidden, own.int_less(end).select(score, hidden));
            top = top.at_least(score);
            score.store(place);
            slope.store(slopes.add(key * 2 * V::LANES));
        }
        let mut mass = exp_of_negative(V::float(sink) - top);
        for key in keys.clone() {
            let place = weights.add(key * 2 * V::LANES);
            let weight = exp_of_negative(V::load(place) - top);
            mass = mass + weight;
            weight.store(place);
        }
        let factor = V::float(1.0) / mass.at_least(V::float(1.0));
        for key in keys {
            let place = weights.add(key * 2 * V::LANES);
            (V::load(place) * factor).store(place);
        }
    }
}
