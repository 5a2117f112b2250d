//! The types of elements, and their bytes in files and at the edge of a graph.

use std::fmt;
use std::hash::{Hash, Hasher};

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// What a value means. It is computed, and stored between kernels, as its `widened` type.
/// The widened types are in the order in which mixed operands are promoted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DType {
    #[serde(rename = "bool")]
    Bool,
    #[serde(rename = "int8")]
    I8,
    #[serde(rename = "uint8")]
    U8,
    #[serde(rename = "int16")]
    I16,
    #[serde(rename = "uint16")]
    U16,
    #[serde(rename = "int32")]
    I32,
    #[serde(rename = "uint32")]
    U32,
    #[serde(rename = "int64")]
    I64,
    #[serde(rename = "uint64")]
    U64,
    #[serde(rename = "float16")]
    F16,
    #[serde(rename = "bfloat16")]
    BF16,
    #[serde(rename = "float32")]
    F32,
    /// WGSL has none, so only the interpreter computes with it.
    #[serde(rename = "float64")]
    F64,
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl DType {
    #[inline]
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    #[inline]
    pub fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::BF16)
    }

    #[inline]
    pub fn is_signed(self) -> bool {
        self.is_float() || matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Baseline WGSL has only 32-bit words.
    #[inline]
    pub fn widened(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            Self::Bool | Self::I8 | Self::U8 | Self::I16 | Self::U16 => Self::I32,
            wide => wide,
        }
    }

    /// The float in which a function of it, such as a root, is computed.
    pub fn real(self) -> Self {
        self.max(Self::F32)
    }

    /// The least and the greatest value.
    pub fn range(self) -> [Scalar; 2] {
        let unused = 64 - 8 * self.bytes();
        match self {
            _ if self.is_float() => [f32::NEG_INFINITY, f32::INFINITY].map(Scalar::from),
            Self::Bool => [0, 1].map(Scalar::Int),
            _ if self.is_signed() => [i64::MIN >> unused, i64::MAX >> unused].map(Scalar::Int),
            _ => [0, (u64::MAX >> unused).cast_signed()].map(Scalar::Int),
        }
    }

    /// Keeps the bits that an integer type has.
    pub fn wrap(self, value: i64) -> i64 {
        let unused = 64 - 8 * self.bytes();
        match self {
            Self::Bool => (value != 0).into(),
            _ if self.is_signed() => value << unused >> unused,
            _ => (value.cast_unsigned() << unused >> unused).cast_signed(),
        }
    }

    pub fn scalar_of_bits(self, bits: u64) -> Scalar {
        match self {
            Self::F64 => Scalar::Double(bits),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F16 => f16::from_bits(bits as u16).to_f32().into(),
            Self::BF16 => bf16::from_bits(bits as u16).to_f32().into(),
            _ => Scalar::Int(self.wrap(bits.cast_signed())),
        }
    }

    /// Floats round to nearest, ties to even.
    pub(crate) fn bits_of(self, value: Scalar) -> u64 {
        match self {
            Self::F64 => value.double().to_bits(),
            Self::F32 => value.float().to_bits().into(),
            Self::F16 => f16::from_f32(value.float()).to_bits().into(),
            Self::BF16 => bf16::from_f32(value.float()).to_bits().into(),
            _ => value.int().cast_unsigned(),
        }
    }

    /// Reads little-endian elements.
    pub fn decode(self, bytes: &[u8]) -> impl Iterator<Item = Scalar> {
        let bits = |element: &[u8]| element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        bytes.chunks_exact(self.bytes()).map(move |element| self.scalar_of_bits(bits(element)))
    }

    pub fn encode(self, values: impl IntoIterator<Item = Scalar>) -> Vec<u8> {
        let mut bytes = Vec::new();
        values.into_iter().for_each(|value| bytes.extend(&self.bits_of(value).to_le_bytes()[..self.bytes()]));
        bytes
    }
}

/// A float that is compared by its bits.
#[derive(Clone, Copy)]
pub struct Float(pub f32);

impl PartialEq for Float {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Float {}

impl Hash for Float {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

impl fmt::Debug for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One element of any type. A `U64` keeps its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    Int(i64),
    Float(Float),
    /// The bits of an f64.
    Double(u64),
}

impl From<f32> for Scalar {
    #[inline(always)]
    fn from(value: f32) -> Self {
        Self::Float(Float(value))
    }
}

impl Scalar {
    /// Not `From`, which would make a double of every literal.
    pub fn of_double(value: f64) -> Self {
        Self::Double(value.to_bits())
    }

    #[inline(always)]
    pub fn int(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value.0 as i64,
            Self::Double(bits) => f64::from_bits(bits) as i64,
        }
    }

    #[inline(always)]
    pub fn float(self) -> f32 {
        match self {
            Self::Int(value) => value as f32,
            Self::Float(value) => value.0,
            Self::Double(bits) => f64::from_bits(bits) as f32,
        }
    }

    #[inline(always)]
    pub fn double(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value.0.into(),
            Self::Double(bits) => f64::from_bits(bits),
        }
    }

    /// As ONNX's Cast: floats round or truncate, and integers wrap.
    pub fn cast(self, from: DType, to: DType) -> Self {
        match (self, to) {
            (Self::Int(bits), DType::F64) if from == DType::U64 => Self::of_double(bits.cast_unsigned() as f64),
            (Self::Int(bits), _) if from == DType::U64 && to.is_float() => {
                Self::from(bits.cast_unsigned() as f32).cast(DType::F32, to)
            }
            _ if to.is_float() => to.scalar_of_bits(to.bits_of(self)),
            (Self::Int(value), _) => Self::Int(to.wrap(value)),
            (_, DType::Bool) => Self::Int((self.double() != 0.0).into()),
            (_, DType::U64) => Self::Int((self.double() as u64).cast_signed()),
            _ => Self::Int(to.wrap(self.int())),
        }
    }
}
