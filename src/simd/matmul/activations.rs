//! Makes the left factor of a matmul of integers.

use lanecast_io::encoding::UNIT;

use super::{FEW_TOKENS, Product, Strips};
use crate::math::ROUNDER;
use crate::vector::Vector;
use crate::{Rows, Size, Tensor};

// What follows a unit's codes: their scale, the sum of the rounded values, and what takes the weights' centre off.
pub const SCALE: usize = 0;
pub const SUM: usize = 1;
pub const STARTS: usize = 2;

/// The words that a unit of activations takes.
#[inline(always)]
pub fn record_words(product: Product) -> usize {
    match product {
        Product::Floats => UNIT,
        Product::Pairs => UNIT / 2 + 4,
        Product::Bytes => UNIT / 4 + 4,
    }
}

/// Rounds each unit of 32 activations to 16 or 8 bits, with a scale of its own.
pub struct Round {
    /// Floats, with contiguous rows.
    pub x: Tensor,
    pub product: Product,
    pub strips: Strips,
    /// Of the shape that `shape` gives.
    pub out: *mut u32,
}

impl Round {
    /// In words. A tile may read rows past the last.
    pub fn shape(product: Product, rows: usize, cols: usize) -> [usize; 2] {
        [rows + FEW_TOKENS, cols / UNIT * record_words(product)]
    }

    pub(crate) fn size(&self) -> Size {
        Rows::of(&self.x).size(24)
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, _: *mut u8) {
        let rows = Rows::of(&self.x);
        let units = rows.width / UNIT;
        let words = record_words(self.product);
        for row in rows.of_task(task) {
            let x = self.x.row::<f32>(row);
            for unit in 0..units {
                self.round::<V>(x.add(unit * UNIT), self.out.add((row * units + unit) * words));
            }
        }
    }

    #[inline(always)]
    unsafe fn round<V: Vector>(&self, x: *const f32, out: *mut u32) {
        let is_byte = self.product == Product::Bytes;
        let mut peak = V::zero();
        for at in (0..UNIT).step_by(V::LANES) {
            // As integers, so that NaN is the greatest.
            peak = peak.int_max(V::load(x.add(at)).abs());
        }
        let scale = peak.int_min(V::float(f32::INFINITY)).greatest() / if is_byte { 127.0 } else { 32767.0 };
        let factor = V::float(if scale.is_normal() { scale.recip() } else { 0.0 });
        let mut codes = [0i32; UNIT];
        let mut halves = [V::zero(); 2];
        for at in (0..UNIT).step_by(V::LANES) {
            let shifted = V::load(x.add(at)).mul_add(factor, V::float(ROUNDER));
            shifted.store(codes.as_mut_ptr().add(at));
            halves[at / 16] = halves[at / 16] + (shifted - V::float(ROUNDER));
        }
        let (sum, second) =
            ((halves[0] + halves[1]).sum(), if self.strips.is_halved() { halves[1].sum() } else { 0.0 });
        let rest = if is_byte {
            out.cast::<[u8; UNIT]>().write(codes.map(|code| code as u8));
            out.add(UNIT / 4)
        } else {
            // A word of weights gives its even bytes, and then its odd ones.
            out.cast::<[u16; UNIT]>()
                .write(std::array::from_fn(|at| codes[at & !3 | (at & 1) << 1 | (at & 2) >> 1] as u16));
            out.add(UNIT / 2)
        };
        rest.add(SCALE).write(scale.to_bits());
        rest.add(SUM).write((sum * scale).to_bits());
        for (part, own) in [sum - second, second].into_iter().enumerate() {
            rest.add(STARTS + part).cast::<i32>().write((own as i32).wrapping_mul(-self.strips.centre));
        }
    }
}

/// Packs rows of I32s into words for `Product::Pairs`, or for `Product::Bytes` if each row spans at most 256 values.
///
/// A row of bytes is shifted to be signed. Two more words, for `Bias::Shifts`, undo that and the weights' own shift.
pub struct Narrow {
    /// With contiguous rows.
    pub x: Tensor,
    pub product: Product,
    /// What was added to each weight.
    pub shift: i32,
    /// With rows of `words`.
    pub out: *mut u32,
}

impl Narrow {
    pub fn words(product: Product, cols: usize) -> usize {
        if product == Product::Bytes { cols.div_ceil(4) + 2 } else { cols.div_ceil(2) }
    }

    pub(crate) fn size(&self) -> Size {
        Rows::of(&self.x).size(16)
    }

    #[inline(always)]
    #[allow(clippy::extra_unused_type_parameters)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, _: *mut u8) {
        use std::slice::{from_raw_parts, from_raw_parts_mut};
        let rows = Rows::of(&self.x);
        let words = Self::words(self.product, rows.width);
        for row in rows.of_task(task) {
            let x = from_raw_parts(self.x.row::<i32>(row), rows.width);
            let out = self.out.add(row * words);
            if self.product == Product::Pairs {
                out.add(words - 1).write(0);
                for (out, &x) in from_raw_parts_mut(out.cast::<i16>(), x.len()).iter_mut().zip(x) {
                    *out = x as i16;
                }
                continue;
            }
            let mut least = i32::MAX;
            for &x in x {
                least = least.min(x);
            }
            let middle = least.wrapping_add(128);
            let mut sum = 0i32;
            out.add(words - 3).write(0);
            for (out, &x) in from_raw_parts_mut(out.cast::<i8>(), x.len()).iter_mut().zip(x) {
                *out = x.wrapping_sub(middle) as i8;
                sum = sum.wrapping_add(x.wrapping_sub(middle));
            }
            out.add(words - 2).cast::<[i32; 2]>().write([middle, sum.wrapping_mul(-self.shift)]);
        }
    }
}
