//! A graph as flat lists of dispatches over numbered buffers, ready to be replayed.
//!
//! A decoder has two programs over the same weights and states: one of vector kernels for short
//! steps, and one of tiled kernels for prompts. Any other graph has no steps, and one program.

mod kept;
mod lower;
mod places;
mod scratch;
mod states;

use crate::error::{Result, error};
use crate::graph::{Bindings, Dim, Graph};
use crate::kernels::{Dispatch, Target, Tensor, VECTOR_TOKENS};
pub use kept::{Kept, Upload};

/// What planning needs to know of a device.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub subgroup_size: Option<u32>,
    /// The most bytes in one binding.
    pub binding_limit: u64,
}

/// The bytes that a buffer needs: the largest of these, over all that it holds in turn.
#[derive(Clone, Debug, Default)]
pub struct Size(Vec<Dim>);

impl Size {
    pub fn at(&self, bounds: Bindings) -> u64 {
        let bytes = self.0.iter().map(|bytes| bytes.at(bounds)).max().unwrap_or(0);
        // Shaders may see any buffer as an array of `vec4`.
        (bytes.max(1) as u64).next_multiple_of(16)
    }
}

pub struct Program {
    /// The longest step that it serves.
    pub max_new: usize,
    pub dispatches: Vec<Dispatch>,
    pub scratch: Vec<Size>,
    /// Dense, and of a widened type.
    pub outputs: Vec<Tensor>,
}

pub struct Plan {
    pub kept: Kept,
    /// Shortest steps first.
    pub programs: Vec<Program>,
    /// The largest step and the longest past whose buffers fit in a binding.
    pub bounds: Bindings,
}

impl Plan {
    pub fn new(graph: &Graph, capabilities: Capabilities, wanted: Bindings) -> Result<Self> {
        let mut kept = Kept::new(capabilities.binding_limit);
        let mut lengths = vec![wanted.new.min(VECTOR_TOKENS), wanted.new];
        lengths.dedup();
        let target = |new| Target { subgroup_size: capabilities.subgroup_size, bounds: Bindings { new, ..wanted } };
        let programs =
            lengths.into_iter().map(|new| lower::program(graph, target(new), &mut kept)).collect::<Result<_>>()?;
        let mut plan = Self { kept, programs, bounds: wanted };
        plan.fit(capabilities.binding_limit)?;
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
        let (mut past, mut too_long) = (0, self.bounds.past + 1);
        while past + 1 < too_long {
            let middle = past.midpoint(too_long);
            *(if fits(new, middle) { &mut past } else { &mut too_long }) = middle;
        }
        self.bounds = Bindings { new, past, ..self.bounds };
        self.programs.iter_mut().for_each(|program| program.max_new = program.max_new.min(new));
        self.programs.dedup_by_key(|program| program.max_new);
        Ok(())
    }

    /// The bytes of each kept buffer, and then of each program's scratch buffers.
    pub fn sizes(&self, bounds: Bindings) -> impl Iterator<Item = u64> {
        let scratch = self.programs.iter().flat_map(move |program| {
            let bounds = Bindings { new: bounds.new.min(program.max_new), ..bounds };
            program.scratch.iter().map(move |size| size.at(bounds))
        });
        self.kept.sizes.iter().map(move |size| size.at(bounds)).chain(scratch)
    }

    pub fn largest_buffer(&self, bounds: Bindings) -> u64 {
        self.sizes(bounds).max().unwrap_or(0)
    }
}
