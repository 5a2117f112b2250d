//! Continuous batching: one step of a program takes the new tokens of several sequences, each in a slot.
//!
//! Each intermediate value has a part for each sequence, one after the other, and every dispatch serves all of them
//! (see `lanecast_kernels`' `slots`). So a batch takes no more dispatches than one sequence. A matmul treats all tokens
//! alike, so it takes the rows of all parts as one matrix, and reads its weight once.

use lanecast_ir::{Dim, Symbol, dims};
use lanecast_kernels::{BufferId, Epilogue, SlotShaders, TensorView};

use super::BufferSize;
use super::tensors::Lowering;

/// Shaders may see any buffer as an array of `vec4`.
const ALIGNMENT: u64 = 16;

/// The sum of `size` over some sequences, or more. There are `slots` of them, with `rows` new tokens in all.
fn summed(size: &Dim, alignment: u64, [slots, rows]: [Symbol; 2]) -> Dim {
    size.map_terms(&|symbols, coefficient| {
        let mut factors = symbols.to_vec();
        match factors.iter().position(|&symbol| symbol == Symbol::New) {
            Some(new) => factors[new] = rows,
            None => factors.push(slots),
        }
        let bound = |symbol| match symbol {
            Symbol::New | Symbol::Ahead => Symbol::Rows,
            Symbol::Past => Symbol::LongestPast,
            other => other,
        };
        let each = coefficient.max(0).cast_unsigned().next_multiple_of(alignment).cast_signed();
        factors.into_iter().fold(Dim::int(each), |product, symbol| product * bound(symbol))
    })
}

const BEFORE: [Symbol; 2] = [Symbol::SlotsBefore, Symbol::RowsBefore];
const ALL: [Symbol; 2] = [Symbol::Slots, Symbol::Rows];

fn is_for_all(size: &Dim) -> bool {
    ALL.into_iter().any(|symbol| size.has(symbol))
}

impl Lowering<'_> {
    pub(super) fn is_batched(&self) -> bool {
        self.target.bounds.slots > 1
    }

    /// Only a program that decodes gives the logits of more than the last token, and that one gives them of all.
    fn settled(&self, size: &Dim) -> Dim {
        size.with(Symbol::Scored, &if self.target.bounds.scored > 1 { Symbol::New.into() } else { Dim::ONE })
    }

    /// The byte at which a sequence's part of a buffer starts. In a persistent buffer, its views know that.
    pub(super) fn origin(&self, buffer: BufferId) -> Dim {
        let BufferId::Scratch(index) = buffer else { return Dim::ZERO };
        let bytes = &self.scratch[index].contents[0];
        if !self.is_batched() || is_for_all(bytes) {
            Dim::ZERO
        } else {
            summed(&self.settled(bytes), ALIGNMENT, BEFORE)
        }
    }

    /// Where a sequence's `bytes` start and where those of all end, if they follow all parts of a value's buffer.
    pub(super) fn beyond(&self, buffer: BufferId, value: &Dim, bytes: &Dim) -> [Dim; 2] {
        if !self.is_batched() {
            return [value.clone(), value + bytes];
        }
        let start = summed(&self.settled(value), ALIGNMENT, ALL);
        let [before, all] = [BEFORE, ALL].map(|sequences| summed(&self.settled(bytes), ALIGNMENT, sequences));
        [&start + before - self.origin(buffer), start + all]
    }

    /// Makes the dispatches serve all slots, and the buffers hold all parts. False if that would take a copy of each
    /// sequence's whole past, as attention that has not been fused does.
    pub(super) fn serve_slots(&mut self) -> bool {
        let mut dispatches = std::mem::take(&mut self.dispatches);
        let origins: Vec<_> = (0..self.scratch.len()).map(|index| self.origin(BufferId::Scratch(index))).collect();
        let origin = |buffer| if let BufferId::Scratch(index) = buffer { origins[index].clone() } else { Dim::ZERO };
        let shaders = &mut SlotShaders::new();
        dispatches.iter_mut().for_each(|dispatch| dispatch.serve_slots(self.target.bounds.slots, &origin, shaders));
        self.dispatches = dispatches;

        let mut sizes = std::mem::take(&mut self.scratch);
        let mut contents = sizes.iter_mut().flat_map(|BufferSize { contents, .. }| contents);
        let fits = contents.all(|bytes| {
            let copies_past = bytes.with(Symbol::New, &Dim::ZERO).has(Symbol::Past);
            if !is_for_all(bytes) {
                *bytes = summed(&self.settled(bytes), ALIGNMENT, ALL);
            }
            !copies_past
        });
        self.scratch = sizes;
        fits
    }

    /// A matmul's x and y as the rows of all sequences, and the epilogue to go with them. `vectors` are what it reads
    /// for every row. `None` if it must take each sequence's rows apart.
    pub(super) fn across_slots<'a>(
        &mut self,
        [x, y]: &[TensorView; 2],
        vectors: &[TensorView],
        epilogue: Option<&Epilogue<'a>>,
    ) -> Option<([TensorView; 2], Option<Epilogue<'a>>)> {
        (self.is_batched() && vectors.iter().all(|vector| self.is_weight(vector))).then_some(())?;
        let all_y = self.all_rows(y)?;
        let epilogue = match epilogue {
            Some(epilogue) => Some(self.epilogue_across_slots(epilogue, &y.shape, &all_y)?),
            None => None,
        };
        Some(([self.joined_rows(x)?, all_y], epilogue))
    }

    /// An epilogue finds its inputs by the result's place in its buffer, so here a row is as wide as its stride.
    fn epilogue_across_slots<'a>(
        &mut self,
        epilogue: &Epilogue<'a>,
        own: &[Dim],
        y: &TensorView,
    ) -> Option<Epilogue<'a>> {
        let Epilogue { formula, inputs, result_input } = epilogue;
        (formula.is_elementwise() && formula.is_fixed()).then_some(())?;
        let shape = dims![&y.shape[0], &y.strides[0]];
        let inputs = inputs.iter().enumerate().map(|(index, input)| match index == *result_input {
            true => Some(TensorView::dense(input.buffer, input.element, &shape)),
            false => {
                let rows = self.joined_rows(&input.expand(&inputs[*result_input].shape).reshape(own)?)?;
                Some(TensorView { shape: shape.clone(), ..rows })
            }
        });
        Some(Epilogue { inputs: inputs.collect::<Option<_>>()?, ..*epilogue })
    }

    /// As `all_rows`, by a copy if need be, as for the last position of each sequence.
    fn joined_rows(&mut self, rows: &TensorView) -> Option<TensorView> {
        self.all_rows(rows).or_else(|| {
            let copy = self.dense(rows.element, &rows.shape);
            self.all_rows(&copy).inspect(|_| self.copy(rows, &copy))
        })
    }

    /// Of `[rows, width]`, if the rows of all sequences are evenly spaced.
    fn all_rows(&self, rows: &TensorView) -> Option<TensorView> {
        let count = self.settled(&rows.shape[0]);
        let offset = self.settled(&rows.offset);
        let origin = self.origin(rows.buffer).checked_div(&rows.element.bytes().into())?;
        let stride = origin.checked_div(&summed(&count, 1, BEFORE))?;
        let is_even = (count.is(1) || stride == rows.strides[0]) && count.degree() <= 1 && !count.has(Symbol::Past);
        let is_fixed = [&offset, &stride, &rows.shape[1], &rows.strides[1]].iter().all(|size| size.fixed().is_some());
        let is_own = matches!(rows.buffer, BufferId::Scratch(_)) || self.is_weight(rows);
        (is_even && is_fixed && is_own).then(|| TensorView {
            shape: dims![summed(&count, 1, ALL), &rows.shape[1]],
            strides: dims![stride, &rows.strides[1]],
            offset,
            ..rows.clone()
        })
    }

    /// Whether it is the same for every sequence.
    fn is_weight(&self, tensor: &TensorView) -> bool {
        let is_constant = matches!(tensor.buffer, BufferId::Persistent(buffer) if self.persistent.is_constant(buffer));
        is_constant && tensor.offset.fixed().is_some()
    }
}
