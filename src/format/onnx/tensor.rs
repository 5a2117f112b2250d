//! ONNX tensors: inline, in an external file, or as lists of numbers.

use std::collections::HashMap;
use std::fmt;

use super::Parser;
use super::wire::Field::{Number, Until};
use crate::error::{Error, Result, ensure, error};
use crate::source::sibling;
use crate::weight::Span;

/// Tensors of up to this many elements are read with the header: they are shapes, axes and scalars.
const SMALL: u64 = 16;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ElementType(pub u64);

impl ElementType {
    pub const FLOAT: Self = Self(1);
    pub const UINT8: Self = Self(2);
    pub const INT32: Self = Self(6);
    pub const INT64: Self = Self(7);
    pub const FLOAT16: Self = Self(10);
    pub const BFLOAT16: Self = Self(16);
    pub const UINT4: Self = Self(21);
    pub const INT4: Self = Self(22);

    fn bits(self) -> Option<u64> {
        match self {
            Self::UINT4 | Self::INT4 => Some(4),
            Self::UINT8 => Some(8),
            Self::FLOAT16 | Self::BFLOAT16 => Some(16),
            Self::FLOAT | Self::INT32 => Some(32),
            Self::INT64 => Some(64),
            _ => None,
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: &str = "UNDEFINED FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 \
            UINT64 COMPLEX64 COMPLEX128 BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ UINT4 INT4";
        match NAMES.split(' ').nth(self.0.min(255) as usize) {
            Some(name) => f.write_str(name),
            None => write!(f, "type {}", self.0),
        }
    }
}

#[derive(Clone)]
pub struct Tensor {
    pub element: ElementType,
    pub shape: Vec<u64>,
    /// Little-endian and row-major.
    pub data: Span,
    /// The same bytes, if they are few.
    pub small: Option<Vec<u8>>,
}

impl Parser<'_> {
    pub(super) async fn tensor(&mut self, end: u64) -> Result<(String, Tensor)> {
        let mut fields = Fields::default();
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, list) => self.wire.integers(list, &mut fields.shape).await?,
                (2, Number(element)) => fields.element = ElementType(element),
                // Packed floats are laid out as raw data is.
                (4 | 9, Until(end)) => fields.inline = Some(self.wire.span(end)?),
                (4 | 5 | 7, list) => self.wire.integers(list, &mut fields.numbers).await?,
                (8, Until(end)) => fields.name = self.wire.text(end).await?,
                (13, Until(end)) => fields.external.extend([self.key_and_value(end).await?]),
                (_, other) => self.wire.skip(other)?,
            }
        }
        let name = fields.name.clone();
        let tensor = self.resolve(fields).await.map_err(|error: Error| error.within(format_args!("tensor {name}")))?;
        Ok((name, tensor))
    }

    async fn key_and_value(&mut self, end: u64) -> Result<(String, String)> {
        let mut entry = (String::new(), String::new());
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, Until(end)) => entry.0 = self.wire.text(end).await?,
                (2, Until(end)) => entry.1 = self.wire.text(end).await?,
                (_, other) => self.wire.skip(other)?,
            }
        }
        Ok(entry)
    }

    async fn resolve(&self, Fields { element, shape, inline, numbers, external, .. }: Fields) -> Result<Tensor> {
        ensure!(shape.iter().all(|&size| size >= 0), InvalidModel, "its shape {shape:?} has a negative size");
        let shape: Vec<u64> = shape.into_iter().map(i64::cast_unsigned).collect();
        let count = shape.iter().fold(1, |count: u64, &size| count.saturating_mul(size));
        let length = element.bits().map(|bits| count.saturating_mul(bits).div_ceil(8));
        let data = match (external.get("location"), inline) {
            (Some(named), _) => {
                let number = |key| external.get(key).map(|text: &String| text.parse::<u64>()).transpose();
                let invalid = |cause| error!(InvalidModel, "its external offset or length is invalid: {cause}");
                let file = self.location.require(&sibling(self.path, named)?).await?;
                let length = number("length").map_err(invalid)?.or(length).unwrap_or(0);
                Span::new(&file, number("offset").map_err(invalid)?.unwrap_or(0), length)?
            }
            (None, Some(span)) => span,
            (None, None) => {
                let width = element.bits().unwrap_or(8).div_ceil(8) as usize;
                Span::of_bytes(numbers.iter().flat_map(|number| number.to_le_bytes().into_iter().take(width)).collect())
            }
        };
        let Some(length) = length else { return Ok(Tensor { element, shape, data, small: None }) };
        let found = data.length();
        ensure!(found == length, InvalidModel, "it has {found} bytes where {shape:?} {element} needs {length}");
        let small = if count <= SMALL { Some(data.read(&(0..1), length as usize).await?) } else { None };
        Ok(Tensor { element, shape, data, small })
    }
}

#[derive(Default)]
struct Fields {
    name: String,
    element: ElementType,
    shape: Vec<i64>,
    inline: Option<Span>,
    numbers: Vec<i64>,
    external: HashMap<String, String>,
}
