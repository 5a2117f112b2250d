//! The buffers that outlive a step, and that both programs share.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::Size;
use crate::encoding::{Conversion, Encoding};
use crate::graph::{Bindings, DType, Dim, Numbers, Storage, TOKEN_AXIS, Type};
use crate::kernels::{BufferId, Tensor, WeightPart};
use crate::weight::Weight;

/// Rows of a weight, and the kept buffers that they go to.
pub struct Upload {
    pub weight: Weight,
    pub rows: Range<usize>,
    pub buffer: usize,
    /// Whether the rows are repacked into planes. If so, `buffer` takes the codes.
    pub repacked: bool,
    pub side: Option<usize>,
}

#[derive(Default)]
pub struct Kept {
    pub sizes: Vec<Size>,
    uploads: Vec<Upload>,
    /// The buffer of each input, by the input's index.
    pub inputs: HashMap<usize, usize>,
    states: HashMap<usize, usize>,
    /// The buffers of the states that are zero before the first token.
    pub recurrent: BTreeMap<usize, usize>,
    plain: HashMap<Weight, usize>,
    parts: HashMap<Weight, Vec<WeightPart>>,
    /// All literals share a buffer. Each has its offset there, in bytes.
    literals: HashMap<(Numbers, DType), usize>,
    literal_buffer: Option<usize>,
    literal_bytes: usize,
    /// Whether some depend on the symbols.
    pub literals_vary: bool,
    binding_limit: u64,
}

impl Kept {
    pub(super) fn new(binding_limit: u64) -> Self {
        Self { binding_limit, ..Self::default() }
    }

    /// Hands over the weights, keeping no reference to their files and what those have buffered.
    pub fn take_uploads(&mut self) -> Vec<Upload> {
        (self.plain, self.parts) = Default::default();
        std::mem::take(&mut self.uploads)
    }

    pub(super) fn input(&mut self, index: usize, stored: DType, shape: &[Dim]) -> Tensor {
        let bytes = Dim::product(shape) * stored.bytes();
        let buffer = *self.inputs.entry(index).or_insert_with(|| allocate(&mut self.sizes, bytes));
        Tensor::dense(BufferId::Kept(buffer), stored, shape)
    }

    pub(super) fn literal(&mut self, values: &Numbers, ty: &Type) -> Tensor {
        let element = ty.dtype.widened();
        let buffer = *self.literal_buffer.get_or_insert_with(|| allocate(&mut self.sizes, Dim::ZERO));
        let offset = *self.literals.entry((values.clone(), element)).or_insert_with(|| {
            let offset = self.literal_bytes;
            self.literal_bytes += (values.len() * element.bytes()).next_multiple_of(16);
            self.literals_vary |= values.iter().any(|value| value.scalar().is_none());
            offset
        });
        self.sizes[buffer] = Size(vec![self.literal_bytes.into()]);
        Tensor {
            offset: (offset / element.bytes()).into(),
            ..Tensor::dense(BufferId::Kept(buffer), element, &ty.shape)
        }
    }

    /// The literals' buffer, and what it holds.
    pub fn literals(&self, at: Bindings) -> Option<(usize, Vec<u8>)> {
        let mut bytes = vec![0; self.literal_bytes];
        for ((values, element), &offset) in &self.literals {
            let encoded = element.encode(values.iter().map(|value| value.at(at)));
            bytes[offset..][..encoded.len()].copy_from_slice(&encoded);
        }
        Some((self.literal_buffer?, bytes))
    }

    /// A state as it is after the step. Tokens are its outermost axis, so that it grows, and is
    /// cut back, without anything moving.
    pub(super) fn state(&mut self, index: usize, ty: &Type, storage: Storage) -> Tensor {
        let mut shape = ty.shape.clone();
        shape[TOKEN_AXIS] = Dim::total();
        let bytes = Dim::product(&shape) * storage.dtype().bytes();
        let buffer = *self.states.entry(index).or_insert_with(|| allocate(&mut self.sizes, bytes));
        Tensor::ordered(BufferId::Kept(buffer), storage.dtype(), &shape, &[TOKEN_AXIS, 0, 1, 3])
    }

    pub(super) fn recurrent(&mut self, index: usize, ty: &Type) -> Tensor {
        let (element, count) = (ty.dtype.widened(), Dim::product(&ty.shape));
        let buffer = *self.recurrent.entry(index).or_insert_with(|| allocate(&mut self.sizes, count * element.bytes()));
        Tensor::dense(BufferId::Kept(buffer), element, &ty.shape)
    }

    /// A constant as an ordinary tensor, stored as in its file unless that is in blocks.
    pub(super) fn plain(&mut self, weight: &Weight, ty: &Type) -> Tensor {
        let (weight, element) = match weight.encoding {
            Encoding::Raw(_) => (weight.clone(), ty.dtype),
            Encoding::F16 => (weight.clone(), DType::F16),
            Encoding::BF16 => (weight.clone(), DType::BF16),
            _ => (weight.convert(Conversion::F32), DType::F32),
        };
        let buffer = *self.plain.entry(weight.clone()).or_insert_with(|| {
            let buffer = allocate(&mut self.sizes, Dim::from(weight.rows) * weight.row_bytes());
            self.uploads.push(Upload { rows: 0..weight.rows, weight, buffer, repacked: false, side: None });
            buffer
        });
        Tensor::dense(BufferId::Kept(buffer), element, &ty.shape)
    }

    /// A constant as planes, split by rows where one binding is too small.
    pub(super) fn parts(&mut self, weight: &Weight) -> Vec<WeightPart> {
        if !self.parts.contains_key(weight) {
            let widest = weight.encoding.plane_bytes(weight.cols)[0] as u64;
            // An even number keeps each gate row with its up row.
            let step = ((self.binding_limit / widest).min(weight.rows as u64 + 1) as usize & !1).max(2);
            let parts = (0..weight.rows)
                .step_by(step)
                .map(|start| self.part(weight, start..weight.rows.min(start + step)))
                .collect();
            self.parts.insert(weight.clone(), parts);
        }
        self.parts[weight].clone()
    }

    fn part(&mut self, weight: &Weight, rows: Range<usize>) -> WeightPart {
        let [code_bytes, side_bytes] = weight.encoding.plane_bytes(weight.cols);
        let buffer = allocate(&mut self.sizes, Dim::from(rows.len()) * code_bytes);
        let side = (side_bytes > 0).then(|| allocate(&mut self.sizes, Dim::from(rows.len()) * side_bytes));
        self.uploads.push(Upload { weight: weight.clone(), rows: rows.clone(), buffer, repacked: true, side });
        WeightPart {
            rows,
            cols: weight.cols,
            encoding: weight.encoding,
            codes: BufferId::Kept(buffer),
            side: side.map(BufferId::Kept),
        }
    }
}

fn allocate(sizes: &mut Vec<Size>, bytes: Dim) -> usize {
    sizes.push(Size(vec![bytes]));
    sizes.len() - 1
}
