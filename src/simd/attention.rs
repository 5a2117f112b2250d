//! Flash attention: the keys are taken a piece at a time, and the matrix of scores is never whole.

mod gradient;

use std::ops::Range;

pub use gradient::AttentionGradient;
use lanecast_ir::Extras;

use crate::math::{exp_of_negative, tanh};
use crate::matmul::FEW_TOKENS;
use crate::matmul::tile::{self, Floats, Left, Sums};
use crate::rows::peak;
use crate::vector::{MOST_LANES, Vector, fill, total};
use crate::{SLACK, Size, Tensor};

/// A piece starts at a multiple of this, so that a query's result does not depend on the queries that it is with.
const KEYS: usize = 96;

/// As `AttentionForm`, with its sizes known.
pub struct Attention {
    /// The queries, keys and values: floats, with contiguous rows.
    pub inputs: [Tensor; 3],
    /// Each as floats or I32s, and broadcast to its whole shape.
    pub extras: Extras<Tensor>,
    pub scale: f32,
    pub softcap: Option<f32>,
    pub offset: i64,
    pub before: Option<usize>,
    pub after: Option<usize>,
    pub is_chunked: bool,
    /// With any strides but the last.
    pub out: Tensor,
    pub lanes: usize,
}

/// One head of one sequence.
#[derive(Clone, Copy)]
struct Head {
    batch: usize,
    head: usize,
    /// Its first key and its first value.
    keys: *const f32,
    values: *const f32,
    sink: f32,
    slope: Option<f32>,
}

/// The pieces of some keys.
#[inline(always)]
fn pieces(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let all = keys.start / KEYS..if keys.is_empty() { 0 } else { keys.end.div_ceil(KEYS) };
    all.map(move |piece| keys.start.max(piece * KEYS)..keys.end.min((piece + 1) * KEYS))
}

impl Attention {
    fn queries_per_task(&self) -> usize {
        if self.out.size(2) <= FEW_TOKENS { 1 } else { 2 * self.lanes }
    }

    fn blocks(&self) -> usize {
        self.out.size(2).div_ceil(self.queries_per_task())
    }

    pub(crate) fn size(&self) -> Size {
        let [q, k, v] = &self.inputs;
        let widths = q.width() + v.width();
        let heads = q.size(0) * q.size(1);
        let cost = if self.queries_per_task() == 1 { 8 } else { 1 };
        let work = heads as u64 * q.size(2) as u64 * (k.size(2) as u64 + 8) * (widths as u64 + 64) * cost;
        Size { tasks: heads * self.blocks(), work, scratch: 4 * (widths + KEYS) * 2 * self.lanes + SLACK }
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, scratch: *mut u8) {
        let [q, k, v] = &self.inputs;
        // The last queries see the most keys, so they go first.
        let block = self.blocks() - 1 - task % self.blocks();
        let [batch, head] = [task / self.blocks() / q.size(1), task / self.blocks() % q.size(1)];
        let shared = [batch, head / (q.size(1) / k.size(1))];
        let by_head = |all: &Option<Tensor>| all.as_ref().map(|all| all.at::<f32, 1>([head]).read());
        let sink = by_head(&self.extras.sinks).unwrap_or(f32::NEG_INFINITY);
        let head =
            Head { batch, head, keys: k.at(shared), values: v.at(shared), sink, slope: by_head(&self.extras.slopes) };
        match self.queries_per_task() {
            1 => self.one::<V>(head, block, scratch.cast()),
            most => self.many::<V>(head, block * most..q.size(2).min((block + 1) * most), scratch.cast()),
        }
    }

    /// A query's position, and the keys that it sees.
    #[inline(always)]
    unsafe fn reach(&self, batch: usize, query: usize) -> (i64, Range<usize>) {
        let keys = self.inputs[1].size(2) as i64;
        let (position, valid) = match &self.extras.rows {
            Some(rows) => {
                let [offset, valid] = [0, 1].map(|which| i64::from(rows.at::<i32, 2>([batch, which]).read()));
                ((query as i64 + offset).min(valid - 1), valid)
            }
            None => (query as i64 + self.offset, keys),
        };
        let end = self.after.map_or(valid, |after| valid.min(position + after as i64 + 1)).min(keys).max(0);
        let reach =
            self.before.map(|before| if self.is_chunked { position % (before as i64 + 1) } else { before as i64 });
        let start = reach.map_or(0, |before| position - before).min(end).max(0);
        (position, start as usize..end as usize)
    }

    /// A score as it is before the mask. `distance` is from its query to its key, as I32s.
    #[inline(always)]
    fn adjusted<V: Vector>(&self, head: Head, product: V, distance: V) -> V {
        let mut score = product * V::float(self.scale);
        if let Some(cap) = self.softcap {
            score = V::float(cap) * tanh(score / V::float(cap));
        }
        match head.slope {
            Some(slope) => score - V::float(slope) * distance.to_float().abs(),
            None => score,
        }
    }

    /// One query, with the lanes along the width and then along the keys.
    #[inline(always)]
    unsafe fn one<V: Vector>(&self, head: Head, query: usize, scores: *mut f32) {
        let [q, k, v] = &self.inputs;
        let [width, value_width] = [q.width(), v.width()];
        let q = q.at::<f32, 3>([head.batch, head.head, query]);
        let sums = scores.add(KEYS);
        let (position, seen) = self.reach(head.batch, query);
        let mut top = head.sink.max(f32::MIN);
        let mut mass = f32::from(head.sink > f32::NEG_INFINITY);
        fill!(V, sums, value_width.next_multiple_of(4 * V::LANES), |at| V::zero());
        for piece in pieces(seen) {
            let count = piece.len();
            for index in (0..count).step_by(4) {
                let mut products = [V::zero(); 4];
                let keys = [0, 1, 2, 3].map(|own| (piece.start + index + own).min(piece.end - 1) as isize);
                let keys = keys.map(|key| head.keys.offset(key * k.stride(2)));
                let mut at = 0;
                while at + V::LANES <= width {
                    for own in 0..4 {
                        products[own] = V::load(q.add(at)).mul_add(V::load(keys[own].add(at)), products[own]);
                    }
                    at += V::LANES;
                }
                for own in 0..4 {
                    if at < width {
                        let last = (V::load(q.add(at)) * V::load(keys[own].add(at))) & V::first(width - at);
                        products[own] = products[own] + last;
                    }
                    scores.add(index + own).write(products[own].sum());
                }
            }
            for at in (0..count).step_by(V::LANES) {
                let distance = V::iota().int_add(V::int(((piece.start + at) as i64 - position) as i32));
                self.adjusted(head, V::load(scores.add(at)), distance).store(scores.add(at));
            }
            if let Some(mask) = &self.extras.mask {
                let first = mask.at::<f32, 4>([head.batch, head.head, query, piece.start]);
                (0..count).for_each(|at| *scores.add(at) += *first.offset(at as isize * mask.stride(3)));
            }
            let before = top;
            top = peak::<V>(scores, count, before);
            let kept = exp_of_negative(V::float(before - top));
            for at in (0..count).step_by(V::LANES) {
                exp_of_negative(V::load(scores.add(at)) - V::float(top)).store(scores.add(at));
            }
            mass = mass * kept.greatest() + total!(V, count, |at| V::load(scores.add(at))) as f32;
            for col in (0..value_width).step_by(4 * V::LANES) {
                let mut own = [V::zero(); 4];
                for part in 0..4 {
                    own[part] = V::load(sums.add(col + part * V::LANES)) * kept;
                }
                for index in 0..count {
                    let value = head.values.offset((piece.start + index) as isize * v.stride(2)).add(col);
                    for part in 0..4 {
                        own[part] =
                            V::broadcast(scores.add(index)).mul_add(V::load(value.add(part * V::LANES)), own[part]);
                    }
                }
                for part in 0..4 {
                    own[part].store(sums.add(col + part * V::LANES));
                }
            }
        }
        let factor = V::float(if mass == 0.0 { 0.0 } else { mass.recip() });
        fill!(V, self.out.at::<f32, 3>([head.batch, head.head, query]), value_width, |at| V::load(sums.add(at))
            * factor);
    }

    /// A panel of queries, with a lane for each. Keys and values are the left factors, so they need no packing.
    #[inline(always)]
    unsafe fn many<V: Vector>(&self, head: Head, queries: Range<usize>, panel: *mut f32) {
        let [q, k, v] = &self.inputs;
        let lanes = 2 * V::LANES;
        let scores = panel.add(q.width() * lanes);
        let sums = scores.add(KEYS * lanes);
        // For each lane: its position, its first key, and the one after its last.
        let mut reaches = [[0; 2 * MOST_LANES]; 3];
        let mut masks = [std::ptr::null::<f32>(); 2 * MOST_LANES];
        let mut by_any = self.reach(head.batch, queries.start).1;
        let mut by_all = 0..usize::MAX;
        for lane in 0..lanes {
            let query = (queries.start + lane).min(queries.end - 1);
            let row = q.at::<f32, 3>([head.batch, head.head, query]);
            (0..q.width()).for_each(|col| panel.add(col * lanes + lane).write(*row.add(col)));
            let (position, seen) = self.reach(head.batch, query);
            [reaches[0][lane], reaches[1][lane], reaches[2][lane]] =
                [position as i32, seen.start as i32, seen.end as i32];
            by_any = by_any.start.min(seen.start)..by_any.end.max(seen.end);
            by_all = by_all.start.max(seen.start)..by_all.end.min(seen.end);
            if let Some(mask) = &self.extras.mask {
                masks[lane] = mask.at([head.batch, head.head, query]);
            }
        }
        let mut tops = [V::float(head.sink.max(f32::MIN)); 2];
        let mut masses = [V::float(f32::from(head.sink > f32::NEG_INFINITY)); 2];
        fill!(V, sums, v.width() * lanes, |at| V::zero());
        for piece in pieces(by_any) {
            let first = head.keys.offset(piece.start as isize * k.stride(2)).cast();
            let keys = Left { first, row: k.stride(2), step: 1, rows: piece.len() };
            let all = Sums::new(scores, lanes);
            tile::across::<V, Floats>(keys, (panel.cast(), 0), lanes, q.width(), all);
            for side in 0..2 {
                let lane = side * V::LANES;
                let [position, start, end] = [0, 1, 2].map(|which| reaches[which].as_ptr().add(lane));
                let mut top = tops[side];
                for key in piece.clone() {
                    let place = scores.add((key - piece.start) * lanes + lane);
                    let own = V::int(key as i32);
                    let mut score = self.adjusted(head, V::load(place), own.int_sub(V::load(position)));
                    if let Some(mask) = &self.extras.mask {
                        let offset = key as isize * mask.stride(3);
                        if mask.stride(2) == 0 {
                            score = score + V::broadcast(masks[0].offset(offset));
                        } else {
                            (0..V::LANES).for_each(|at| place.add(at).write(*masks[lane + at].offset(offset)));
                            score = score + V::load(place);
                        }
                    }
                    if !by_all.contains(&key) {
                        let hidden = V::float(f32::NEG_INFINITY);
                        score = own
                            .int_less(V::load(start))
                            .select(hidden, own.int_less(V::load(end)).select(score, hidden));
                    }
                    top = top.at_least(score);
                    score.store(place);
                }
                let kept = exp_of_negative(tops[side] - top);
                let mut mass = V::zero();
                for index in 0..piece.len() {
                    let place = scores.add(index * lanes + lane);
                    let weight = exp_of_negative(V::load(place) - top);
                    mass = mass + weight;
                    weight.store(place);
                }
                tops[side] = top;
                masses[side] = masses[side].mul_add(kept, mass);
                for col in 0..v.width() {
                    let place = sums.add(col * lanes + lane);
                    (V::load(place) * kept).store(place);
                }
            }
            let first = head.values.offset(piece.start as isize * v.stride(2)).cast();
            let values = Left { first, row: 1, step: v.stride(2), rows: v.width() };
            let all = Sums { continues: true, ..Sums::new(sums, lanes) };
            tile::across::<V, Floats>(values, (scores.cast(), 0), lanes, piece.len(), all);
        }
        for side in 0..2 {
            masses[side]
                .equal(V::zero())
                .select(V::zero(), V::float(1.0) / masses[side])
                .store(scores.add(side * V::LANES));
        }
        for (lane, query) in queries.enumerate() {
            let out = self.out.at::<f32, 3>([head.batch, head.head, query]);
            let factor = *scores.add(lane);
            (0..v.width()).for_each(|col| out.add(col).write(*sums.add(col * lanes + lane) * factor));
        }
    }
}
