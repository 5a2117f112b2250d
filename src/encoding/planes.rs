//! Repacks rows into the two aligned planes that the decoders in `wgsl/units/` read.
//!
//! File blocks are only 2-byte aligned, while WGSL loads words, and is fastest on `vec4<u32>`.
//! The code plane holds a whole number of those per unit; the side plane holds all the rest.

use std::array::from_fn;

use super::{Encoding, UNIT, unit};

#[derive(Default)]
pub struct Planes {
    pub codes: Vec<u8>,
    pub side: Vec<u8>,
}

impl Encoding {
    /// Bytes of one row in the code plane and in the side plane.
    pub fn plane_bytes(self, cols: usize) -> [usize; 2] {
        let units = cols.div_ceil(UNIT);
        let (unit_bytes, side) = match self {
            Self::F32 => (128, 0),
            Self::F16 | Self::BF16 => (64, 0),
            Self::Raw(bytes) => (UNIT * bytes, 0),
            Self::Q4_0 => (16, units * 2),
            Self::Q5_0 => (16, units * 6),
            Self::Q8_0 => (32, units * 2),
            Self::Q4_K => (16, units / 8 * 20),
            Self::Q6_K => (16, units / 8 * 82),
            Self::NBits(nbits) => (16, nbits.sections(cols)[1..].iter().sum()),
        };
        [units * unit_bytes, side.next_multiple_of(4)]
    }

    pub fn repack(self, rows: &[u8], cols: usize) -> Planes {
        let [code_bytes, side_bytes] = self.plane_bytes(cols);
        let rows = rows.chunks_exact(self.row_bytes(cols));
        let mut planes = Planes {
            codes: Vec::with_capacity(rows.len() * code_bytes),
            side: Vec::with_capacity(rows.len() * side_bytes),
        };
        for (index, row) in rows.enumerate() {
            self.repack_row(row, cols, &mut planes);
            planes.codes.resize((index + 1) * code_bytes, 0);
            planes.side.resize((index + 1) * side_bytes, 0);
        }
        planes
    }

    fn repack_row(self, row: &[u8], cols: usize, Planes { codes, side }: &mut Planes) {
        let units = (0..cols.div_ceil(UNIT)).map(|index| unit::read(self, row, cols, index).codes);
        let blocks = row.chunks_exact(self.row_bytes(self.row_multiple()));
        match self {
            Self::F32 | Self::F16 | Self::BF16 | Self::Raw(_) => codes.extend(row),
            Self::Q4_0 | Self::Q8_0 => blocks.for_each(|block| {
                side.extend(&block[..2]);
                codes.extend(&block[2..]);
            }),
            Self::Q5_0 => {
                for unit in units {
                    codes.extend(low_nibbles(&unit));
                    side.extend(high_bits(&unit, 1));
                }
                blocks.for_each(|block| side.extend(&block[..2]));
            }
            Self::Q4_K => {
                codes.extend(units.flat_map(|unit| low_nibbles(&unit)));
                for block in blocks {
                    side.extend(&block[..4]);
                    side.extend((0..8).flat_map(|index| unit::q4_k_factors(block, index)));
                }
            }
            Self::Q6_K => {
                for unit in units {
                    codes.extend(low_nibbles(&unit));
                    side.extend(unit.chunks(16).flat_map(|half| high_bits(half, 2)));
                }
                blocks.clone().for_each(|block| side.extend(&block[192..208]));
                blocks.for_each(|block| side.extend(&block[208..]));
            }
            Self::NBits(nbits) => {
                codes.extend(units.flat_map(|unit| low_nibbles(&unit)));
                let [code_bytes, scale_bytes, _] = nbits.sections(cols);
                let (scales, zero_points) = row[code_bytes..].split_at(scale_bytes);
                side.extend(scales);
                side.extend(zero_points.iter().map(|&byte| nbits.unsigned(byte)));
            }
        }
    }
}

/// Q4_0's order, in which one mask of a word gives four consecutive codes.
pub(super) fn low_nibbles(codes: &[u8; UNIT]) -> [u8; 16] {
    from_fn(|j| (codes[j] & 15) | codes[j + 16] << 4)
}

/// The bits above the nibble, as a word in which one shift and mask gives those of four consecutive codes.
fn high_bits(codes: &[u8], bits: usize) -> [u8; 4] {
    from_fn(|lane| {
        codes.chunks(4).enumerate().fold(0, |byte, (quad, codes)| byte | (codes[lane] >> 4) << (quad * bits))
    })
}
