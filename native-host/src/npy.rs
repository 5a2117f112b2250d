//! Tensors in NumPy's `.npy` format.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use lanecast::{Code, DType, Error, Result, Tensor};
use tempfile::NamedTempFile;

use crate::disk::{draft, io_error};

/// NumPy has no bfloat16, and saves that of `ml_dtypes` as two bytes of no type.
const TYPES: [(&str, DType); 12] = [
    ("b1", DType::Bool),
    ("i1", DType::I8),
    ("u1", DType::U8),
    ("i2", DType::I16),
    ("u2", DType::U16),
    ("i4", DType::I32),
    ("u4", DType::U32),
    ("i8", DType::I64),
    ("u8", DType::U64),
    ("f2", DType::F16),
    ("V2", DType::BF16),
    ("f4", DType::F32),
];

const MAGIC: &[u8] = b"\x93NUMPY";

pub fn read(path: &Path) -> Result<Tensor> {
    let invalid = |problem: String| Error::new(Code::InvalidArgument, format!("{} {problem}", path.display()));
    let file = std::fs::read(path).map_err(io_error(path))?;
    let (header, data) = Header::split(&file).ok_or_else(|| invalid("is not a .npy file of numbers".into()))?;
    let known = TYPES.into_iter().find(|(code, _)| header.element.get(1..) == Some(code));
    let (_, dtype) = known.ok_or_else(|| {
        invalid(format!(
            "holds {}; it must hold bool, integers, float16 or float32, as from astype(\"float32\")",
            header.element
        ))
    })?;
    let needed = header.shape.iter().fold(dtype.bytes(), |bytes, &size| bytes.saturating_mul(size));
    if data.len() != needed {
        return Err(invalid(format!("has {} bytes, where {dtype}{:?} needs {needed}", data.len(), header.shape)));
    }
    let mut data = if header.column_major { row_major(data, &header.shape, dtype.bytes()) } else { data.to_vec() };
    if header.element.starts_with('>') {
        data.chunks_mut(dtype.bytes()).for_each(<[u8]>::reverse);
    }
    Ok(Tensor { dtype, shape: header.shape, data: data.into() })
}

struct Header<'a> {
    element: &'a str,
    column_major: bool,
    shape: Vec<usize>,
}

impl<'a> Header<'a> {
    /// The header is a Python dictionary with three keys.
    fn split(file: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (length, rest) = match file.strip_prefix(MAGIC)? {
            [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
            [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
            _ => return None,
        };
        let (text, data) = rest.split_at_checked(length as usize)?;
        let text = str::from_utf8(text).ok()?;
        let value = |key: &str| Some(text.split_once(key)?.1.split_once(':')?.1.trim_start());
        let sizes = value("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
        let header = Self {
            element: value("descr")?.strip_prefix(['\'', '"'])?.split(['\'', '"']).next()?,
            column_major: value("fortran_order")?.starts_with("True"),
            shape: sizes.filter(|size| !size.is_empty()).map(|size| size.parse().ok()).collect::<Option<_>>()?,
        };
        Some((header, data))
    }
}

fn row_major(data: &[u8], shape: &[usize], element_bytes: usize) -> Vec<u8> {
    // Reading the digits of an index in reverse order gives its place in the other layout.
    let source =
        |index: usize| shape.iter().rev().fold((0, index), |(at, rest), size| (at * size + rest % size, rest / size)).0;
    (0..data.len() / element_bytes)
        .flat_map(|index| &data[source(index) * element_bytes..][..element_bytes])
        .copied()
        .collect()
}

/// Opened before the work, so that a bad path costs nothing. A file already there stays until `write` succeeds.
pub struct Output {
    path: PathBuf,
    file: NamedTempFile,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), file: draft(path).map_err(io_error(path))? })
    }

    pub fn write(mut self, dtype: DType, shape: &[usize], data: &[u8]) -> Result<()> {
        let code = TYPES.into_iter().find(|&(_, own)| own == dtype).map_or("", |(code, _)| code);
        let sizes: String = shape.iter().flat_map(|size| [size.to_string(), ", ".into()]).collect();
        let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
        // With the ten bytes before it and the newline after it, the header ends on a multiple of 64.
        let header = format!("{header:0$}\n", (header.len() + 11).next_multiple_of(64) - 11);
        let write = || -> io::Result<()> {
            self.file.write_all(&[MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes()].concat())?;
            self.file.write_all(data)?;
            self.file.persist(&self.path)?;
            Ok(())
        };
        write().map_err(io_error(&self.path))
    }
}
