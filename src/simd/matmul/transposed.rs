//! The product with a weight that is not transposed, which gives the gradient of a matmul's input.
//!
//! A weight is stored with a lane for each row, so here it is the left factor: it is decoded a block at a time, with
//! its rows along the depth. The vectors are the right factor, in panels, and the sums are transposed as they are stored.

use std::ops::Range;

use lanecast_io::encoding::{Encoding, UNIT};

use super::tile::{self, Floats, Left, Sums};
use super::{DEPTH, Layout, Right, blocks};
use crate::vector::Vector;
use crate::{SLACK, Size, Tensor};

/// The columns of a task, and its vectors at most.
const COLS: usize = 2 * UNIT;
const VECTORS: usize = 256;

/// Between the decoded columns. A power of two would put them all in the same few sets of the cache.
const PITCH: usize = DEPTH + 16;

/// Puts a matrix of floats into panels, with a lane for each row.
pub struct Pack {
    /// With contiguous rows.
    pub x: Tensor,
    /// It has room for whole panels.
    pub out: *mut f32,
    pub lanes: usize,
}

impl Pack {
    pub(crate) fn size(&self) -> Size {
        Size { tasks: self.x.size(0).div_ceil(2 * self.lanes), work: 32 * self.x.count() as u64, scratch: 0 }
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, _: *mut u8) {
        let [rows, width] = [self.x.size(0), self.x.width()];
        let lanes = 2 * V::LANES;
        let panel = self.out.add(task * lanes * width);
        for first in (0..width).step_by(64) {
            for lane in 0..lanes {
                let row = self.x.at::<f32, 1>([(task * lanes + lane).min(rows - 1)]);
                (first..width.min(first + 64)).for_each(|col| panel.add(col * lanes + lane).write(*row.add(col)));
            }
        }
    }
}

pub struct TransposedMatMul {
    /// What `Pack` has made of the vectors.
    pub panels: *const f32,
    /// As a `MatMul` would read it, and its rows.
    pub weight: Right,
    pub depth: usize,
    /// `[vectors, cols]`, with contiguous rows.
    pub out: Tensor,
}

impl TransposedMatMul {
    pub(crate) fn size(&self) -> Size {
        let [vectors, cols] = [self.out.size(0), self.out.width()];
        Size {
            tasks: vectors.div_ceil(VECTORS) * cols.div_ceil(COLS),
            work: (vectors as u64 + 16) * cols as u64 * self.depth as u64,
            scratch: 4 * (COLS * (PITCH + VECTORS) + cols) + SLACK,
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, scratch: *mut u8) {
        let lanes = 2 * V::LANES;
        let across = self.out.width().div_ceil(COLS);
        let part = |index: usize, size: usize, all: usize| index * size..all.min((index + 1) * size);
        let cols = part(task % across, COLS, self.out.width());
        let vectors = part(task / across, VECTORS, self.out.size(0));
        let decoded = scratch.cast::<f32>();
        let sums = decoded.add(COLS * PITCH);
        for rows in (0..self.depth.div_ceil(DEPTH)).map(|index| part(index, DEPTH, self.depth)) {
            self.decode::<V>(rows.clone(), cols.clone(), decoded, sums.add(COLS * VECTORS));
            let left = Left { first: decoded.cast(), row: PITCH as isize, step: 1, rows: cols.len() };
            let panels = self.panels.add(vectors.start * self.depth + rows.start * lanes).cast();
            let sums = Sums { continues: rows.start > 0, ..Sums::new(sums, VECTORS) };
            tile::across::<V, Floats>(left, (panels, 4 * lanes * self.depth), vectors.len(), rows.len(), sums);
        }
        for (index, vector) in vectors.enumerate() {
            let out = self.out.at::<f32, 2>([vector, cols.start]);
            (0..cols.len()).for_each(|col| out.add(col).write(*sums.add(col * VECTORS + index)));
        }
    }

    /// Into a run of floats for each column. `room` holds a row.
    #[inline(always)]
    unsafe fn decode<V: Vector>(&self, rows: Range<usize>, cols: Range<usize>, out: *mut f32, room: *mut f32) {
        let width = self.out.width();
        match self.weight {
            Right::Panels(first, layout) => {
                for row in rows.clone().step_by(V::LANES) {
                    let start = row / (2 * V::LANES) * 2 * V::LANES * width + row % (2 * V::LANES);
                    for col in cols.clone() {
                        let at = start + col * 2 * V::LANES;
                        let vector = match layout {
                            Layout::Halves => V::load_halves(first.cast::<u16>().add(at)),
                            Layout::BrainFloats => V::load_shorts(first.cast::<u16>().add(at)).shl(16),
                            _ => V::load(first.cast::<f32>().add(at)),
                        };
                        vector.store(out.add((col - cols.start) * PITCH + row - rows.start));
                    }
                }
            }
            Right::Strips(first, ref strips) => {
                for row in rows.clone().step_by(V::LANES) {
                    let strip = (first.add(row / V::LANES * strips.bytes()), strips);
                    let units = cols.start / UNIT..cols.end / UNIT;
                    blocks::decode::<V>(strip, units, (out.add(row - rows.start).cast(), PITCH));
                }
            }
            Right::Encoded(first, encoding) => {
                // Only blocks can be decoded apart from the rest of their row.
                let block = if let Encoding::Blocks(format) = encoding { format.weights } else { width };
                let around = cols.start / block * block..cols.end.next_multiple_of(block);
                for row in rows.clone() {
                    let start = first.add(row * encoding.row_bytes(width) + encoding.row_bytes(around.start));
                    let bytes = std::slice::from_raw_parts(start, encoding.row_bytes(around.len()));
                    encoding.decode_row(bytes, std::slice::from_raw_parts_mut(room, around.len()));
                    for col in cols.clone() {
                        out.add((col - cols.start) * PITCH + row - rows.start).write(*room.add(col - around.start));
                    }
                }
            }
            Right::Strided(..) | Right::Taps { .. } => {}
        }
    }
}
