//! How a row of weights is laid out in bytes: in a file, and repacked for the GPU.
//!
//! Rows are independent, so a weight can be read, converted and uploaded a few rows at a time.

mod planes;
mod quantize;
mod unit;

use half::{bf16, f16};

pub use quantize::Conversion;

/// Kernels decode a row in units of this many weights.
pub const UNIT: usize = 32;

#[allow(non_camel_case_types, reason = "these are the formats' own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    F32,
    F16,
    BF16,
    Q4_0,
    Q5_0,
    Q8_0,
    Q4_K,
    Q6_K,
    NBits(NBits),
    /// Integers of this many bytes, which are passed on as they are.
    Raw(usize),
}

/// ONNX's 4-bit blocks. A row is its codes, then its scales, then its packed zero points.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NBits {
    pub block: usize,
    pub half_scales: bool,
    pub zero_points: bool,
    /// Codes and zero points are from -8 to 7.
    pub signed: bool,
}

impl NBits {
    /// Adds 8 to both nibbles if they are signed. Codes and zero points move together, so no weight changes.
    fn unsigned(self, byte: u8) -> u8 {
        if self.signed { byte ^ 0x88 } else { byte }
    }

    /// Bytes of a row's codes, scales and zero points.
    pub fn sections(self, cols: usize) -> [usize; 3] {
        let blocks = cols.div_ceil(self.block);
        let scale_bytes = if self.half_scales { 2 } else { 4 };
        [blocks * self.block / 2, blocks * scale_bytes, if self.zero_points { blocks.div_ceil(2) } else { 0 }]
    }
}

impl Encoding {
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// A row's length must be a multiple of this.
    pub fn row_multiple(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::BF16 | Self::NBits(_) | Self::Raw(_) => 1,
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 => 32,
            Self::Q4_K | Self::Q6_K => 256,
        }
    }

    pub fn row_bytes(self, cols: usize) -> usize {
        let block_bytes = match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::Raw(bytes) => bytes,
            Self::Q4_0 => 18,
            Self::Q5_0 => 22,
            Self::Q8_0 => 34,
            Self::Q4_K => 144,
            Self::Q6_K => 210,
            Self::NBits(nbits) => return nbits.sections(cols).iter().sum(),
        };
        cols / self.row_multiple() * block_bytes
    }

    pub fn decode_row(self, row: &[u8], out: &mut [f32]) {
        fn floats<const N: usize>(row: &[u8], out: &mut [f32], read: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(row.as_chunks().0).for_each(|(weight, &bytes)| *weight = read(bytes));
        }
        match self {
            Self::F32 => floats(row, out, f32::from_le_bytes),
            Self::F16 => floats(row, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Self::BF16 => floats(row, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            _ => {
                let cols = out.len();
                for (index, weights) in out.chunks_mut(UNIT).enumerate() {
                    unit::read(self, row, cols, index).decode(weights);
                }
            }
        }
    }
}
