//! The buffers that outlive a step, and that all programs share.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use lanecast_io::encoding::{Conversion, Encoding, GRIDS};
use lanecast_io::weight::Weight;
use lanecast_ir::session::CHECKPOINTS;
use lanecast_ir::{
    Bindings, DType, DeclaredInputs, Dim, Graph, Name, Numbers, Storage, Symbol, TOKEN_AXIS, Type, dims,
};
use lanecast_kernels::{BufferId, Ring, TensorView, WeightPart};

use super::BufferSize;
use super::caches::{self, stored_width};
use super::rings::Rings;

/// A buffer with something of each token. The slots' tokens lie in it one after the other.
#[derive(Clone, Copy)]
pub struct Cache {
    pub buffer: usize,
    pub token_bytes: usize,
    /// Of a ring, the tokens of each slot.
    pub period: Option<usize>,
}

/// Its buffers have a part of `bytes` for each slot.
pub struct Recurrent {
    bytes: usize,
    pub buffer: usize,
    /// A buffer for each, or none where no step has a past.
    pub checkpoints: Vec<usize>,
}

impl Recurrent {
    pub fn part(&self, slot: usize) -> Range<u64> {
        let bytes = self.bytes as u64;
        slot as u64 * bytes..(slot as u64 + 1) * bytes
    }
}

/// Rows of a weight, and the persistent buffer that they go to.
pub struct WeightUpload {
    pub weight: Weight,
    pub rows: Range<usize>,
    pub buffer: usize,
    /// Whether the rows are repacked, as `Weight::packing` tells.
    pub repacked: bool,
}

#[derive(Default)]
pub struct PersistentBuffers {
    pub sizes: Vec<BufferSize>,
    uploads: Vec<WeightUpload>,
    /// The buffer of each input that is read, and the bytes from one slot's part to the next.
    pub inputs: HashMap<Name, (usize, usize)>,
    pub declared_inputs: DeclaredInputs,
    /// By the index of their state, and their first head. Stored prefixes have them in this order.
    pub caches: BTreeMap<(usize, usize), Cache>,
    heads_per_buffer: usize,
    pub rings: Rings,
    /// The buffer for `GRIDS`, if a weight needs them.
    pub grids: Option<usize>,
    /// The states that are zero before the first token.
    pub recurrent: BTreeMap<usize, Recurrent>,
    bounds: Bindings,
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

impl PersistentBuffers {
    pub(super) fn new(graph: &Graph, bounds: Bindings, binding_limit: u64) -> Self {
        let rings = Rings::new(graph, bounds);
        let heads_per_buffer = caches::heads_per_buffer(graph, &rings, bounds, binding_limit);
        Self {
            declared_inputs: graph.declared_inputs().clone(),
            binding_limit,
            heads_per_buffer,
            rings,
            bounds,
            ..Self::default()
        }
    }

    /// Hands over the weights, keeping no reference to their files and what those have buffered.
    pub fn take_uploads(&mut self) -> Vec<WeightUpload> {
        (self.plain, self.parts) = Default::default();
        std::mem::take(&mut self.uploads)
    }

    /// Whether it holds weights or literals.
    pub(super) fn is_constant(&self, buffer: usize) -> bool {
        self.literal_buffer == Some(buffer) || self.uploads.iter().any(|upload| upload.buffer == buffer)
    }

    /// A symbol that tells the slots apart, or zero where there is only one.
    fn by_slot(&self, symbol: Symbol) -> Dim {
        if self.bounds.slots > 1 { symbol.into() } else { Dim::ZERO }
    }

    /// The bytes from one slot's part of a buffer to the next, and the size of that buffer.
    fn for_each_slot(&self, bytes: Dim) -> (usize, Dim) {
        let stride = BufferSize::of(bytes.clone()).at(self.bounds) as usize;
        (stride, self.by_slot(Symbol::Slot) * stride + bytes)
    }

    fn slot_part(&self, buffer: usize, stride: usize, element: DType, shape: &[Dim]) -> TensorView {
        let offset = self.by_slot(Symbol::Slot) * (stride / element.bytes());
        TensorView { offset, ..TensorView::dense(BufferId::Persistent(buffer), element, shape) }
    }

    pub(super) fn input(&mut self, name: &Name, stored: DType, shape: &[Dim]) -> TensorView {
        let (stride, size) = self.for_each_slot(Dim::product(shape) * stored.bytes());
        let (buffer, _) = *self.inputs.entry(name.clone()).or_insert_with(|| (allocate(&mut self.sizes, size), stride));
        self.slot_part(buffer, stride, stored, shape)
    }

    pub(super) fn literal(&mut self, values: &Numbers, ty: &Type) -> TensorView {
        let element = ty.dtype.widened();
        let buffer = *self.literal_buffer.get_or_insert_with(|| allocate(&mut self.sizes, Dim::ZERO));
        let stride = literal_stride(values, element);
        let offset = *self.literals.entry((values.clone(), element)).or_insert_with(|| {
            let offset = self.literal_bytes;
            self.literal_bytes += (values.len() * element.bytes()).next_multiple_of(16);
            self.literal_bytes += stride * self.bounds.slots.saturating_sub(1);
            self.literals_vary |= stride > 0;
            offset
        });
        self.sizes[buffer] = BufferSize::of(self.literal_bytes.into());
        let own = self.slot_part(buffer, stride, element, &ty.shape);
        TensorView { offset: &own.offset + offset / element.bytes(), ..own }
    }

    /// The literals' buffer, and what it holds for the steps of some slots.
    pub fn literals(&self, steps: &[Bindings]) -> Option<(usize, Vec<u8>)> {
        let mut bytes = vec![0; self.literal_bytes];
        for ((values, element), &offset) in &self.literals {
            for &at in steps {
                let encoded = element.encode(values.iter().map(|value| value.at(at)));
                let start = offset + at.seat.slot * literal_stride(values, *element);
                bytes[start..][..encoded.len()].copy_from_slice(&encoded);
            }
        }
        Some((self.literal_buffer?, bytes))
    }

    /// The ids of all of a sequence's tokens, which the sampler keeps for its penalties.
    pub(super) fn history(&mut self) -> TensorView {
        let buffer = self.cache((usize::MAX, 0), BufferSize::of(Dim::total() * DType::I32.bytes()));
        let all = TensorView::dense(BufferId::Persistent(buffer), DType::I32, &[Dim::total()]);
        TensorView { offset: self.by_slot(Symbol::Base), ..all }
    }

    fn cache(&mut self, key: (usize, usize), size: BufferSize) -> usize {
        let cache = self.caches.entry(key).or_insert_with(|| {
            let token_bytes = size.exactly(Bindings { new: 1, past: 0, ..self.bounds }) as usize;
            let cache = Cache { buffer: self.sizes.len(), token_bytes, period: size.period };
            self.sizes.push(size);
            cache
        });
        cache.buffer
    }

    /// A state as it is after the step, in runs of heads that each fit a binding. Tokens are its outermost
    /// axis, so that it grows, and is cut back, without anything moving.
    pub(super) fn state(&mut self, index: usize, ty: &Type, storage: Storage) -> Vec<TensorView> {
        let heads = ty.shape[1].fixed().unwrap_or(1).max(1);
        let step = heads.div_ceil(heads.div_ceil(self.heads_per_buffer));
        let period = self.rings.tokens(index);
        let run = |first: usize| {
            let own = if step < heads { step.min(heads - first).into() } else { ty.shape[1].clone() };
            let shape = dims![&ty.shape[0], &own, Dim::total(), stored_width(ty, storage)];
            let buffer = self.cache((index, first), caches::size(ty, storage, &own, period));
            let stored =
                TensorView::ordered(BufferId::Persistent(buffer), storage.dtype(), &shape, &[TOKEN_AXIS, 0, 1, 3]);
            let code_bits = if let Storage::Codes(bits) = storage { Some(bits) } else { None };
            let ring = period.map(|period| Ring { period, first: Dim::ZERO });
            let base = period.map_or(self.by_slot(Symbol::Base), |period| self.by_slot(Symbol::Slot) * period);
            let offset = base * &stored.strides[TOKEN_AXIS];
            TensorView { code_bits, ring, offset, ..stored.slice(3, 0, &ty.shape[3]) }
        };
        (0..heads).step_by(step).map(run).collect()
    }

    pub(super) fn recurrent(&mut self, index: usize, ty: &Type) -> TensorView {
        let element = ty.dtype.widened();
        let (bytes, size) = self.for_each_slot(Dim::product(&ty.shape) * element.bytes());
        let checkpoints = if self.bounds.past > 0 { CHECKPOINTS } else { 0 };
        let mut buffer = || allocate(&mut self.sizes, size.clone());
        let state = self.recurrent.entry(index).or_insert_with(|| Recurrent {
            bytes,
            buffer: buffer(),
            checkpoints: (0..checkpoints).map(|_| buffer()).collect(),
        });
        let buffer = state.buffer;
        self.slot_part(buffer, bytes, element, &ty.shape)
    }

    /// A constant as an ordinary tensor, stored as in its file unless that is in blocks.
    pub(super) fn plain(&mut self, weight: &Weight, ty: &Type) -> TensorView {
        let (weight, element) = match weight.encoding {
            Encoding::Raw(_) => (weight.clone(), ty.dtype),
            Encoding::F16 => (weight.clone(), DType::F16),
            Encoding::BF16 => (weight.clone(), DType::BF16),
            _ => (weight.convert(Conversion::F32), DType::F32),
        };
        let buffer = *self.plain.entry(weight.clone()).or_insert_with(|| {
            let buffer = allocate(&mut self.sizes, Dim::from(weight.rows) * weight.row_bytes());
            self.uploads.push(WeightUpload { rows: 0..weight.rows, weight, buffer, repacked: false });
            buffer
        });
        TensorView::dense(BufferId::Persistent(buffer), element, &ty.shape)
    }

    /// A constant as planes, split by rows where one binding is too small.
    pub(super) fn parts(&mut self, weight: &Weight) -> Vec<WeightPart> {
        if !self.parts.contains_key(weight) {
            let step = weight.rows_within(self.binding_limit);
            let parts = (0..weight.rows)
                .step_by(step)
                .map(|start| self.part(weight, start..weight.rows.min(start + step)))
                .collect();
            self.parts.insert(weight.clone(), parts);
        }
        self.parts[weight].clone()
    }

    fn part(&mut self, weight: &Weight, rows: Range<usize>) -> WeightPart {
        let packing = weight.packing(rows.clone());
        let buffer = allocate(&mut self.sizes, Dim::int(packing.bytes.cast_signed()));
        self.uploads.push(WeightUpload { weight: weight.clone(), rows: rows.clone(), buffer, repacked: true });
        let has_grid = |encoding| matches!(encoding, Encoding::Blocks(format) if format.grid.is_some());
        let grids = packing.members.iter().any(|member| has_grid(member.encoding)).then(|| {
            BufferId::Persistent(*self.grids.get_or_insert_with(|| allocate(&mut self.sizes, GRIDS.len().into())))
        });
        WeightPart { rows, cols: weight.cols, packing, buffer: BufferId::Persistent(buffer), grids }
    }
}

/// Zero unless it depends on the symbols, so that each slot needs its own.
fn literal_stride(values: &Numbers, element: DType) -> usize {
    let varies = values.iter().any(|value| value.scalar().is_none());
    if varies { (values.len() * element.bytes()).next_multiple_of(16) } else { 0 }
}

fn allocate(sizes: &mut Vec<BufferSize>, bytes: Dim) -> usize {
    sizes.push(BufferSize::of(bytes));
    sizes.len() - 1
}
