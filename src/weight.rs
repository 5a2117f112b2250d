//! A weight is a reference: byte ranges, an encoding, and a recipe to apply while it streams.
//!
//! Equal recipes are the same weight, which is how tied weights come to be stored once.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::rc::Rc;

use futures::future::{FutureExt, LocalBoxFuture};

use crate::encoding::{Conversion, Encoding, NBits};
use crate::error::{Result, ensure};
use crate::source::{Bytes, File};

/// About how many bytes of a weight are in memory at once.
const PIECE: usize = 2 << 20;

/// Each piece of a transposed weight costs a pass over all of it, so there should be few.
const TRANSPOSED_PIECE: usize = 32 << 20;

/// Keeps every size that derives from one row within 32 bits.
const MAX_COLS: u64 = 1 << 24;
const MAX_ROWS: u64 = 1 << 28;

/// Bytes that are known to lie within their file.
#[derive(Clone)]
pub struct Span {
    file: Rc<dyn File>,
    range: Range<u64>,
}

impl Span {
    pub fn new(file: &Rc<dyn File>, offset: u64, length: u64) -> Result<Self> {
        Ok(Self { file: file.clone(), range: file.range(offset, length)? })
    }

    pub fn of_bytes(data: Vec<u8>) -> Self {
        Self { range: 0..data.len() as u64, file: Rc::new(Bytes { name: "a constant".into(), data }) }
    }

    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Reads `rows` of a table whose rows have `row_bytes`.
    pub async fn read(&self, rows: &Range<usize>, row_bytes: usize) -> Result<Vec<u8>> {
        self.file.read(self.range.start + rows.start as u64 * row_bytes as u64, rows.len() * row_bytes).await
    }

    /// Orders spans as their bytes lie in the files.
    pub fn position(&self) -> (&str, u64) {
        (self.file.name(), self.range.start)
    }

    pub fn expect(&self) {
        self.file.expect(self.range.clone());
    }

    pub async fn prefetch(&self) -> Result<()> {
        self.file.prefetch(self.range.clone()).await
    }

    fn identity(&self) -> (*const (), &Range<u64>) {
        (Rc::as_ptr(&self.file).cast(), &self.range)
    }
}

impl PartialEq for Span {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Span {}

impl Hash for Span {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Weight {
    pub rows: usize,
    pub cols: usize,
    pub encoding: Encoding,
    recipe: Rc<Recipe>,
}

#[derive(PartialEq, Eq, Hash)]
enum Recipe {
    /// Each row is the same row of each of these tables, joined. Most weights have one.
    Stored(Vec<(Span, usize)>),
    Stack(Vec<Weight>),
    Interleave([Weight; 2]),
    Convert(Weight, Conversion),
    Transpose(Weight),
    /// Row `p` is the cosine or sine of `p` times each frequency, given by its bits.
    Angles {
        frequencies: Vec<u32>,
        sine: bool,
    },
    Computed(Computed),
}

/// Works out F32 rows from other weights. Later layers define how.
pub trait Computation: Any {
    fn sources(&self) -> Vec<&Weight>;
    fn read(&self, rows: Range<usize>) -> LocalBoxFuture<'_, Result<Vec<u8>>>;
    fn equals(&self, other: &dyn Any) -> bool;
}

struct Computed(Box<dyn Computation>);

impl PartialEq for Computed {
    fn eq(&self, other: &Self) -> bool {
        self.0.equals(&*other.0)
    }
}

impl Eq for Computed {}

impl Hash for Computed {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.sources().hash(state);
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}x{}", self.encoding, self.rows, self.cols)
    }
}

impl Weight {
    /// The rows and columns of a tensor of `shape`, whose last axis runs along a row.
    pub fn measure(shape: &[u64], encoding: Encoding) -> Result<(usize, usize)> {
        let (&cols, outer) = shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().fold(1, |rows: u64, &size| rows.saturating_mul(size));
        ensure!(
            (1..=MAX_COLS).contains(&cols) && (1..=MAX_ROWS).contains(&rows),
            InvalidModel,
            "its shape {shape:?} is empty or too large"
        );
        let multiple = encoding.row_multiple();
        ensure!(
            cols.is_multiple_of(multiple as u64),
            InvalidModel,
            "its rows of {cols} are no multiple of {encoding:?}'s block of {multiple}"
        );
        Ok((rows as usize, cols as usize))
    }

    pub fn stored(shape: &[u64], encoding: Encoding, span: Span) -> Result<Self> {
        let (rows, cols) = Self::measure(shape, encoding)?;
        Self::joined(rows, cols, encoding, vec![(span, encoding.row_bytes(cols))])
    }

    /// `sections` are the codes, the scales and, if the layout has them, the zero points.
    pub fn nbits(shape: [u64; 2], layout: NBits, sections: Vec<Span>) -> Result<Self> {
        let (rows, cols) = Self::measure(&shape, Encoding::NBits(layout))?;
        Self::joined(rows, cols, Encoding::NBits(layout), sections.into_iter().zip(layout.sections(cols)).collect())
    }

    fn joined(rows: usize, cols: usize, encoding: Encoding, tables: Vec<(Span, usize)>) -> Result<Self> {
        for (span, row_bytes) in &tables {
            let (found, wanted) = (span.length(), rows as u64 * *row_bytes as u64);
            ensure!(
                found == wanted,
                InvalidModel,
                "it has {found} bytes where {rows}x{cols} {encoding:?} needs {wanted}"
            );
        }
        Ok(Self { rows, cols, encoding, recipe: Rc::new(Recipe::Stored(tables)) })
    }

    /// The cosine and sine tables of rotary position embedding. They are computed on the host
    /// because WGSL promises no accuracy for large angles.
    pub fn rotary_tables(frequencies: &[f32], positions: usize) -> [Self; 2] {
        [false, true].map(|sine| {
            let recipe = Recipe::Angles { frequencies: frequencies.iter().map(|f| f.to_bits()).collect(), sine };
            Self { rows: positions, cols: frequencies.len(), encoding: Encoding::F32, recipe: Rc::new(recipe) }
        })
    }

    pub fn computed(rows: usize, cols: usize, how: impl Computation) -> Self {
        Self { rows, cols, encoding: Encoding::F32, recipe: Rc::new(Recipe::Computed(Computed(Box::new(how)))) }
    }

    /// Whether rows of the two can be put in one weight.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.cols, self.encoding) == (other.cols, other.encoding)
    }

    /// One below the other. All must be alike.
    pub fn stack(parts: Vec<Self>) -> Self {
        let Self { cols, encoding, .. } = parts[0];
        Self { rows: parts.iter().map(|part| part.rows).sum(), cols, encoding, recipe: Rc::new(Recipe::Stack(parts)) }
    }

    /// Rows of the two in turn. They must be alike and equally tall.
    pub fn interleave(&self, other: &Self) -> Self {
        Self { rows: self.rows * 2, recipe: Rc::new(Recipe::Interleave([self.clone(), other.clone()])), ..*self }
    }

    pub fn convert(&self, to: Conversion) -> Self {
        match self.encoding == to.encoding() {
            true => self.clone(),
            false => Self { encoding: to.encoding(), recipe: Rc::new(Recipe::Convert(self.clone(), to)), ..*self },
        }
    }

    /// `None` unless it is of floats.
    pub fn transpose(&self) -> Option<Self> {
        self.encoding.is_float().then(|| match &*self.recipe {
            Recipe::Transpose(original) => original.clone(),
            _ => Self { rows: self.cols, cols: self.rows, recipe: Rc::new(Recipe::Transpose(self.clone())), ..*self },
        })
    }

    pub fn row_bytes(&self) -> usize {
        self.encoding.row_bytes(self.cols)
    }

    pub fn spans(&self) -> Vec<&Span> {
        match &*self.recipe {
            Recipe::Stored(tables) => tables.iter().map(|(span, _)| span).collect(),
            Recipe::Stack(parts) => parts.iter().flat_map(Self::spans).collect(),
            Recipe::Interleave(parts) => parts.iter().flat_map(Self::spans).collect(),
            Recipe::Convert(source, _) | Recipe::Transpose(source) => source.spans(),
            Recipe::Angles { .. } => Vec::new(),
            Recipe::Computed(how) => how.0.sources().into_iter().flat_map(Self::spans).collect(),
        }
    }

    fn is_transposed(&self) -> bool {
        match &*self.recipe {
            Recipe::Stored(_) | Recipe::Angles { .. } => false,
            Recipe::Stack(parts) => parts.iter().any(Self::is_transposed),
            Recipe::Interleave(parts) => parts.iter().any(Self::is_transposed),
            Recipe::Convert(source, _) => source.is_transposed(),
            Recipe::Transpose(_) => true,
            Recipe::Computed(how) => how.0.sources().into_iter().any(Self::is_transposed),
        }
    }

    /// Cuts `rows` into runs small enough to hold in memory. All but the last are whole words.
    pub fn pieces(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let bytes = if self.is_transposed() { TRANSPOSED_PIECE } else { PIECE };
        let step = (bytes / self.row_bytes()).max(1).next_multiple_of(4);
        rows.clone().step_by(step).map(move |start| start..rows.end.min(start + step))
    }

    pub fn read(&self, rows: Range<usize>) -> LocalBoxFuture<'_, Result<Vec<u8>>> {
        async move {
            match &*self.recipe {
                Recipe::Stored(tables) => read_joined(tables, rows).await,
                Recipe::Stack(parts) => read_stacked(parts, rows).await,
                Recipe::Interleave(parts) => read_interleaved(parts, rows).await,
                Recipe::Convert(source, to) => read_converted(source, *to, rows).await,
                Recipe::Transpose(source) => read_columns(source, rows).await,
                Recipe::Computed(how) => how.0.read(rows).await,
                Recipe::Angles { frequencies, sine } => {
                    let wave = if *sine { f32::sin } else { f32::cos };
                    let angles =
                        rows.flat_map(|row| frequencies.iter().map(move |&bits| row as f32 * f32::from_bits(bits)));
                    Ok(angles.flat_map(|angle| wave(angle).to_le_bytes()).collect())
                }
            }
        }
        .boxed_local()
    }

    pub async fn floats(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        Ok(bytemuck::pod_collect_to_vec(&self.convert(Conversion::F32).read(rows).await?))
    }
}

async fn read_joined(tables: &[(Span, usize)], rows: Range<usize>) -> Result<Vec<u8>> {
    if let [(span, row_bytes)] = tables {
        return span.read(&rows, *row_bytes).await;
    }
    let mut parts = Vec::new();
    for (span, row_bytes) in tables {
        parts.push((span.read(&rows, *row_bytes).await?, *row_bytes));
    }
    let mut data = Vec::with_capacity(parts.iter().map(|(part, _)| part.len()).sum());
    for row in 0..rows.len() {
        parts.iter().for_each(|(part, row_bytes)| data.extend(&part[row * row_bytes..][..*row_bytes]));
    }
    Ok(data)
}

async fn read_stacked(parts: &[Weight], rows: Range<usize>) -> Result<Vec<u8>> {
    let (mut data, mut first) = (Vec::new(), 0);
    for part in parts {
        let within = |row: usize| row.saturating_sub(first).min(part.rows);
        data.extend(part.read(within(rows.start)..within(rows.end)).await?);
        first += part.rows;
    }
    Ok(data)
}

async fn read_interleaved([even, odd]: &[Weight; 2], rows: Range<usize>) -> Result<Vec<u8>> {
    let (pairs, row_bytes) = (rows.start / 2..rows.end.div_ceil(2), even.row_bytes());
    let parts = [even.read(pairs.clone()).await?, odd.read(pairs.clone()).await?];
    let mut data = Vec::with_capacity(rows.len() * row_bytes);
    rows.for_each(|row| data.extend(&parts[row % 2][(row / 2 - pairs.start) * row_bytes..][..row_bytes]));
    Ok(data)
}

async fn read_converted(source: &Weight, to: Conversion, rows: Range<usize>) -> Result<Vec<u8>> {
    let (mut data, mut floats) = (Vec::new(), vec![0.0; source.cols]);
    for piece in source.pieces(rows) {
        for row in source.read(piece).await?.chunks_exact(source.row_bytes()) {
            source.encoding.decode_row(row, &mut floats);
            to.encode_row(&floats, &mut data);
        }
    }
    Ok(data)
}

/// Passes over the whole source, since each of its rows holds a part of every column.
async fn read_columns(source: &Weight, columns: Range<usize>) -> Result<Vec<u8>> {
    let size = source.encoding.row_bytes(1);
    let mut data = vec![0; columns.len() * source.rows * size];
    for piece in source.pieces(0..source.rows) {
        for (index, row) in piece.clone().zip(source.read(piece).await?.chunks_exact(source.row_bytes())) {
            for (column, element) in row[columns.start * size..columns.end * size].chunks_exact(size).enumerate() {
                data[(column * source.rows + index) * size..][..size].copy_from_slice(element);
            }
        }
    }
    Ok(data)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(shape: [u64; 2], values: &[f32]) -> Weight {
        Weight::stored(&shape, Encoding::F32, Span::of_bytes(bytemuck::pod_collect_to_vec(values))).unwrap()
    }

    /// Pieces may start and end at any row.
    fn assert_rows(weight: &Weight, expected: &[f32]) {
        for start in 0..weight.rows {
            for end in start..=weight.rows {
                let read: Vec<f32> =
                    bytemuck::pod_collect_to_vec(&pollster::block_on(weight.read(start..end)).unwrap());
                assert_eq!(read, expected[start * weight.cols..end * weight.cols], "rows {start}..{end}");
            }
        }
    }

    #[test]
    fn recipes_give_any_run_of_rows() {
        let (a, b) = (table([2, 3], &[1., 2., 3., 4., 5., 6.]), table([2, 3], &[7., 8., 9., 10., 11., 12.]));
        assert_rows(&Weight::stack(vec![b.clone(), a.clone()]), &[7., 8., 9., 10., 11., 12., 1., 2., 3., 4., 5., 6.]);
        assert_rows(&a.interleave(&b), &[1., 2., 3., 7., 8., 9., 4., 5., 6., 10., 11., 12.]);
        assert_rows(&a.transpose().unwrap(), &[1., 4., 2., 5., 3., 6.]);
        assert_eq!(a.transpose().unwrap().transpose(), Some(a));
    }

    #[test]
    fn absurd_shapes_are_refused() {
        for shape in [&[0, 32][..], &[u64::MAX, 32], &[1 << 40, 1 << 40, 32], &[1, 1 << 40], &[4, 33]] {
            assert!(Weight::measure(shape, Encoding::Q4_0).is_err(), "{shape:?}");
        }
    }
}
