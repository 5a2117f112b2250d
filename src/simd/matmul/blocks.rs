//! Matmuls with strips of quantized blocks. Within a unit, products of rounded activations stay integers.

use lanecast_io::encoding::UNIT;

use super::Product;
use super::activations::{SCALE, STARTS, SUM, record_words};
use super::strips::{Factors, Scaling, Strips};
use super::tile::{self, Bytes, Elements, Floats, Left, Pairs, Sums};
use crate::vector::{Vector, kernel};

/// The first of some strips.
type Weights<'a> = (*const u8, &'a Strips);

/// The units that are unpacked at once.
const UNITS: usize = 16;

/// Four columns' codes, a byte each. `unit` is that unit's first word.
#[inline(always)]
unsafe fn codes<V: Vector>(bits: usize, unit: *const u32, group: usize) -> V {
    let word = |index: usize| unit.add(index * V::LANES);
    if bits == 8 {
        return V::load(word(group));
    }
    let nibbles = V::load(word(group % 4)).shr(group as u32 / 4 * 4) & V::int(0x0f0f_0f0f);
    let (high, shift, mask) = match bits {
        4 => return nibbles,
        5 => (V::load(word(4)), group as u32, 0x1010_1010),
        _ => (V::load(word(4 + group / 4)), group as u32 % 4 * 2, 0x3030_3030),
    };
    nibbles | if shift < 4 { high.shl(4 - shift) } else { high.shr(shift - 4) } & V::int(mask)
}

/// The even bytes and the odd ones, in 16 bits.
#[inline(always)]
fn pairs<V: Vector>(bytes: V) -> [V; 2] {
    [bytes & V::int(0x00ff_00ff), bytes.shr(8) & V::int(0x00ff_00ff)]
}

#[inline(always)]
unsafe fn factor<V: Vector>((strip, strips): Weights, unit: usize, which: usize) -> V {
    let all = strip.add(strips.code_bytes());
    match strips.factors {
        Factors::Halves => V::load_halves(all.cast::<u16>().add(strips.factor(unit, which) * V::LANES)),
        Factors::Floats => V::load(all.cast::<f32>().add(strips.factor(unit, which) * V::LANES)),
        Factors::Nested => {
            let block = all.cast::<u32>().add(unit / 8 * 6 * V::LANES);
            let small = V::load(block.add((2 + unit % 8 / 2) * V::LANES));
            V::load(block.add(which * V::LANES)) * small.shl(24 - 8 * (unit % 2 * 2 + which) as u32).sar(24).to_float()
        }
    }
}

/// Calls a function whose last constant is the bits of the codes.
macro_rules! by_bits {
    ($bits:expr, $function:ident::<$($constant:tt),*>($($argument:expr),*)) => {
        match $bits {
            4 => kernel!(V, $function::<$($constant,)* 4>($($argument),*)),
            5 => kernel!(V, $function::<$($constant,)* 5>($($argument),*)),
            6 => kernel!(V, $function::<$($constant,)* 6>($($argument),*)),
            _ => kernel!(V, $function::<$($constant,)* 8>($($argument),*)),
        }
    };
}

/// Activations of 16 bits, times the weights as they are read.
#[inline(always)]
pub unsafe fn few<V: Vector>(left: Left, (first, strips): Weights, cols: usize, sums: Sums) {
    for index in 0..cols.div_ceil(V::LANES) {
        let strip = (first.add(index * strips.bytes()), strips);
        for row in (0..left.rows).step_by(4) {
            let x = Left { first: left.first.offset(row as isize * left.row), ..left };
            let sums = Sums { first: sums.first.add(row * sums.pitch + index * V::LANES), ..sums };
            match left.rows - row {
                1 => by_bits!(strips.bits, one_strip::<V, 1>(x, strip, sums)),
                2 => by_bits!(strips.bits, one_strip::<V, 2>(x, strip, sums)),
                _ => by_bits!(strips.bits, one_strip::<V, 4>(x, strip, sums)),
            }
        }
    }
}

#[inline(always)]
unsafe fn one_strip<V: Vector, const ROWS: usize, const BITS: usize>(left: Left, strip: Weights, out: Sums) {
    let strips = *strip.1;
    let strip = (strip.0, &strips);
    let parts = if BITS == 6 { 2 } else { 1 };
    let mut sums = [V::zero(); ROWS];
    for unit in 0..strips.units {
        let words = strip.0.cast::<u32>().add(unit * BITS * V::LANES);
        V::prefetch(words.wrapping_add(1024), BITS * V::LANES);
        let record = |row: usize| left.first.offset(row as isize * left.row).add(unit * record_words(Product::Pairs));
        for part in 0..parts {
            // Two of each, so that one does not wait for the other.
            let mut products = [[V::zero(); 2]; ROWS];
            for row in 0..ROWS {
                products[row][0] = V::broadcast(record(row).add(16 + STARTS + part));
            }
            for group in part * 8 / parts..(part + 1) * 8 / parts {
                let codes = pairs(codes::<V>(BITS, words, group));
                for row in 0..ROWS {
                    for side in 0..2 {
                        let own = &mut products[row][if ROWS < 4 { side } else { 0 }];
                        *own = own.add_pairs(codes[side], V::broadcast(record(row).add(2 * group + side)));
                    }
                }
            }
            let scale = factor::<V>(strip, unit, part);
            for row in 0..ROWS {
                let product = products[row][0].int_add(products[row][1]).to_float();
                sums[row] = product.mul_add(scale * V::broadcast(record(row).add(16 + SCALE)), sums[row]);
            }
        }
        if strips.scaling == Scaling::Affine {
            let offset = factor::<V>(strip, unit, 1);
            for row in 0..ROWS {
                sums[row] = offset.mul_add(V::broadcast(record(row).add(16 + SUM)), sums[row]);
            }
        }
    }
    for row in 0..ROWS {
        sums[row].store(out.first.add(row * out.pitch));
    }
}

/// Unpacks a few units of two strips at a time, and multiplies all the rows with those.
#[inline(always)]
pub unsafe fn many<V: Vector>(product: Product, left: Left, weights: Weights, cols: usize, sums: Sums, room: *mut u32) {
    let (first, strips) = weights;
    let most = if product == Product::Floats { UNITS / 2 } else { UNITS };
    for start in (0..strips.units).step_by(most) {
        let units = most.min(strips.units - start);
        let left = Left { first: left.first.add(start * record_words(product)), ..left };
        for col in (0..cols).step_by(2 * V::LANES) {
            for side in 0..2 {
                let strip = (first.add((col / V::LANES + side) * strips.bytes()), strips);
                let half = (room.add(side * V::LANES), 2 * V::LANES);
                by_bits!(strips.bits, unpack::<V>(product, strip, start..start + units, half));
            }
            let sums = Sums { first: sums.first.add(col), continues: start > 0, ..sums };
            let scaling = strips.scaling;
            match (product, V::HAS_MANY_REGISTERS) {
                (Product::Floats, _) => {
                    tile::across::<V, Floats>(left, (room.cast(), 0), 2 * V::LANES, units * UNIT, sums)
                }
                (Product::Pairs, true) => tiles::<V, Pairs, 16, 6>(left, room, units, scaling, sums),
                (Product::Pairs, false) => tiles::<V, Pairs, 16, 4>(left, room, units, scaling, sums),
                (Product::Bytes, true) => tiles::<V, Bytes, 8, 6>(left, room, units, scaling, sums),
                (Product::Bytes, false) => tiles::<V, Bytes, 8, 4>(left, room, units, scaling, sums),
            }
        }
    }
}

/// As floats, with a vector for each column. Those are `out.1` words apart.
#[inline(always)]
pub unsafe fn decode<V: Vector>(strip: Weights, units: std::ops::Range<usize>, out: (*mut u32, usize)) {
    by_bits!(strip.1.bits, unpack::<V>(Product::Floats, strip, units, out));
}

/// Into vectors that are `pitch` words apart: as floats, or as each unit's words and then its two factors.
#[inline(always)]
unsafe fn unpack<V: Vector, const BITS: usize>(
    product: Product,
    strip: Weights,
    units: std::ops::Range<usize>,
    (mut out, pitch): (*mut u32, usize),
) {
    let strips = strip.1;
    macro_rules! push {
        ($vector:expr) => {{
            V::store($vector, out);
            out = out.add(pitch);
        }};
    }
    for unit in units {
        let words = strip.0.cast::<u32>().add(unit * BITS * V::LANES);
        let factors = [factor::<V>(strip, unit, 0), factor::<V>(strip, unit, 1)];
        match product {
            Product::Floats => {
                let offset = if strips.scaling == Scaling::Affine { factors[1] } else { V::zero() };
                for group in 0..8 {
                    let scale = factors[usize::from(BITS == 6 && group >= 4)];
                    let codes = codes::<V>(BITS, words, group);
                    for byte in 0..4 {
                        let code = (codes.shr(8 * byte) & V::int(255)).int_sub(V::int(strips.centre));
                        push!(code.to_float().mul_add(scale, offset));
                    }
                }
                continue;
            }
            Product::Pairs => {
                for group in 0..8 {
                    let [even, odd] = pairs(codes::<V>(BITS, words, group));
                    push!(even);
                    push!(odd);
                }
            }
            Product::Bytes => {
                for group in 0..8 {
                    push!(codes::<V>(BITS, words, group));
                }
            }
        }
        push!(factors[0]);
        push!(factors[1]);
    }
}

/// The last tile may have rows past the last, for which both the activations and the sums have room.
#[inline(always)]
unsafe fn tiles<V: Vector, E: Elements, const WORDS: usize, const ROWS: usize>(
    left: Left,
    panel: *const u32,
    units: usize,
    scaling: Scaling,
    sums: Sums,
) {
    for row in (0..left.rows).step_by(ROWS) {
        let x = left.first.offset(row as isize * left.row);
        let sums = Sums { first: sums.first.add(row * sums.pitch), ..sums };
        match scaling {
            Scaling::Halved if WORDS == 16 => {
                kernel!(V, one_tile::<V, E, WORDS, ROWS, 2>((x, left.row), panel, units, false, sums));
            }
            _ => kernel!(
                V,
                one_tile::<V, E, WORDS, ROWS, 1>((x, left.row), panel, units, scaling == Scaling::Affine, sums)
            ),
        }
    }
}

#[inline(always)]
unsafe fn one_tile<V: Vector, E: Elements, const WORDS: usize, const ROWS: usize, const PARTS: usize>(
    (mut x, pitch): (*const u32, isize),
    mut panel: *const u32,
    units: usize,
    is_affine: bool,
    out: Sums,
) {
    macro_rules! each {
        (|$row:ident, $side:ident| $body:expr) => {
            for $row in 0..ROWS {
                for $side in 0..2 {
                    $body;
                }
            }
        };
    }
    let mut sums = [[V::zero(); 2]; ROWS];
    if out.continues {
        each!(|row, side| sums[row][side] = V::load(out.first.add(row * out.pitch + side * V::LANES)));
    }
    for _ in 0..units {
        let own = |row: usize, word: usize| x.offset(row as isize * pitch).add(word);
        let right = |word: usize, side: usize| panel.add((2 * word + side) * V::LANES);
        for part in 0..PARTS {
            let mut products = [[V::zero(); 2]; ROWS];
            each!(|row, side| products[row][side] = V::broadcast(own(row, WORDS + STARTS + part)));
            for word in part * WORDS / PARTS..(part + 1) * WORDS / PARTS {
                each!(|row, side| {
                    products[row][side] =
                        E::add(products[row][side], V::broadcast(own(row, word)), V::load(right(word, side)))
                });
            }
            each!(|row, side| {
                let scale = V::load(right(WORDS + part, side)) * V::broadcast(own(row, WORDS + SCALE));
                sums[row][side] = products[row][side].to_float().mul_add(scale, sums[row][side])
            });
        }
        if is_affine {
            each!(|row, side| {
                let offset = V::load(right(WORDS + 1, side));
                sums[row][side] = offset.mul_add(V::broadcast(own(row, WORDS + SUM)), sums[row][side])
            });
        }
        x = x.add(WORDS + 4);
        panel = panel.add(2 * (WORDS + 2) * V::LANES);
    }
    each!(|row, side| sums[row][side].store(out.first.add(row * out.pitch + side * V::LANES)));
}
