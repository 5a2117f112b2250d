//! A vector as it is stored: a scale, times codes whose largest is near 1.
//!
//! So any finite vector fits the f16 scales of quantized blocks, and no sum of a kernel overflows.

use half::f16;
use lanecast_base::{Result, ensure};
use lanecast_io::encoding::UNIT;

use crate::{Metric, Settings, Storage};

/// Of codes that are not all zero.
const LENGTHS: std::ops::RangeInclusive<f64> = 1e-6..=1e6;

const EXPONENT: u64 = 0x7ff << 52;

/// What the codes of a vector stand for.
#[derive(Clone, Copy)]
pub struct Factors {
    pub scale: f32,
    /// Of the codes, without the scale.
    pub length: f32,
}

pub fn length(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>().sqrt()
}

impl Settings {
    /// Of a vector to store, or of a query.
    pub(crate) fn check_vector(self, vector: &[f32]) -> Result<()> {
        let count = vector.len();
        let dimensions = self.dimensions;
        ensure!(count == dimensions, InvalidArgument, "the vector has {count} numbers, and the index {dimensions}");
        for (at, value) in vector.iter().enumerate() {
            ensure!(value.is_finite(), InvalidArgument, "number {at} of the vector is {value}, which is not finite");
        }
        let has_angle = self.metric != Metric::Cosine || vector.iter().any(|&value| value != 0.0);
        ensure!(has_angle, InvalidArgument, "the vector is all zeros, and so has no cosine with any other");
        Ok(())
    }

    /// Gives the scale and the codes. Rounding changes a vector's direction a little, but not its length.
    pub(crate) fn encode(self, vector: &[f32]) -> Result<(f32, Vec<u8>)> {
        self.check_vector(vector)?;
        let peak = vector.iter().fold(0.0, |peak, value| value.abs().max(peak));
        // Dividing by a power of two is exact.
        let unit = if peak > 0.0 { f64::from_bits(f64::from(peak).to_bits() & EXPONENT) } else { 1.0 };
        let mut scaled: Vec<f32> = vector.iter().map(|&value| (f64::from(value) / unit) as f32).collect();
        scaled.resize(self.cols(), 0.0);
        let mut codes = Vec::with_capacity(self.row_bytes());
        self.conversion().encode_row(&scaled, &mut codes);
        let correction = if peak > 0.0 { length(&scaled) / self.length_of(&codes) } else { 1.0 };
        Ok(((unit * correction) as f32, codes))
    }

    pub(crate) fn decode(self, codes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; self.cols()];
        self.encoding().decode_row(codes, &mut values);
        values
    }

    /// Opening an index does this for every vector, and in integers it is several times as fast as decoding.
    fn length_of(self, codes: &[u8]) -> f64 {
        let square = |code: i32| code * code;
        let scaled =
            |block: &[u8], sum: i32| f16::from_le_bytes([block[0], block[1]]).to_f64().powi(2) * f64::from(sum);
        let blocks = codes.chunks(self.encoding().row_bytes(UNIT));
        let q8 = |block: &[u8]| scaled(block, block[2..].iter().map(|&byte| square(byte.cast_signed().into())).sum());
        let pair = |&byte: &u8| square(i32::from(byte & 15) - 8) + square(i32::from(byte >> 4) - 8);
        let q4 = |block: &[u8]| scaled(block, block[2..].iter().map(pair).sum());
        match self.storage {
            Storage::F32 => length(&self.decode(codes)),
            Storage::Q8 => blocks.map(q8).sum::<f64>().sqrt(),
            Storage::Q4 => blocks.map(q4).sum::<f64>().sqrt(),
        }
    }

    fn is_padded_with_zeros(self, codes: &[u8]) -> bool {
        self.cols() == self.dimensions || self.decode(codes)[self.dimensions..].iter().all(|&value| value == 0.0)
    }

    /// `None` if these are no vector of such an index.
    pub(crate) fn factors(self, scale: f32, codes: &[u8]) -> Option<Factors> {
        let length = self.length_of(codes);
        let has_length = LENGTHS.contains(&length) || (length == 0.0 && self.metric != Metric::Cosine);
        let is_valid = has_length && scale > 0.0 && scale.is_finite() && self.is_padded_with_zeros(codes);
        is_valid.then_some(Factors { scale, length: length as f32 })
    }
}
