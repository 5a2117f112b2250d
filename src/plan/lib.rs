//! Lowers a graph to a [`Plan`]: flat lists of dispatches over numbered buffers, ready to be replayed.
//!
//! Kernels are chosen and memory is laid out here, once, so that a step has only to write its sizes and submit. Each
//! value is a strided view of a buffer, so reshapes and transposes are mostly free, and intermediate values whose
//! lifetimes do not overlap share scratch buffers. A plan needs only a device's [`Capabilities`], so it can be made and
//! counted without a GPU.
//!
//! A decoder has several programs over the same weights and KV caches: for one token, for a few, and for prompts. All
//! but the first can also take the tokens of several sequences at once. Any other graph has one program.

mod caches;
mod gradient;
mod loops;
mod lower;
mod matmul;
mod persistent;
mod rare;
mod rings;
mod rounding;
mod scratch;
mod slots;
mod states;
mod tensors;

use std::ops::{Range, RangeInclusive};

use lanecast_base::{Result, ensure, error};
use lanecast_ir::{Bindings, Dim, Graph, Op, Seat};
use lanecast_kernels::{
    Arithmetic, Dispatch, MATRIX_TOKENS, MatVecShapes, MatrixUnits, Target, TensorView, VECTOR_TOKENS,
};
use persistent::PersistentBuffers;
pub use persistent::{Cache, WeightUpload};
pub use rings::SLACK_TOKENS;
pub use rounding::may_round;

/// What planning needs to know of a device.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub subgroup_size: Option<u32>,
    /// The most bytes in one binding.
    pub binding_limit: u64,
    /// And in all buffers.
    pub memory_limit: u64,
    pub matrix_units: Option<MatrixUnits>,
    pub arithmetic: Arithmetic,
    pub shapes: MatVecShapes,
    /// The most multiplications in one submission, so that no driver's watchdog takes it for a hang.
    pub work_limit: u64,
}

impl Capabilities {
    /// With no optional feature. The slowest GPUs need under a second for its work limit.
    pub fn plain(binding_limit: u64) -> Self {
        Self {
            subgroup_size: None,
            binding_limit,
            memory_limit: u64::MAX,
            matrix_units: None,
            arithmetic: Arithmetic::default(),
            shapes: MatVecShapes::default(),
            work_limit: 1 << 34,
        }
    }
}

/// The bytes that a buffer needs.
#[derive(Clone, Debug, Default)]
pub struct BufferSize {
    /// Of all that it holds in turn.
    contents: Vec<Dim>,
    /// A ring grows no further than this many tokens for each slot.
    period: Option<usize>,
}

impl BufferSize {
    fn of(bytes: Dim) -> Self {
        Self { contents: vec![bytes], period: None }
    }

    pub fn exactly(&self, bounds: Bindings) -> u64 {
        let rings = bounds.seat.slot + 1;
        let is_full = |&period: &usize| rings > 1 || bounds.past + bounds.new > period;
        let full = |period| Bindings { new: 0, past: rings * period, ..bounds };
        let bounds = self.period.filter(is_full).map_or(bounds, full);
        self.contents.iter().map(|bytes| bytes.at(bounds)).fold(0, i64::max).cast_unsigned()
    }

    /// Shaders may see any buffer as an array of `vec4`.
    pub fn at(&self, bounds: Bindings) -> u64 {
        self.exactly(bounds).max(1).next_multiple_of(16)
    }
}

/// Dispatches that run again and again.
pub struct Repeat {
    pub dispatches: Range<usize>,
    pub trips: Dim,
}

pub struct Program {
    /// The most tokens in a step that it serves, of all sequences together.
    pub max_new: usize,
    /// Whether it gives the logits of all of those, and not only of each sequence's last.
    pub scores_all: bool,
    /// Whether it serves several sequences at once.
    pub is_batched: bool,
    pub dispatches: Vec<Dispatch>,
    /// In their order.
    pub repeats: Vec<Repeat>,
    /// The dispatches from this one on serve only the graph's optional outputs.
    pub optional_from: usize,
    pub scratch: Vec<BufferSize>,
    /// Dense, and of a widened type.
    pub outputs: Vec<TensorView>,
}

impl Program {
    /// Its largest step within those bounds.
    pub fn bounds(&self, bounds: Bindings) -> Bindings {
        self.step(Bindings { new: bounds.new.min(self.max_new), ..bounds })
    }

    /// The first `count` dispatches, each as often as it runs.
    pub fn sequence(&self, count: usize, at: Bindings) -> Vec<usize> {
        let mut sequence = Vec::with_capacity(count);
        let mut next = 0;
        for Repeat { dispatches, trips } in &self.repeats {
            sequence.extend(next..dispatches.start);
            (0..trips.at(at)).for_each(|_| sequence.extend(dispatches.clone()));
            next = dispatches.end;
        }
        sequence.extend(next..count);
        sequence
    }

    /// What it computes when it is asked for that step.
    pub fn step(&self, at: Bindings) -> Bindings {
        Bindings { scored: if self.scores_all { at.new } else { 1 }, ..at }
    }
}

pub struct Plan {
    pub persistent: PersistentBuffers,
    /// Shortest steps first.
    pub programs: Vec<Program>,
    /// The largest step, the longest past and the most slots that there is room for.
    pub bounds: Bindings,
    binding_limit: u64,
    memory_limit: u64,
}

impl Plan {
    pub fn new(graph: &Graph, capabilities: Capabilities, wanted: Bindings) -> Result<Self> {
        ensure!(!graph.has_doubles(), UnsupportedOp, "its float64 ops run on the CPU, so it has no single plan");
        let Capabilities { subgroup_size, binding_limit, memory_limit, shapes, .. } = capabilities;
        let mut persistent = PersistentBuffers::new(graph, wanted, binding_limit);
        let has_half_activations = rounding::has_half_activations(graph);
        let mut lengths = [1, VECTOR_TOKENS, MATRIX_TOKENS - 1, wanted.new].map(|new| wanted.new.min(new)).to_vec();
        lengths.dedup();
        // The kernels of these ops index their buffers themselves, or run as often as one sequence needs.
        let is_alone = |op: &Op| matches!(op, Op::Scatter(_) | Op::Suppress | Op::Repeat { .. } | Op::Recurrence(_));
        let may_batch = !graph.nodes().iter().any(|node| is_alone(&node.op));
        let slots = if may_batch && !wanted.takes_turns { wanted.slots } else { 1 };
        let target = |new: usize, slots: usize| {
            let is_decoding = (2..=VECTOR_TOKENS).contains(&new) && wanted.slots.max(wanted.scored) > 1;
            let offered = if is_decoding { Arithmetic::default() } else { capabilities.arithmetic };
            let arithmetic = rounding::allowed(graph, offered);
            let scored = if is_decoding && wanted.scored > 1 { new } else { 1 };
            Target {
                subgroup_size,
                matrix_units: capabilities.matrix_units.filter(|_| arithmetic.matrix_units),
                arithmetic,
                has_half_activations,
                shapes,
                binding_limit,
                is_decoding,
                bounds: Bindings { new, scored, slots: slots.min(new), ..wanted },
            }
        };
        let mut programs = Vec::new();
        for new in lengths {
            programs.extend(match lower::program(graph, target(new, slots), &mut persistent)? {
                None => lower::program(graph, target(new, 1), &mut persistent)?,
                batched => batched,
            });
        }
        let mut plan = Self { persistent, programs, bounds: wanted, binding_limit, memory_limit };
        plan.fit(binding_limit)?;
        plan.fit_in_all(memory_limit)?;
        Ok(plan)
    }

    /// Shortens the steps, and then the past, until every buffer is within `limit`.
    fn fit(&mut self, limit: u64) -> Result<()> {
        let fits = |new, past| self.largest_buffer(Bindings { new, past, ..self.bounds }) <= limit;
        let mut lengths = std::iter::successors(Some(self.bounds.new), |&new| (new > 1).then_some(new / 2));
        let new = lengths.find(|&new| fits(new, 0)).ok_or_else(|| {
            let bytes = self.largest_buffer(Bindings { new: 1, past: 0, ..self.bounds });
            error!(OutOfMemory, "the model needs a buffer of {bytes} bytes, and this device allows {limit}")
        })?;
        let past = longest(0..=self.bounds.past, |past| fits(new, past));
        self.bounds = Bindings { new, past, scored: self.bounds.scored.min(new), ..self.bounds };
        self.programs.iter_mut().for_each(|program| program.max_new = program.max_new.min(new));
        self.programs.dedup_by_key(|program| program.max_new);
        Ok(())
    }

    /// Shortens the past, though not to less than a step, until all buffers together are within `limit`. Further
    /// slots may shorten it only a little.
    fn fit_in_all(&mut self, limit: u64) -> Result<()> {
        let needs = |past, slots: usize| {
            let seat = Seat { slot: slots.saturating_sub(1), ..Seat::default() };
            self.needs(Bindings { past, slots, seat, ..self.bounds })
        };
        let least = self.bounds.past.min(self.bounds.new);
        let most = self.bounds.past;
        let one = self.bounds.slots.min(1);
        let needed = needs(least, one);
        ensure!(needed <= limit, OutOfMemory, "the model needs {needed} bytes of GPU memory, and the limit is {limit}");
        let allowance = limit.min(needed + limit / 32);
        let slots =
            longest(one..=self.bounds.slots, |slots| needs(most, slots) <= limit || needs(least, slots) <= allowance);
        let past = longest(least..=most, |past| needs(past, slots) <= limit);
        self.bounds = Bindings { past, slots, ..self.bounds };
        Ok(())
    }

    fn needs(&self, capacity: Bindings) -> u64 {
        // While the caches grow, a few of the old ones are still there.
        self.sizes(capacity).fold(0, u64::saturating_add).saturating_mul(33) / 32
    }

    /// The most tokens, up to those of `capacity`, that the caches of its slots can have together.
    pub fn most_tokens(&self, capacity: Bindings) -> usize {
        let fits = |past| {
            let capacity = Bindings { past, ..capacity };
            self.largest_buffer(capacity) <= self.binding_limit && self.needs(capacity) <= self.memory_limit
        };
        if capacity.past <= self.bounds.past || fits(capacity.past) {
            return capacity.past;
        }
        longest(self.bounds.past..=capacity.past, fits)
    }

    /// For a step of that many tokens of one sequence, of which only the last is scored.
    pub fn program_for(&self, new: usize) -> Option<usize> {
        self.programs.iter().position(|program| new <= program.max_new)
    }

    /// The bytes of each persistent buffer, and then of each program's scratch buffers. The past of `capacity` is that
    /// of all slots together, and its slot is the highest.
    pub fn sizes(&self, capacity: Bindings) -> impl Iterator<Item = u64> {
        let scratch = self.programs.iter().flat_map(move |program| {
            let bounds = program.bounds(Bindings { past: capacity.past.min(self.bounds.past), ..capacity });
            program.scratch.iter().map(move |size| size.at(bounds))
        });
        self.persistent.sizes.iter().map(move |size| size.at(capacity)).chain(scratch)
    }

    pub fn largest_buffer(&self, bounds: Bindings) -> u64 {
        self.sizes(bounds).max().unwrap_or(0)
    }
}

/// The first of the range is known to fit.
fn longest(lengths: RangeInclusive<usize>, fits: impl Fn(usize) -> bool) -> usize {
    let mut fitting = *lengths.start();
    let mut too_long = lengths.end() + 1;
    while fitting + 1 < too_long {
        let middle = fitting.midpoint(too_long);
        *(if fits(middle) { &mut fitting } else { &mut too_long }) = middle;
    }
    fitting
}
