//! A shader with what it binds, and the numbers that it needs at each step.

use std::ops::Range;
use std::rc::Rc;

use lanecast_ir::{Bindings, Dim, Symbol};

use super::BufferId;
use super::slots::Origin;

/// A number that a shader or a grid needs at each step: `min(ceil((dim - skipped) / per), cap)`.
/// A negative one wraps, for the shader to read as an I32.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Count {
    dim: Dim,
    skipped: u32,
    per: u32,
    cap: u32,
}

impl Count {
    pub fn groups(dim: impl Into<Dim>, per: u32) -> Self {
        Self { dim: dim.into(), skipped: 0, per, cap: u32::MAX }
    }

    /// 1 or 0.
    pub fn is_above(dim: Dim, limit: u32) -> Self {
        Self { dim, skipped: limit, per: 1, cap: 1 }
    }

    pub fn at_most(self, cap: usize) -> Self {
        Self { cap: cap.try_into().unwrap_or(u32::MAX), ..self }
    }

    pub(super) fn add(&mut self, more: &Dim) {
        self.dim = &self.dim + more;
    }

    pub fn at(&self, bindings: Bindings) -> u32 {
        (self.dim.at(bindings) as u32).saturating_sub(self.skipped).div_ceil(self.per).min(self.cap)
    }
}

impl<T: Into<Dim>> From<T> for Count {
    fn from(dim: T) -> Self {
        Self::groups(dim, 1)
    }
}

/// What a dispatch asks of the device in one step.
#[derive(Clone, Copy, Debug, Default)]
pub struct DispatchLoad {
    pub groups: u32,
    /// About how many multiplications a workgroup does.
    pub each: u64,
    /// The workgroups form this many equal runs, each of which goes on from the results of the one before.
    pub rounds: u32,
}

/// The contents of a dispatch's uniform block.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Parameters {
    pub(super) grid: [Count; 3],
    pub(super) values: Vec<Count>,
    pub(super) work: Dim,
    pub(super) reach: Option<usize>,
    /// Whether the last axis of the grid counts `DispatchLoad::rounds`, which share the work.
    pub(super) has_rounds: bool,
    /// For how many sequences the block has room, each with all of the parameters. Zero if it is not such an array.
    pub(super) slots: usize,
}

/// The grid, and how it is folded.
const HEADER_WORDS: usize = 6;

/// `steps` are those of the sequences that run together. Mostly there is one.
impl Parameters {
    pub fn words(&self) -> usize {
        self.words_each() * self.slots.max(1)
    }

    fn words_each(&self) -> usize {
        let words = HEADER_WORDS + self.values.len();
        if self.slots > 0 { (words + 1).next_multiple_of(4) } else { words }
    }

    /// Whether its grid is for the rows of all sequences at once.
    pub(super) fn takes_all_rows(&self) -> bool {
        self.grid.iter().any(|count| count.dim.has(Symbol::Rows) || count.dim.has(Symbol::Slots))
    }

    /// The steps that have workgroups of their own.
    fn launched<'a>(&self, steps: &'a [Bindings]) -> &'a [Bindings] {
        if steps.len() > 1 && self.takes_all_rows() { &steps[..1] } else { steps }
    }

    pub fn load(&self, steps: &[Bindings]) -> DispatchLoad {
        let mut layer = 0u32;
        let mut layers = 0;
        let mut each = 0;
        for &step in self.launched(steps) {
            let [x, y, z] = self.grid.each_ref().map(|count| count.at(step));
            let work = self.work.at(within(self.reach, step)).max(1) as u64;
            layer = layer.saturating_add(x.saturating_mul(y));
            layers = layers.max(z);
            each = each.max(work.div_ceil(if self.has_rounds { z.max(1).into() } else { 1 }));
        }
        DispatchLoad {
            groups: layer.saturating_mul(layers),
            each,
            rounds: if self.has_rounds { layers.max(1) } else { 1 },
        }
    }

    /// Fills the block for some of the workgroups, and returns them folded as `wgsl/lib/entry.wgsl` expects.
    pub fn write(&self, steps: &[Bindings], groups: Range<u32>, block: &mut [u32]) -> [u32; 2] {
        const AXIS_LIMIT: u32 = 65_535;
        let total = groups.end - groups.start;
        let rows = total.div_ceil(AXIS_LIMIT).max(1);
        let fold = total.div_ceil(rows);
        let launched = self.launched(steps).len();
        let mut layer = 0u32;
        let blocks = block.chunks_mut(self.words_each()).take(self.slots.max(1));
        for (index, (own, &step)) in blocks.zip(steps).enumerate() {
            let [x, y, z] = self.grid.each_ref().map(|count| count.at(step));
            let values = self.values.iter().map(|count| count.at(step));
            let words = [x, y, z, fold, groups.start, groups.end].into_iter().chain(values);
            own.iter_mut().zip(words).for_each(|(place, word)| *place = word);
            layer = layer.saturating_add(if index < launched { x.saturating_mul(y) } else { 0 });
        }
        if self.slots > 0 {
            block[HEADER_WORDS + self.values.len()] = layer;
        }
        [fold, rows]
    }
}

/// A step with no more of its past than a kernel reaches.
pub(super) fn within(reach: Option<usize>, step: Bindings) -> Bindings {
    Bindings { past: step.past.min(reach.unwrap_or(usize::MAX)), ..step }
}

#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub buffer: BufferId,
    pub writable: bool,
}

#[derive(Clone, Debug)]
pub struct Dispatch {
    /// The kernel and its variant, such as `matvec.q4_0.subgroups`.
    pub name: String,
    /// Its entry point is `entry`. The parameters are binding 0, and `bindings` follow.
    pub source: Rc<str>,
    pub(super) uses_subgroups: bool,
    /// Whether it needs no checks: its loops count up to a size, and no data indexes its own arrays.
    pub has_fixed_indices: bool,
    /// Of each tensor and weight that it binds, once.
    pub(super) bits: Dim,
    pub bindings: Vec<Binding>,
    pub parameters: Parameters,
    pub(super) origins: Vec<Origin>,
}

impl Dispatch {
    pub(super) fn in_rounds(mut self) -> Self {
        self.parameters.has_rounds = true;
        self
    }

    /// What it must read and write if caches spare it every second look.
    pub fn bytes(&self, bindings: Bindings) -> u64 {
        self.bits.at(within(self.parameters.reach, bindings)).cast_unsigned() / 8
    }

    /// Browsers require a directive that naga rejects.
    pub fn browser_source(&self) -> String {
        format!("{}{}", if self.uses_subgroups { "enable subgroups;\n" } else { "" }, self.source)
    }
}
