//! Reads one unit of a quantized row out of its file layout.

use std::array::from_fn;

use half::f16;

use super::{Encoding, NBits, UNIT};

/// Weight `j` is `scale[j / 16] * (codes[j] - zero) + offset[j / 16]`.
pub struct Unit {
    pub codes: [u8; UNIT],
    zero: f32,
    scale: [f32; 2],
    offset: [f32; 2],
}

impl Unit {
    fn centred(codes: [u8; UNIT], zero: f32, scale: [f32; 2]) -> Self {
        Self { codes, zero, scale, offset: [0.0; 2] }
    }

    pub fn decode(&self, out: &mut [f32]) {
        for (half, (weights, codes)) in out.chunks_mut(16).zip(self.codes.chunks(16)).enumerate() {
            for (weight, &code) in weights.iter_mut().zip(codes) {
                *weight = self.scale[half] * (f32::from(code) - self.zero) + self.offset[half];
            }
        }
    }
}

pub fn read(encoding: Encoding, row: &[u8], cols: usize, index: usize) -> Unit {
    let weights = encoding.row_multiple();
    let block = || &row[encoding.row_bytes(index * UNIT / weights * weights)..];
    match encoding {
        Encoding::Q4_0 => q4_0(block()),
        Encoding::Q5_0 => q5_0(block()),
        Encoding::Q8_0 => q8_0(block()),
        Encoding::Q4_K => q4_k(block(), index % 8),
        Encoding::Q6_K => q6_k(block(), index % 8),
        Encoding::NBits(layout) => nbits(layout, row, cols, index),
        Encoding::F32 | Encoding::F16 | Encoding::BF16 | Encoding::Raw(_) => unreachable!("only blocks have codes"),
    }
}

fn half_at(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32()
}

/// Code `j` of 32 whose first half is in the low nibbles.
fn split_nibble(bytes: &[u8], j: usize) -> u8 {
    (bytes[j % 16] >> (j / 16 * 4)) & 15
}

fn q4_0(block: &[u8]) -> Unit {
    Unit::centred(from_fn(|j| split_nibble(&block[2..], j)), 8.0, [half_at(block, 0); 2])
}

fn q5_0(block: &[u8]) -> Unit {
    let fifth_bit = |j: usize| (block[2 + j / 8] >> (j % 8)) & 1;
    Unit::centred(from_fn(|j| split_nibble(&block[6..], j) | fifth_bit(j) << 4), 16.0, [half_at(block, 0); 2])
}

fn q8_0(block: &[u8]) -> Unit {
    Unit::centred(from_fn(|j| block[2 + j] ^ 0x80), 128.0, [half_at(block, 0); 2])
}

/// The 6-bit scale and minimum of one of a Q4_K block's eight units.
pub fn q4_k_factors(block: &[u8], unit: usize) -> [u8; 2] {
    let packed = &block[4..16];
    match unit {
        0..4 => [packed[unit] & 63, packed[unit + 4] & 63],
        _ => {
            [(packed[unit + 4] & 15) | (packed[unit - 4] >> 6) << 4, (packed[unit + 4] >> 4) | (packed[unit] >> 6) << 4]
        }
    }
}

fn q4_k(block: &[u8], unit: usize) -> Unit {
    let [scale, minimum] = q4_k_factors(block, unit).map(f32::from);
    Unit {
        codes: from_fn(|j| (block[16 + unit / 2 * 32 + j] >> (unit % 2 * 4)) & 15),
        zero: 0.0,
        scale: [half_at(block, 0) * scale; 2],
        offset: [-half_at(block, 2) * minimum; 2],
    }
}

fn q6_k(block: &[u8], unit: usize) -> Unit {
    let (half, quarter) = (unit / 4, unit % 4);
    let low = |j: usize| (block[half * 64 + quarter % 2 * 32 + j] >> (quarter / 2 * 4)) & 15;
    let high = |j: usize| (block[128 + half * 32 + j] >> (quarter * 2)) & 3;
    let scale = from_fn(|i| half_at(block, 208) * f32::from(block[192 + unit * 2 + i].cast_signed()));
    Unit::centred(from_fn(|j| low(j) | high(j) << 4), 32.0, scale)
}

fn nbits(layout: NBits, row: &[u8], cols: usize, index: usize) -> Unit {
    let nibble = |bytes: &[u8], j: usize| bytes.get(j / 2).map(|&byte| (layout.unsigned(byte) >> (j % 2 * 4)) & 15);
    let [code_bytes, scale_bytes, _] = layout.sections(cols);
    let (codes, rest) = row.split_at(code_bytes);
    let (scales, zero_points) = rest.split_at(scale_bytes);
    let blocks = [0, 16].map(|j| (index * UNIT + j).min(cols - 1) / layout.block);
    let scale = blocks.map(|block| match layout.half_scales {
        true => half_at(scales, block * 2),
        false => f32::from_le_bytes(scales.as_chunks().0[block]),
    });
    Unit {
        codes: from_fn(|j| nibble(codes, index * UNIT + j).unwrap_or(0)),
        zero: 0.0,
        scale,
        offset: from_fn(|i| -scale[i] * f32::from(nibble(zero_points, blocks[i]).unwrap_or(8))),
    }
}
