//! Every matmul, and convolutions as matmuls.
//!
//! The right factor is read in *panels* of two vectors' columns, in which each step of the depth is contiguous. A tile
//! keeps a few rows of one panel's sums in registers, and broadcasts the left factor's elements from where they lie.
//! Weights are stored as panels; any other right factor is packed a piece at a time, as in
//! [BLIS](https://www.cs.utexas.edu/~flame/pubs/blis3_ipdps14.pdf).
//!
//! Each sum is taken in the order of the depth, so a row's result does not depend on the rows that it is with.

mod activations;
mod blocks;
mod panels;
mod rectifier;
mod strips;
pub(crate) mod tile;
mod transposed;

use std::ops::Range;

pub use activations::{Narrow, Round};
use lanecast_io::encoding::Encoding;
pub use panels::{Layout, Panels};
pub use rectifier::Rectifier;
pub use strips::Strips;
use tile::{BrainFloats, Bytes, Floats, Halves, Left, Pairs, Sums};
pub use transposed::{Pack, TransposedMatMul};

use crate::vector::{Vector, fill, kernel, total};
use crate::{Program, SLACK, Size};

/// Up to this many rows are multiplied with a weight as it is read. More are worth decoding it first.
pub const FEW_TOKENS: usize = 8;

/// The words of the depth that are packed at once. That much of a panel stays in the first level of the cache.
const DEPTH: usize = 256;

/// What a word of the left factor is.
#[derive(Clone, Copy, PartialEq)]
pub enum Product {
    Floats,
    /// Two signed numbers of 16 bits.
    Pairs,
    /// Four signed bytes, times four unsigned ones.
    Bytes,
}

pub enum Right {
    /// Words, by the strides of the depth and of the columns.
    Strided(*const u32, [isize; 2]),
    /// For each step of the depth, a run of words: all the taps of one channel, and then those of the next.
    Taps { first: *const u32, channel: usize, taps: Vec<usize> },
    /// From a byte of a weight's panels.
    Panels(*const u8, Layout),
    /// The left factor is what `Round` has made.
    Strips(*const u8, Strips),
    /// A row of a file for each column.
    Encoded(*const u8, Encoding),
}

/// An axis along which the whole matmul is repeated, with the strides of each tensor in words.
#[derive(Clone, Copy, Default)]
pub struct Batch {
    pub size: usize,
    pub left: isize,
    pub right: isize,
    pub out: usize,
    pub bias: usize,
}

#[derive(Clone, Copy)]
pub enum Bias {
    None,
    ByRow(*const u32),
    ByColumn(*const f32),
    /// The sum of each column, with which the two words that `Narrow` puts after a row undo its shifts.
    Shifts(*const i32),
}

/// Where the columns go. They are counted through three axes of `pitches`, and those past `sizes` are dropped.
#[derive(Clone, Copy)]
pub struct Grid {
    pub sizes: [usize; 3],
    pub pitches: [usize; 2],
    pub strides: [usize; 3],
}

impl Grid {
    pub fn row(cols: usize) -> Self {
        Self { sizes: [1, 1, cols], pitches: [cols; 2], strides: [0, 0, 1] }
    }

    fn cols(&self) -> usize {
        (self.sizes[0] - 1) * self.pitches[0] + (self.sizes[1] - 1) * self.pitches[1] + self.sizes[2]
    }
}

pub enum Epilogue {
    None,
    Rectifier(Rectifier),
    Program(Box<Program>),
}

pub struct MatMul {
    pub product: Product,
    pub rows: usize,
    /// In words, or in columns of a weight that has blocks.
    pub depth: usize,
    /// With the strides of the rows and of the depth.
    pub left: (*const u32, [isize; 2]),
    pub right: Right,
    pub batch: Vec<Batch>,
    pub bias: Bias,
    /// With the stride of its rows.
    pub out: (*mut u32, usize),
    pub grid: Grid,
    /// Of the tensor that starts at `out`, if the grid's last stride is one.
    pub epilogue: Epilogue,
    /// Whether the rows are of steps of up to `FEW_TOKENS`.
    pub is_few: bool,
    /// The rows and columns of a task. `divide` sets them.
    pub block: [usize; 2],
}

impl MatMul {
    /// Chooses the largest tasks that fit the cache and leave several to each thread.
    pub fn divide(mut self, lanes: usize, threads: usize) -> Self {
        const MOST_SUMS: usize = 1 << 15;
        const MOST_WORK: usize = 1 << 26;
        let cols = self.grid.cols();
        let repeats = self.repeats();
        let even = |all: usize, most: usize, unit: usize| all.div_ceil(all.div_ceil(most)).next_multiple_of(unit);
        // Few rows wait for the weights, which are fetched ahead only within a task.
        let each = if self.rows <= FEW_TOKENS { 2 } else { 4 };
        let wanted = if threads > 1 { (each * threads).div_ceil(repeats) } else { 1 };
        // A single row takes four panels at once.
        let unit = 2 * lanes * if self.rows == 1 && matches!(self.right, Right::Panels(..)) { 4 } else { 1 };
        let mut rows = even(self.rows, 264, 24).min(self.rows);
        let across = |rows: usize| wanted.div_ceil(self.rows.div_ceil(rows));
        // A task reads all of its rows and of its columns, so it should not be narrow.
        while rows > 72 && across(rows) > 1 && 2 * rows > cols / across(rows) {
            rows = even(self.rows, rows / 2, 8);
        }
        let most = (MOST_SUMS.min(MOST_WORK / self.depth.max(1)) / rows).min(4096).min(cols.div_ceil(across(rows)));
        let mut width = even(cols, (most / unit).max(1) * unit, unit);
        if matches!(self.right, Right::Encoded(..)) {
            width = unit;
        }
        self.block = [rows, width];
        self
    }

    fn repeats(&self) -> usize {
        self.batch.iter().map(|axis| axis.size).product()
    }

    fn blocks(&self) -> [usize; 2] {
        [self.rows.div_ceil(self.block[0]), self.grid.cols().div_ceil(self.block[1])]
    }

    /// A tile may have rows past the last.
    fn bytes_of_sums(&self) -> usize {
        4 * (self.block[0] + FEW_TOKENS) * self.block[1]
    }

    pub(crate) fn size(&self) -> Size {
        let [rows, cols] = self.blocks();
        let packed = match self.right {
            Right::Encoded(..) => 4 * self.depth * (self.block[1] + 1),
            _ => 1 << 16,
        };
        // With few rows, reading the right factor is the work.
        let work = [self.repeats(), self.rows + 8, self.depth + 16, self.grid.cols()].map(|size| size as u64);
        let work = work.into_iter().fold(1, u64::saturating_mul);
        let epilogue = if let Epilogue::Program(program) = &self.epilogue { program.size().scratch } else { 0 };
        Size { tasks: self.repeats() * rows * cols, work, scratch: self.bytes_of_sums() + packed.max(epilogue) + SLACK }
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, scratch: *mut u8) {
        let [row_blocks, col_blocks] = self.blocks();
        let part = |index: usize, size: usize, all: usize| index * size..all.min((index + 1) * size);
        let rows = part(task % row_blocks, self.block[0], self.rows);
        let cols = part(task / row_blocks % col_blocks, self.block[1], self.grid.cols());
        let mut at = Batch::default();
        let mut index = task / row_blocks / col_blocks;
        for axis in self.batch.iter().rev() {
            let own = index % axis.size;
            index /= axis.size;
            at.left += own as isize * axis.left;
            at.right += own as isize * axis.right;
            at.out += own * axis.out;
            at.bias += own * axis.bias;
        }
        let (first, [row, step]) = self.left;
        let left = Left { first: first.offset(at.left + rows.start as isize * row), row, step, rows: rows.len() };
        let sums = Sums::new(scratch, self.block[1]);
        let room = scratch.add(self.bytes_of_sums());
        match self.right {
            Right::Strips(first, strips) => {
                let first = first.add(cols.start / V::LANES * strips.bytes());
                match self.is_few && self.product == Product::Pairs {
                    true => blocks::few::<V>(left, (first, &strips), cols.len(), sums),
                    false => blocks::many::<V>(self.product, left, (first, &strips), cols.len(), sums, room.cast()),
                }
            }
            Right::Encoded(first, encoding) => self.by_encoded::<V>(left, (first, encoding), &cols, sums, room.cast()),
            Right::Panels(first, layout) if left.rows <= FEW_TOKENS => {
                let panel = layout.panel_bytes(self.depth, V::LANES);
                let first = (first.add(cols.start / (2 * V::LANES) * panel), panel);
                match layout {
                    Layout::Halves => tile::across::<V, Halves>(left, first, cols.len(), self.depth, sums),
                    Layout::BrainFloats => tile::across::<V, BrainFloats>(left, first, cols.len(), self.depth, sums),
                    _ => self.multiply::<V>(left, first, cols.len(), self.depth, sums),
                }
            }
            _ => {
                for start in (0..self.depth.max(1)).step_by(DEPTH) {
                    let depth = start..self.depth.min(start + DEPTH);
                    let left = Left { first: left.first.offset(start as isize * step), ..left };
                    for col in cols.clone().step_by(2 * V::LANES) {
                        let own = col..cols.end.min(col + 2 * V::LANES);
                        let panel = self.panel::<V>(at.right, depth.clone(), own.clone(), room.cast());
                        let ahead = match self.right {
                            Right::Panels(_, Layout::Halves | Layout::BrainFloats) => sums.ahead,
                            Right::Panels(_, layout) => {
                                panel.wrapping_add(layout.panel_bytes(self.depth, V::LANES)).cast()
                            }
                            _ => sums.ahead,
                        };
                        let sums =
                            Sums { first: sums.first.add(col - cols.start), continues: start > 0, ahead, ..sums };
                        self.multiply::<V>(left, (panel, 0), own.len(), depth.len(), sums);
                    }
                }
            }
        }
        self.finish::<V>(at, rows, cols, sums, room);
    }

    #[inline(always)]
    unsafe fn multiply<V: Vector>(
        &self,
        left: Left,
        panels: (*const u8, usize),
        cols: usize,
        depth: usize,
        sums: Sums,
    ) {
        match self.product {
            Product::Floats => tile::across::<V, Floats>(left, panels, cols, depth, sums),
            Product::Pairs => tile::across::<V, Pairs>(left, panels, cols, depth, sums),
            Product::Bytes => tile::across::<V, Bytes>(left, panels, cols, depth, sums),
        }
    }

    /// Part of one panel, as words. It is packed in `room` unless it is so already.
    #[inline(always)]
    unsafe fn panel<V: Vector>(
        &self,
        offset: isize,
        depth: Range<usize>,
        cols: Range<usize>,
        room: *mut u32,
    ) -> *const u8 {
        let width = 2 * V::LANES;
        // The columns past the last are zero, and so not subnormal.
        let masks = [V::first(cols.len()), V::first(cols.len().saturating_sub(V::LANES))];
        macro_rules! copy {
            ($step:expr, $from:expr) => {
                V::prefetch($from.wrapping_add(width + V::LANES), width);
                for half in 0..2 {
                    (V::load($from.add(half * V::LANES)) & masks[half])
                        .store(room.add($step * width + half * V::LANES));
                }
            };
        }
        match self.right {
            Right::Strided(first, [step, col]) => {
                let first = first.offset(offset + depth.start as isize * step + cols.start as isize * col);
                for index in 0..depth.len() {
                    let from = first.offset(index as isize * step);
                    if col == 1 {
                        copy!(index, from);
                    } else {
                        let to = room.add(index * width);
                        V::zero().store(to);
                        V::zero().store(to.add(V::LANES));
                        (0..cols.len()).for_each(|at| to.add(at).write(from.offset(at as isize * col).read()));
                    }
                }
            }
            Right::Taps { first, channel, ref taps } => {
                let mut from = first.offset(offset).add(depth.start / taps.len() * channel + cols.start);
                let mut tap = depth.start % taps.len();
                for index in 0..depth.len() {
                    copy!(index, from.add(*taps.get_unchecked(tap)));
                    tap += 1;
                    if tap == taps.len() {
                        tap = 0;
                        from = from.wrapping_add(channel);
                    }
                }
            }
            Right::Panels(first, layout) => {
                let first = first.add(cols.start / width * layout.panel_bytes(self.depth, V::LANES));
                let first = first.add(layout.panel_bytes(depth.start, V::LANES));
                let shorts = first.cast::<u16>();
                let all = (0..depth.len() * width).step_by(V::LANES);
                match layout {
                    Layout::Halves => {
                        for at in all {
                            V::load_halves(shorts.add(at)).store(room.add(at));
                        }
                    }
                    Layout::BrainFloats => {
                        for at in all {
                            V::load_shorts(shorts.add(at)).shl(16).store(room.add(at));
                        }
                    }
                    _ => return first,
                }
            }
            Right::Strips(..) | Right::Encoded(..) => {}
        }
        room.cast()
    }

    /// The formats that have no kernel of their own. A task has one panel.
    #[inline(always)]
    unsafe fn by_encoded<V: Vector>(
        &self,
        left: Left,
        (first, encoding): (*const u8, Encoding),
        cols: &Range<usize>,
        sums: Sums,
        panel: *mut f32,
    ) {
        let width = 2 * V::LANES;
        let depth = self.depth;
        let bytes = encoding.row_bytes(depth);
        let weights = panel.add(depth * width);
        for index in 0..if self.is_few { cols.len() } else { width } {
            let row = first.add((cols.start + index).min(cols.end - 1) * bytes);
            encoding.decode_row(std::slice::from_raw_parts(row, bytes), std::slice::from_raw_parts_mut(weights, depth));
            if self.is_few {
                for token in 0..left.rows {
                    let x = left.first.offset(token as isize * left.row);
                    let sum = total!(V, depth, |at| V::load(x.add(at)) * V::load(weights.add(at)));
                    sums.first.cast::<f32>().add(token * sums.pitch + index).write(sum as f32);
                }
            } else {
                (0..depth).for_each(|at| panel.add(at * width + index).write(weights.add(at).read()));
            }
        }
        if !self.is_few {
            tile::across::<V, Floats>(left, (panel.cast(), 0), cols.len(), depth, sums);
        }
    }

    /// Adds the bias to a task's sums, stores them, and applies the epilogue while they are in the cache.
    #[inline(always)]
    unsafe fn finish<V: Vector>(&self, at: Batch, rows: Range<usize>, cols: Range<usize>, sums: Sums, room: *mut u8) {
        let Grid { sizes, pitches, strides } = self.grid;
        let (out, pitch) = self.out;
        let mut written = 0..0;
        let mut col = cols.start;
        while col < cols.end {
            let [plane, line, start] = [col / pitches[0], col % pitches[0] / pitches[1], col % pitches[1]];
            let count = sizes[2].saturating_sub(start).min(cols.end - col);
            if line < sizes[1] && count > 0 {
                let place = plane * strides[0] + line * strides[1] + start * strides[2];
                written = if written.is_empty() { place } else { written.start }..place + count;
                for row in rows.clone() {
                    let from = sums.first.add((row - rows.start) * sums.pitch + col - cols.start);
                    let to = out.add(at.out + row * pitch + place);
                    V::prefetch(to.wrapping_add(4 * pitch), count);
                    let is_direct = strides[2] == 1 && !matches!(self.epilogue, Epilogue::Rectifier(_));
                    self.add_bias::<V>(from, if is_direct { to } else { from }, count, [at.bias + row, col]);
                    if let Epilogue::Rectifier(rectifier) = &self.epilogue {
                        rectifier.store::<V>(from, out, [at.out + row * pitch + place, count, 4 * pitch]);
                    } else if !is_direct {
                        (0..count).for_each(|index| to.add(index * strides[2]).write(from.add(index).read()));
                    }
                }
            }
            col += pitches[1] - start;
        }
        if let Epilogue::Program(epilogue) = &self.epilogue {
            let first = at.out + rows.start * pitch + written.start;
            kernel!(V, epilogue.positions::<V>(first, [rows.len(), pitch, written.len()], room));
        }
    }

    #[inline(always)]
    unsafe fn add_bias<V: Vector>(&self, from: *const u32, to: *mut u32, count: usize, [row, col]: [usize; 2]) {
        match self.bias {
            Bias::None => fill!(V, to, count, |at| V::load(from.add(at))),
            Bias::ByRow(all) if self.product == Product::Floats => {
                let bias = V::broadcast(all.add(row));
                fill!(V, to, count, |at| V::load(from.add(at)) + bias);
            }
            Bias::ByRow(all) => fill!(V, to, count, |at| V::load(from.add(at)).int_add(V::broadcast(all.add(row)))),
            Bias::ByColumn(all) => fill!(V, to, count, |at| V::load(from.add(at)) + V::load(all.add(col + at))),
            Bias::Shifts(totals) => {
                let shifts = self.left.0.offset(row as isize * self.left.1[0]).add(self.depth);
                let [factor, addend] = [V::broadcast(shifts), V::broadcast(shifts.add(1))];
                fill!(V, to, count, |at| {
                    V::load(totals.add(col + at)).int_mul(factor).int_add(addend).int_add(V::load(from.add(at)))
                });
            }
        }
    }
}
