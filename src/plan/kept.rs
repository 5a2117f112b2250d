//! The buffers that outlive a step, and that both programs share.

use std::collections::HashMap;
use std::ops::Range;

use super::Size;
use crate::encoding::Conversion;
use crate::graph::{Dim, Storage, TOKEN_AXIS, Type};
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
    plain: HashMap<Weight, usize>,
    parts: HashMap<Weight, Vec<WeightPart>>,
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

    pub(super) fn input(&mut self, index: usize, ty: &Type) -> Tensor {
        let buffer =
            *self.inputs.entry(index).or_insert_with(|| allocate(&mut self.sizes, Dim::product(&ty.shape) * 4));
        Tensor::dense(BufferId::Kept(buffer), Storage::F32, &ty.shape)
    }

    /// A state as it is after the step. Tokens are its outermost axis, so that it grows, and is
    /// cut back, without anything moving.
    pub(super) fn state(&mut self, index: usize, ty: &Type, storage: Storage) -> Tensor {
        let mut shape = ty.shape.clone();
        shape[TOKEN_AXIS] = Dim::total();
        let bytes = Dim::product(&shape) * if storage == Storage::F16 { 2 } else { 4 };
        let buffer = *self.states.entry(index).or_insert_with(|| allocate(&mut self.sizes, bytes));
        Tensor::ordered(BufferId::Kept(buffer), storage, &shape, &[TOKEN_AXIS, 0, 1, 3])
    }

    /// A constant as an ordinary f32 tensor.
    pub(super) fn plain(&mut self, weight: &Weight, shape: &[Dim]) -> Tensor {
        let buffer = *self.plain.entry(weight.clone()).or_insert_with(|| {
            let buffer = allocate(&mut self.sizes, Dim::product(shape) * 4);
            let weight = weight.convert(Conversion::F32);
            self.uploads.push(Upload { rows: 0..weight.rows, weight, buffer, repacked: false, side: None });
            buffer
        });
        Tensor::dense(BufferId::Kept(buffer), Storage::F32, shape)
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
