//! ONNX tensors: inline, in an external file, or as lists of numbers.

use std::collections::HashMap;
use std::fmt;

use lanecast_base::{Result, ensure, error};

use super::wire::Field::{Number, Until};
use super::{FunctionProto, MAX_RANK, NodeProto, OnnxHeader, Parser};
use crate::source::{Location, sibling};
use crate::weight::Span;

/// Tensors of up to this many elements are read with the header: they are shapes, axes and scalars.
const SMALL: u64 = 16;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ElementType(pub u64);

/// By number: the name, and the bits of those that we can read.
const ELEMENTS: [(&str, u64); 27] = [
    ("UNDEFINED", 0),
    ("FLOAT", 32),
    ("UINT8", 8),
    ("INT8", 8),
    ("UINT16", 16),
    ("INT16", 16),
    ("INT32", 32),
    ("INT64", 64),
    ("STRING", 0),
    ("BOOL", 8),
    ("FLOAT16", 16),
    ("DOUBLE", 64),
    ("UINT32", 32),
    ("UINT64", 64),
    ("COMPLEX64", 0),
    ("COMPLEX128", 0),
    ("BFLOAT16", 16),
    ("FLOAT8E4M3FN", 8),
    ("FLOAT8E4M3FNUZ", 0),
    ("FLOAT8E5M2", 0),
    ("FLOAT8E5M2FNUZ", 0),
    ("UINT4", 4),
    ("INT4", 4),
    ("FLOAT4E2M1", 0),
    ("FLOAT8E8M0", 0),
    ("UINT2", 0),
    ("INT2", 0),
];

impl ElementType {
    pub const FLOAT: Self = Self(1);
    pub const UINT8: Self = Self(2);
    pub const FLOAT8E4M3FN: Self = Self(17);
    pub const UINT4: Self = Self(21);
    pub const INT4: Self = Self(22);

    fn row(self) -> Option<&'static (&'static str, u64)> {
        ELEMENTS.get(usize::try_from(self.0).ok()?)
    }

    pub fn bits(self) -> Option<u64> {
        self.row().map(|&(_, bits)| bits).filter(|&bits| bits > 0)
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.row() {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "type {}", self.0),
        }
    }
}

/// An index into `OnnxHeader::tensors`.
#[derive(Clone, Copy)]
pub struct TensorId(pub usize);

/// A tensor as the header describes it.
#[derive(Default)]
pub struct Declared {
    pub name: String,
    pub element: ElementType,
    pub shape: Vec<u64>,
    inline: Option<Span>,
    external: HashMap<String, String>,
}

#[derive(Clone)]
pub struct TensorProto {
    pub element: ElementType,
    pub shape: Vec<u64>,
    /// Little-endian and row-major.
    pub data: Span,
    /// The same bytes, if they are few.
    pub small: Option<Vec<u8>>,
}

impl Parser {
    pub(super) async fn tensor(&mut self, end: u64) -> Result<TensorId> {
        self.count_part()?;
        let mut tensor = Declared::default();
        let mut shape = Vec::new();
        let mut numbers = Vec::new();
        while let Some(field) = self.wire.next(end).await? {
            match field {
                (1, list) => self.wire.integers(list, &mut shape).await?,
                (2, Number(element)) => tensor.element = ElementType(element),
                // Packed floats are laid out as raw data is. Few are taken now, while they are at hand.
                (4 | 9 | 10, Until(end)) if end - self.wire.reader.position() <= SMALL * 8 => {
                    tensor.inline = Some(Span::of_bytes(self.wire.bytes(end).await?.to_vec()));
                }
                (4 | 9 | 10, Until(end)) => tensor.inline = Some(self.weights(end).await?),
                (4 | 5 | 7 | 10 | 11, list) => self.wire.integers(list, &mut numbers).await?,
                (8, Until(end)) => tensor.name = self.wire.text(end).await?,
                (13, Until(end)) => tensor.external.extend([self.key_and_value(end).await?]),
                (_, other) => self.wire.skip(other)?,
            }
        }
        self.wire.within(shape.len() as u64, MAX_RANK, "axes in a shape")?;
        let name = &tensor.name;
        ensure!(
            shape.iter().all(|&size| size >= 0),
            InvalidModel,
            "tensor {name}: its shape {shape:?} has a negative size"
        );
        tensor.shape = shape.into_iter().map(i64::cast_unsigned).collect();
        let width = tensor.element.bits().unwrap_or(8).div_ceil(8) as usize;
        let listed = numbers.iter().flat_map(|number| number.to_le_bytes().into_iter().take(width));
        tensor.inline.get_or_insert_with(|| Span::of_bytes(listed.collect()));
        self.tensors.push(tensor);
        Ok(TensorId(self.tensors.len() - 1))
    }

    /// Steps over inline weights. More headers lie among the next ones, so a slow source fetches those ahead.
    async fn weights(&mut self, end: u64) -> Result<Span> {
        const AHEAD: u64 = 16 << 20;
        let file = self.wire.reader.file().clone();
        let start = self.wire.reader.position();
        if file.size() > AHEAD {
            file.expect(end..file.size().min(end + AHEAD));
            file.prefetch(start..end.min(start + AHEAD)).await?;
        }
        self.wire.span(end)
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
}

impl OnnxHeader {
    /// The model's own function that a node calls, if it calls one.
    pub fn function_for(&self, node: &NodeProto) -> Option<&FunctionProto> {
        let called =
            |own: &&FunctionProto| own.name == node.op && own.domain == node.domain && own.overload == node.overload;
        self.functions.iter().find(called)
    }

    /// Opens the external files, and checks that every tensor has its bytes.
    pub async fn open_tensors(&self, location: &Location) -> Result<Vec<TensorProto>> {
        let mut tensors = Vec::new();
        for declared in &self.tensors {
            let tensor = declared.open(location, &self.path).await;
            tensors.push(tensor.map_err(|error| error.within(format_args!("tensor {}", declared.name)))?);
        }
        Ok(tensors)
    }
}

impl Declared {
    pub fn count(&self) -> u64 {
        self.shape.iter().fold(1, |count: u64, &size| count.saturating_mul(size))
    }

    /// `None` for a type that we cannot read.
    pub fn bytes(&self) -> Option<u64> {
        self.element.bits().map(|bits| self.count().saturating_mul(bits).div_ceil(8))
    }

    async fn open(&self, location: &Location, path: &str) -> Result<TensorProto> {
        let element = self.element;
        let shape = self.shape.clone();
        let length = self.bytes().unwrap_or(0);
        let data = match self.external.get("location") {
            Some(named) => {
                let number = |key| self.external.get(key).map(|text: &String| text.parse::<u64>()).transpose();
                let invalid = |cause| error!(InvalidModel, "its external offset or length is invalid: {cause}");
                let file = location.require(&sibling(path, named)?).await?;
                let length = number("length").map_err(invalid)?.unwrap_or(length);
                Span::new(&file, number("offset").map_err(invalid)?.unwrap_or(0), length)?
            }
            None => self.inline.clone().unwrap_or(Span::of_bytes(Vec::new())),
        };
        let found = data.length();
        ensure!(found == length, InvalidModel, "it has {found} bytes where {shape:?} {element} needs {length}");
        let small = if self.count() <= SMALL { Some(data.read(&(0..1), length as usize).await?) } else { None };
        Ok(TensorProto { element, shape, data, small })
    }
}
