//! Puts a weight of quantized blocks into *strips*: as many rows as a vector has lanes, with a lane for each.
//!
//! Every format becomes unsigned codes and two factors for each unit of 32 columns, in about the bytes that it had. A
//! word of a lane has four columns, as a dot product of bytes takes them. A unit's first four words have the low
//! nibbles of its first half and, above those, of its second. Its other words have the codes' higher bits.

use std::array::from_fn;

use half::f16;
use lanecast_io::encoding::{Conversion, Encoding, NBits, UNIT, Zeros};

/// What a unit's two factors mean.
#[derive(Clone, Copy, PartialEq)]
pub enum Scaling {
    /// A weight is the first times its code less the centre. There is no second.
    Symmetric,
    /// A weight is the first times its code, plus the second.
    Affine,
    /// As `Symmetric`, with one for each half of the unit.
    Halved,
}

/// How the factors are stored, after all of a strip's codes.
#[derive(Clone, Copy, PartialEq)]
pub enum Factors {
    Halves,
    Floats,
    /// For each eight units, two floats, and then four words of signed bytes that multiply those in turn.
    Nested,
}

#[derive(Clone, Copy)]
pub struct Strips {
    pub(super) bits: usize,
    pub centre: i32,
    pub(super) scaling: Scaling,
    pub(super) factors: Factors,
    pub(super) units: usize,
    pub lanes: usize,
}

/// Eight words, with a code in each byte.
type Codes = [u32; 8];

const NIBBLES: u32 = 0x0f0f_0f0f;
const ONES: u32 = 0x0101_0101;

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..].as_chunks().0[0])
}

fn half(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes(bytes[at..].as_chunks().0[0]).to_f32()
}

/// Some bits of each of 32 bytes.
fn field(bytes: &[u8], shift: usize, bits: u32) -> Codes {
    from_fn(|index| word(bytes, 4 * index) >> shift & (ONES * ((1 << bits) - 1)))
}

fn with_high_bits(low: Codes, high: Codes) -> Codes {
    from_fn(|index| low[index] | high[index] << 4)
}

impl Strips {
    /// `None` for a format that is not stored so.
    pub fn of(encoding: Encoding, cols: usize, lanes: usize) -> Option<Self> {
        use {Factors::*, Scaling::*};
        let (bits, centre, scaling, factors) = match encoding {
            _ if !cols.is_multiple_of(UNIT) => return None,
            Encoding::NBits(NBits { bits: bits @ (4 | 8), block: UNIT.., signed, scales, zeros, .. }) => match zeros {
                Zeros::Constant(zero) => {
                    let centre = i32::from(zero) + if signed { 1 << (bits - 1) } else { 0 };
                    (bits, centre, Symmetric, if scales == Conversion::F16 { Halves } else { Floats })
                }
                _ => (bits, 0, Affine, Floats),
            },
            Encoding::Blocks(format) => match format.name {
                "Q4_0" => (4, 8, Symmetric, Halves),
                "Q4_1" => (4, 0, Affine, Halves),
                "Q5_0" => (5, 16, Symmetric, Halves),
                "Q5_1" => (5, 0, Affine, Halves),
                "Q8_0" => (8, 128, Symmetric, Halves),
                "Q4_K" => (4, 0, Affine, Nested),
                "Q5_K" => (5, 0, Affine, Nested),
                "Q6_K" => (6, 32, Halved, Nested),
                _ => return None,
            },
            _ => return None,
        };
        Some(Self { bits, centre, scaling, factors, units: cols / UNIT, lanes })
    }

    pub fn is_halved(&self) -> bool {
        self.scaling == Scaling::Halved
    }

    #[inline(always)]
    pub(super) fn code_bytes(&self) -> usize {
        4 * self.bits * self.units * self.lanes
    }

    /// Of one strip.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        let count = if self.scaling == Scaling::Symmetric { 1 } else { 2 };
        let per_unit = match self.factors {
            Factors::Halves => 2 * count,
            Factors::Floats => 4 * count,
            Factors::Nested => 3,
        };
        self.code_bytes() + per_unit * self.units * self.lanes
    }

    /// Of a factor that is not nested, in elements.
    #[inline(always)]
    pub(super) fn factor(&self, unit: usize, which: usize) -> usize {
        if self.scaling == Scaling::Symmetric { unit } else { 2 * unit + which }
    }

    /// Stores a row as its file has it.
    pub fn write_row(&self, index: usize, encoding: Encoding, row: &[u8], all: &mut [u8]) {
        let (codes, factors) = all[index / self.lanes * self.bytes()..].split_at_mut(self.code_bytes());
        let codes = codes.as_chunks_mut::<4>().0;
        let lane = index % self.lanes;
        let mut put = |vector: usize, bytes: &[u8]| {
            factors[(vector * self.lanes + lane) * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        };
        let count = if self.scaling == Scaling::Symmetric { 1 } else { 2 };
        for unit in 0..self.units {
            let own = match encoding {
                Encoding::NBits(layout) => {
                    let (own, factors) = self.unit_of_nbits(layout, row, unit);
                    for (which, factor) in factors.into_iter().enumerate().take(count) {
                        match self.factors {
                            Factors::Halves => put(self.factor(unit, which), &f16::from_f32(factor).to_le_bytes()),
                            _ => put(self.factor(unit, which), &factor.to_le_bytes()),
                        }
                    }
                    own
                }
                _ if self.factors == Factors::Halves => {
                    let size = 2 * count + 4 * self.bits;
                    let block = &row[unit * size..][..size];
                    (0..count).for_each(|which| put(self.factor(unit, which), &block[2 * which..][..2]));
                    self.small_block(&block[2 * count..])
                }
                _ => {
                    let size = encoding.row_bytes(8 * UNIT);
                    let block = &row[unit / 8 * size..][..size];
                    if unit % 8 == 0 {
                        let words = self.nested_factors(block).into_iter().enumerate();
                        words.for_each(|(index, word)| put(unit / 8 * 6 + index, &word.to_le_bytes()));
                    }
                    self.unit_of_large_block(block, unit % 8)
                }
            };
            for (index, word) in self.packed(own).into_iter().enumerate().take(self.bits) {
                codes[(unit * self.bits + index) * self.lanes + lane] = word.to_le_bytes();
            }
        }
    }

    /// Of a block of Q4_0 to Q8_0, after its factors.
    fn small_block(&self, bytes: &[u8]) -> Codes {
        if self.bits == 8 {
            return from_fn(|index| word(bytes, 4 * index) ^ (ONES * 128));
        }
        let (fifths, nibbles) = if self.bits == 5 { (word(bytes, 0), &bytes[4..]) } else { (0, bytes) };
        let low = from_fn(|index| word(nibbles, 4 * (index % 4)) >> (index / 4 * 4) & NIBBLES);
        // The product moves each of four bits to a byte of its own.
        with_high_bits(low, from_fn(|index| ((fifths >> (4 * index) & 15) * 0x0020_4081) & ONES))
    }

    /// Of Q4_K, Q5_K and Q6_K.
    fn unit_of_large_block(&self, block: &[u8], unit: usize) -> Codes {
        let nibbles = |start: usize| field(&block[start + unit / 2 * 32..], unit % 2 * 4, 4);
        match self.bits {
            4 => nibbles(16),
            5 => with_high_bits(nibbles(48), field(&block[16..], unit, 1)),
            _ => with_high_bits(
                field(&block[unit / 4 * 64 + unit % 2 * 32..], unit % 4 / 2 * 4, 4),
                field(&block[128 + unit / 4 * 32..], unit % 4 * 2, 2),
            ),
        }
    }

    fn nested_factors(&self, block: &[u8]) -> [u32; 6] {
        let six_bits = |index: usize| {
            let [unit, side] = [index / 2, index % 2];
            let own = block[4 + 4 * side + unit % 4];
            if unit < 4 { own & 63 } else { (block[8 + unit] >> (4 * side)) & 15 | (own >> 6) << 4 }
        };
        let (large, small): ([f32; 2], [u8; 16]) = match self.scaling {
            Scaling::Halved => ([half(block, 208); 2], from_fn(|index| block[192 + index])),
            _ => ([half(block, 0), -half(block, 2)], from_fn(six_bits)),
        };
        from_fn(|index| if index < 2 { large[index].to_bits() } else { word(&small, 4 * (index - 2)) })
    }

    fn unit_of_nbits(&self, layout: NBits, row: &[u8], unit: usize) -> (Codes, [f32; 2]) {
        let [codes, scales, zeros] = layout.split(row, self.units * UNIT);
        let [scale, zero] = layout.scale_and_zero(scales, zeros, unit * UNIT / layout.block);
        let sign = u32::from(layout.signed) << (self.bits - 1);
        let codes = &codes[unit * 4 * self.bits..];
        let spread = |index: usize| {
            let four = u32::from(codes[2 * index]) | u32::from(codes[2 * index + 1]) << 16;
            (four | four << 4) & NIBBLES
        };
        let codes =
            from_fn(|index| if self.bits == 8 { word(codes, 4 * index) } else { spread(index) } ^ (ONES * sign));
        (codes, [scale, -scale * (zero + sign as f32)])
    }

    /// The first `bits` of these words are the unit's.
    fn packed(&self, codes: Codes) -> Codes {
        let high = |all: &[u32], bits: usize| all.iter().rev().fold(0, |word, own| word << bits | own >> 4 & NIBBLES);
        from_fn(|index| match (self.bits, index) {
            (8, _) => codes[index],
            (_, 0..4) => codes[index] & NIBBLES | (codes[index + 4] & NIBBLES) << 4,
            (5, 4) => high(&codes, 1),
            (6, 4..6) => high(&codes[4 * (index - 4)..][..4], 2),
            _ => 0,
        })
    }

    /// What `write_row` was given, of Q4_0 or Q8_0.
    pub fn read_plain_blocks(&self, index: usize, all: &[u8]) -> Vec<u8> {
        let (codes, factors) = all[index / self.lanes * self.bytes()..].split_at(self.code_bytes());
        let place = |vector: usize| vector * self.lanes + index % self.lanes;
        let signs = if self.bits == 8 { ONES * 128 } else { 0 };
        let mut row = Vec::with_capacity(self.bytes() / self.lanes);
        for unit in 0..self.units {
            row.extend(&factors[2 * place(unit)..][..2]);
            for vector in unit * self.bits..(unit + 1) * self.bits {
                row.extend((word(codes, 4 * place(vector)) ^ signs).to_le_bytes());
            }
        }
        row
    }

    pub fn read_row(&self, index: usize, all: &[u8], out: &mut [f32]) {
        let (codes, factors) = all[index / self.lanes * self.bytes()..].split_at(self.code_bytes());
        let place = |vector: usize| vector * self.lanes + index % self.lanes;
        let float = |vector: usize| f32::from_bits(word(factors, 4 * place(vector)));
        for (unit, out) in out.as_chunks_mut::<UNIT>().0.iter_mut().enumerate() {
            let [first, second] = from_fn(|which| match self.factors {
                Factors::Halves => half(factors, 2 * place(self.factor(unit, which))),
                Factors::Floats => float(self.factor(unit, which)),
                Factors::Nested => {
                    let small = factors[4 * place(unit / 8 * 6 + 2 + unit % 8 / 2) + unit % 2 * 2 + which];
                    float(unit / 8 * 6 + which) * f32::from(small.cast_signed())
                }
            });
            for (col, out) in out.iter_mut().enumerate() {
                let byte = |index: usize| codes[4 * place(unit * self.bits + index) + col % 4];
                let group = col / 4;
                let nibble = byte(group % 4) >> (group / 4 * 4) & 15;
                let code = match self.bits {
                    4 => nibble,
                    5 => nibble | (byte(4) >> group & 1) << 4,
                    6 => nibble | (byte(4 + group / 4) >> (group % 4 * 2) & 3) << 4,
                    _ => byte(group),
                };
                let centred = (i32::from(code) - self.centre) as f32;
                *out = match self.scaling {
                    Scaling::Affine => centred * first + second,
                    Scaling::Halved if col >= UNIT / 2 => centred * second,
                    _ => centred * first,
                };
            }
        }
    }
}
