//! The innermost loop of a matmul.

use crate::vector::{Vector, kernel};

/// The words of a cache line.
const LINE: usize = 16;

/// The words of `Sums::ahead` that a tile fetches in each step.
const AHEAD: usize = 3;

/// Some rows of the left factor. The strides are in words.
#[derive(Clone, Copy)]
pub struct Left {
    pub first: *const u32,
    pub row: isize,
    pub step: isize,
    pub rows: usize,
}

/// Room for whole panels.
#[derive(Clone, Copy)]
pub struct Sums {
    pub first: *mut u32,
    pub pitch: usize,
    /// Whether they go on from what is there.
    pub continues: bool,
    /// What is needed after them, and is fetched meanwhile.
    pub ahead: *const u32,
}

impl Sums {
    #[inline(always)]
    pub fn new<T>(first: *mut T, pitch: usize) -> Self {
        Self { first: first.cast(), pitch, continues: false, ahead: first.cast() }
    }
}

/// How a panel's elements are read and multiplied.
pub trait Elements {
    const BYTES: usize = 4;

    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const u8) -> V {
        V::load(from.cast::<u32>())
    }

    #[inline(always)]
    fn add<V: Vector>(sum: V, left: V, right: V) -> V {
        left.mul_add(right, sum)
    }
}

pub struct Floats;
pub struct Halves;
pub struct BrainFloats;
pub struct Pairs;
pub struct Bytes;

impl Elements for Floats {}

impl Elements for Halves {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const u8) -> V {
        V::load_halves(from.cast())
    }
}

impl Elements for BrainFloats {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const u8) -> V {
        V::load_shorts(from.cast()).shl(16)
    }
}

impl Elements for Pairs {
    #[inline(always)]
    fn add<V: Vector>(sum: V, left: V, right: V) -> V {
        sum.add_pairs(right, left)
    }
}

impl Elements for Bytes {
    #[inline(always)]
    fn add<V: Vector>(sum: V, left: V, right: V) -> V {
        sum.add_bytes(right, left)
    }
}

/// All the rows, times panels that are a number of bytes apart.
#[inline(always)]
pub unsafe fn across<V: Vector, E: Elements>(
    left: Left,
    panels: (*const u8, usize),
    cols: usize,
    depth: usize,
    sums: Sums,
) {
    kernel!(V, {
        let mut col = 0;
        while col < cols {
            let panels = (panels.0.add(col / (2 * V::LANES) * panels.1), panels.1);
            let mut left = left;
            let mut sums = Sums { first: sums.first.add(col), ..sums };
            // Two sums alone would wait for each other.
            if left.rows == 1 && cols - col > 6 * V::LANES {
                tile::<V, E, 1, 8>(&mut left, panels, depth, &mut sums);
                col += 8 * V::LANES;
                continue;
            }
            if cols - col <= V::LANES {
                tile::<V, E, 8, 1>(&mut left, panels, depth, &mut sums);
            } else if V::HAS_MANY_REGISTERS {
                tile::<V, E, 8, 2>(&mut left, panels, depth, &mut sums);
            } else if V::LANES > 4 {
                tile::<V, E, 6, 2>(&mut left, panels, depth, &mut sums);
            }
            tile::<V, E, 4, 2>(&mut left, panels, depth, &mut sums);
            tile::<V, E, 2, 2>(&mut left, panels, depth, &mut sums);
            tile::<V, E, 1, 2>(&mut left, panels, depth, &mut sums);
            col += 2 * V::LANES;
        }
    });
}

/// Takes `ROWS` rows from `left` and from `sums` for as long as there are that many.
#[inline(always)]
unsafe fn tile<V: Vector, E: Elements, const ROWS: usize, const VECTORS: usize>(
    left: &mut Left,
    (panels, apart): (*const u8, usize),
    depth: usize,
    sums: &mut Sums,
) {
    while left.rows >= ROWS {
        let Left { first: mut x, row, step, .. } = *left;
        let Sums { first: out, pitch, continues, ahead } = *sums;
        kernel!(V, {
            let mut own = [[V::zero(); VECTORS]; ROWS];
            if continues {
                for index in 0..ROWS {
                    for vector in 0..VECTORS {
                        own[index][vector] = V::load(out.add(index * pitch + vector * V::LANES));
                    }
                }
            }
            let mut panel = panels;
            for index in 0..depth {
                if ROWS > 4 && index % LINE == 0 {
                    // The next tile's rows.
                    (ROWS..2 * ROWS).for_each(|index| V::prefetch(x.wrapping_offset(index as isize * row), 1));
                    V::prefetch(ahead.wrapping_add(index * AHEAD), LINE * AHEAD);
                }
                let mut right = [V::zero(); VECTORS];
                for vector in 0..VECTORS {
                    right[vector] = E::load(panel.add(vector / 2 * apart + vector % 2 * V::LANES * E::BYTES));
                }
                for index in 0..ROWS {
                    let factor = V::broadcast(x.offset(index as isize * row));
                    for vector in 0..VECTORS {
                        own[index][vector] = E::add(own[index][vector], factor, right[vector]);
                    }
                }
                x = x.wrapping_offset(step);
                panel = panel.add(2 * V::LANES * E::BYTES);
            }
            for index in 0..ROWS {
                for vector in 0..VECTORS {
                    own[index][vector].store(out.add(index * pitch + vector * V::LANES));
                }
            }
        });
        left.first = left.first.wrapping_offset(ROWS as isize * row);
        left.rows -= ROWS;
        sums.ahead = ahead.wrapping_add(depth * AHEAD);
        sums.first = sums.first.wrapping_add(ROWS * pitch);
    }
}
