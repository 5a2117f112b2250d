//! The bytes of a `.npy` file, as little-endian elements in row-major order.

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's own limits.
const MAX_HEADER: usize = 10_000;
const MAX_RANK: usize = 64;

pub struct Array<T> {
    pub dtype: T,
    pub shape: Vec<usize>,
    pub data: Vec<u8>,
}

/// `types` are known by NumPy's codes, which end in the bytes of an element. An error completes a sentence
/// about the file.
pub fn parse<T: Copy>(file: &[u8], types: &[(&str, T)]) -> Result<Array<T>, String> {
    let (Header { element, column_major, shape }, data) = Header::split(file).ok_or("is not a .npy file of numbers")?;
    let known = types.iter().find(|(code, _)| element.get(1..) == Some(code));
    let (dtype, size) =
        known.and_then(|(code, dtype)| Some((*dtype, code[1..].parse::<usize>().ok()?))).ok_or_else(|| {
            format!(
                "holds {element}; it must hold bool, integers or floats of up to 64 bits, as from astype(\"float32\")"
            )
        })?;
    let needed = shape.iter().fold(size, |bytes, &length| bytes.saturating_mul(length));
    if data.len() != needed {
        return Err(format!("has {} bytes, where {shape:?} of {element} needs {needed}", data.len()));
    }
    let mut data = if column_major { row_major(data, &shape, size) } else { data.to_vec() };
    if element.starts_with('>') {
        data.chunks_mut(size).for_each(<[u8]>::reverse);
    }
    Ok(Array { dtype, shape, data })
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
        let (text, data) = rest.split_at_checked(length as usize).filter(|(text, _)| text.len() <= MAX_HEADER)?;
        let text = str::from_utf8(text).ok()?;
        let value = |key: &str| Some(text.split_once(key)?.1.split_once(':')?.1.trim_start());
        let sizes = value("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
        let header = Self {
            element: value("descr")?.strip_prefix(['\'', '"'])?.split(['\'', '"']).next()?,
            column_major: value("fortran_order")?.starts_with("True"),
            shape: sizes.filter(|size| !size.is_empty()).map(|size| size.parse().ok()).collect::<Option<_>>()?,
        };
        (header.shape.len() <= MAX_RANK).then_some((header, data))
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
