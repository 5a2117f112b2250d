//! A weight is a reference: byte ranges, an encoding, and a recipe to apply while it streams.
//!
//! Equal recipes are the same weight, which is how tied weights come to be stored once.

mod members;
mod read;
mod runs;
mod span;
pub mod transfer;

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::rc::Rc;

use futures::future::LocalBoxFuture;
use lanecast_base::{Result, bail, ensure};
pub use members::{Member, Packing};
pub use runs::Run;
pub use span::Span;

use crate::encoding::{Conversion, Encoding, NBits};

/// About how many bytes of a weight are in memory at once.
const PIECE: usize = 2 << 20;

/// Each piece of a transposed weight costs a pass over all of it, so there should be few.
const TRANSPOSED_PIECE: usize = 32 << 20;

/// Keeps every size that derives from one row within 32 bits.
const MAX_COLS: u64 = 1 << 24;
const MAX_ROWS: u64 = 1 << 28;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Weight {
    pub rows: usize,
    pub cols: usize,
    pub encoding: Encoding,
    recipe: Rc<WeightRecipe>,
}

#[derive(PartialEq, Eq, Hash)]
enum WeightRecipe {
    Stored(Span),
    /// Each row is the same row of each of these, joined.
    Sections(Vec<Weight>),
    Stack(Vec<Weight>),
    Interleave([Weight; 2]),
    /// A stack, or two in turn, of different encodings. Matmuls read the members as they are.
    Mixed {
        members: Vec<Weight>,
        in_turn: bool,
        as_floats: Weight,
    },
    Convert(Weight, Conversion),
    Transpose(Weight),
    /// Row `p` is the amplitude times the cosine or sine of `p` times each frequency. Floats are given by their bits.
    Angles {
        frequencies: Vec<u32>,
        amplitude: u32,
        sine: bool,
    },
    Computed(Computed),
}

/// Works out rows from other weights. Later layers define how.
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
        let encodings: Vec<_> = self.members().iter().map(|member| format!("{:?}", member.encoding)).collect();
        write!(f, "{} {}x{}", encodings.join("+"), self.rows, self.cols)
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
        let found = span.length();
        let wanted = rows as u64 * encoding.row_bytes(cols) as u64;
        ensure!(found == wanted, InvalidModel, "it has {found} bytes where {rows}x{cols} {encoding:?} needs {wanted}");
        Ok(Self { rows, cols, encoding, recipe: Rc::new(WeightRecipe::Stored(span)) })
    }

    /// Some rows of a weight that lies in a file as it is.
    pub fn stored_rows(&self, rows: Range<usize>) -> Result<Self> {
        let WeightRecipe::Stored(span) = &*self.recipe else { bail!(Internal, "{self:?} is not stored") };
        let [start, length] = [rows.start, rows.len()].map(|rows| rows as u64 * self.row_bytes() as u64);
        Self::stored(&[rows.len() as u64, self.cols as u64], self.encoding, span.part(start, length)?)
    }

    /// The same elements of a weight that lies in a file as it is. `cols` divides their count.
    pub fn with_rows_of(&self, cols: usize) -> Result<Self> {
        let WeightRecipe::Stored(span) = &*self.recipe else { bail!(Internal, "{self:?} is not stored") };
        Self::stored(&[self.rows as u64 * self.cols as u64 / cols as u64, cols as u64], self.encoding, span.clone())
    }

    /// `sections` are equally tall, and have the rows that `NBits::sections` tells.
    pub fn nbits(cols: usize, layout: NBits, sections: Vec<Self>) -> Self {
        Self {
            rows: sections[0].rows,
            cols,
            encoding: Encoding::NBits(layout),
            recipe: Rc::new(WeightRecipe::Sections(sections)),
        }
    }

    /// The cosine and sine tables of rotary position embedding. They are computed on the host
    /// because WGSL promises no accuracy for large angles.
    pub fn rotary_tables(frequencies: &[f32], amplitude: f32, positions: usize) -> [Self; 2] {
        [false, true].map(|sine| {
            let bits = frequencies.iter().map(|frequency| frequency.to_bits()).collect();
            let recipe = WeightRecipe::Angles { frequencies: bits, amplitude: amplitude.to_bits(), sine };
            Self { rows: positions, cols: frequencies.len(), encoding: Encoding::F32, recipe: Rc::new(recipe) }
        })
    }

    pub fn computed(rows: usize, cols: usize, encoding: Encoding, how: impl Computation) -> Self {
        Self { rows, cols, encoding, recipe: Rc::new(WeightRecipe::Computed(Computed(Box::new(how)))) }
    }

    /// One below the other. They must be equally wide.
    pub fn stack(parts: Vec<Self>) -> Self {
        let Self { cols, encoding, .. } = parts[0];
        if parts.iter().all(|part| part.encoding == encoding) {
            let rows = parts.iter().map(|part| part.rows).sum();
            return Self { rows, cols, encoding, recipe: Rc::new(WeightRecipe::Stack(parts)) };
        }
        let runs = parts.chunk_by(|a, b| a.encoding == b.encoding).map(|run| Self::stack(run.to_vec()));
        Self::stack(parts.iter().map(|part| part.convert(Conversion::F32)).collect()).mixing(runs.collect(), false)
    }

    /// Rows of the two in turn. They must be equally wide and tall.
    pub fn interleave(&self, other: &Self) -> Self {
        let both = [self.clone(), other.clone()];
        if self.encoding == other.encoding {
            return Self { rows: self.rows * 2, recipe: Rc::new(WeightRecipe::Interleave(both)), ..*self };
        }
        self.convert(Conversion::F32).interleave(&other.convert(Conversion::F32)).mixing(both.into(), true)
    }

    fn mixing(self, members: Vec<Self>, in_turn: bool) -> Self {
        Self { recipe: Rc::new(WeightRecipe::Mixed { members, in_turn, as_floats: self.clone() }), ..self }
    }

    pub fn convert(&self, to: Conversion) -> Self {
        match self.encoding == to.encoding() {
            true => self.clone(),
            false => {
                Self { encoding: to.encoding(), recipe: Rc::new(WeightRecipe::Convert(self.clone(), to)), ..*self }
            }
        }
    }

    /// `None` unless it is of floats.
    pub fn transpose(&self) -> Option<Self> {
        self.encoding.is_float().then(|| match &*self.recipe {
            WeightRecipe::Transpose(original) => original.clone(),
            _ => Self {
                rows: self.cols,
                cols: self.rows,
                recipe: Rc::new(WeightRecipe::Transpose(self.clone())),
                ..*self
            },
        })
    }

    pub fn row_bytes(&self) -> usize {
        self.encoding.row_bytes(self.cols)
    }

    /// The weights that it is made from.
    fn sources(&self) -> Vec<&Self> {
        match &*self.recipe {
            WeightRecipe::Stored(_) | WeightRecipe::Angles { .. } => Vec::new(),
            WeightRecipe::Sections(parts) | WeightRecipe::Stack(parts) | WeightRecipe::Mixed { members: parts, .. } => {
                parts.iter().collect()
            }
            WeightRecipe::Interleave(parts) => parts.iter().collect(),
            WeightRecipe::Convert(source, _) | WeightRecipe::Transpose(source) => vec![source],
            WeightRecipe::Computed(how) => how.0.sources(),
        }
    }

    pub fn spans(&self) -> Vec<&Span> {
        match &*self.recipe {
            WeightRecipe::Stored(span) => vec![span],
            _ => self.sources().into_iter().flat_map(Self::spans).collect(),
        }
    }

    fn is_transposed(&self) -> bool {
        matches!(*self.recipe, WeightRecipe::Transpose(_)) || self.sources().into_iter().any(Self::is_transposed)
    }

    /// Cuts `rows` into runs small enough to hold in memory. All but the last are whole words.
    pub fn pieces(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let bytes = if self.is_transposed() { TRANSPOSED_PIECE } else { PIECE };
        let step = (bytes / self.row_bytes()).max(1).next_multiple_of(4);
        rows.clone().step_by(step).map(move |start| start..rows.end.min(start + step))
    }

    pub async fn floats(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        Ok(bytemuck::pod_collect_to_vec(&self.convert(Conversion::F32).read(rows).await?))
    }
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
        let a = table([2, 3], &[1., 2., 3., 4., 5., 6.]);
        let b = table([2, 3], &[7., 8., 9., 10., 11., 12.]);
        assert_rows(&Weight::stack(vec![b.clone(), a.clone()]), &[7., 8., 9., 10., 11., 12., 1., 2., 3., 4., 5., 6.]);
        assert_rows(&a.interleave(&b), &[1., 2., 3., 7., 8., 9., 4., 5., 6., 10., 11., 12.]);
        assert_rows(&b.stored_rows(1..2).unwrap(), &[10., 11., 12.]);
        assert_rows(&a.transpose().unwrap(), &[1., 4., 2., 5., 3., 6.]);
        let narrow = b.convert(Conversion::F16);
        assert_rows(
            &Weight::stack(vec![narrow.clone(), a.clone()]),
            &[7., 8., 9., 10., 11., 12., 1., 2., 3., 4., 5., 6.],
        );
        assert_rows(&a.interleave(&narrow), &[1., 2., 3., 7., 8., 9., 4., 5., 6., 10., 11., 12.]);
        assert_eq!(a.transpose().unwrap().transpose(), Some(a));
    }

    #[test]
    fn absurd_shapes_are_refused() {
        for shape in [&[0, 32][..], &[u64::MAX, 32], &[1 << 40, 1 << 40, 32], &[1, 1 << 40], &[4, 33]] {
            assert!(Weight::measure(shape, Encoding::Q4_0).is_err(), "{shape:?}");
        }
    }
}
