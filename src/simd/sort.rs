//! Sorts rows of floats, such as the logits of a whole vocabulary for top-k, in linear time.

use crate::vector::Vector;
use crate::{Rows, Size, Tensor};

/// A stable radix sort, the lowest byte first. It gives each row's indices.
pub struct Sort {
    /// With contiguous rows.
    pub x: Tensor,
    pub descending: bool,
    pub out: *mut u32,
}

/// A key, and the index of its element.
type Entry = [u32; 2];

/// Keys are in the order of their floats, where NaN is above all and the zeros are equal.
#[inline(always)]
fn key_of(x: f32) -> u32 {
    match x.to_bits() {
        _ if x.is_nan() => u32::MAX,
        bits if x < 0.0 => !bits,
        bits => bits | 1 << 31,
    }
}

/// Moves the entries to `sorted`, in the order of the byte at `shift` in their keys.
#[inline(always)]
unsafe fn by_byte(entries: *const Entry, sorted: *mut Entry, count: usize, shift: u32) {
    let byte = |at: usize| usize::from(((*entries.add(at))[0] >> shift) as u8);
    let mut places = [0usize; 256];
    for at in 0..count {
        places[byte(at)] += 1;
    }
    let mut next = 0;
    for place in &mut places {
        next += std::mem::replace(place, next);
    }
    for at in 0..count {
        let place = &mut places[byte(at)];
        sorted.add(*place).write(*entries.add(at));
        *place += 1;
    }
}

impl Sort {
    pub(crate) fn size(&self) -> Size {
        Size { scratch: self.x.width().saturating_mul(2 * size_of::<Entry>()), ..Rows::of(&self.x).size(256) }
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, scratch: *mut u8) {
        let rows = Rows::of(&self.x);
        let width = rows.width;
        let entries = scratch.cast::<Entry>();
        let spare = entries.add(width);
        let flip = if self.descending { u32::MAX } else { 0 };
        for row in rows.of_task(task) {
            let x = self.x.row::<f32>(row);
            for at in 0..width {
                entries.add(at).write([key_of(*x.add(at)) ^ flip, at as u32]);
            }
            for shift in [0, 16] {
                by_byte(entries, spare, width, shift);
                by_byte(spare, entries, width, shift + 8);
            }
            for at in 0..width {
                self.out.add(row * width + at).write((*entries.add(at))[1]);
            }
        }
    }
}
