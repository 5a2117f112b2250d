//! A formula at each position of a space: `Op::Map`, `Op::Reduce`, epilogues and copies.
//!
//! It is interpreted, as in NumExpr: each step is done for a run of positions on the innermost axis, so reading the
//! step costs little. A step is done again only if one of the coordinates that it depends on has changed.

mod machine;
mod operands;
mod steps;

use std::ops::Range;

use lanecast_ir::{Bindings, DType, Formula, Reducer, Term};
use machine::Machine;
use smallvec::{SmallVec, smallvec};

use crate::math::exp;
use crate::rows::peak;
use crate::vector::{Vector, fill, kernel, total};
use crate::{Axis, Size, Tensor};

/// The most positions that a step is done for at once.
const RUN: usize = 256;

/// About how many positions a task has.
const TASK: usize = 8192;

/// A longer sum needs more than f32, which only a reduction along the run has.
const LONGEST_ACROSS: usize = 4096;

pub struct Program {
    formula: Formula,
    steps: Vec<Step>,
    /// The axes in the order of the loops. The run is along the last.
    sizes: SmallVec<[usize; 5]>,
    /// Those that are not loaded by coordinates have the axes of `sizes`, and so has `out`.
    operands: Vec<Tensor>,
    out: Tensor,
    reduction: Option<(Reducer, Range<usize>)>,
}

#[derive(Clone, Copy)]
struct Step {
    /// A bit for each axis on whose coordinate it depends.
    depends: u32,
    /// The value of a size, or the axis of an index. An index on an axis of one has none.
    detail: i32,
}

/// Neighbouring axes of the space that every tensor crosses as if they were one.
#[derive(Clone, Copy)]
struct Loop {
    size: usize,
    /// The last of them.
    axis: usize,
}

type Loops = SmallVec<[Loop; 5]>;

impl Program {
    /// Writes `out`, which is not empty, and neither is an operand.
    pub fn map(formula: &Formula, operands: Vec<Tensor>, out: &Tensor, at: Bindings) -> Option<Self> {
        Self::new(formula, operands, out, (None, &[]), at, true)
    }

    /// A map whose `positions` are those of `out` in row-major order.
    pub fn epilogue(formula: &Formula, operands: Vec<Tensor>, out: &Tensor, at: Bindings) -> Option<Self> {
        Self::new(formula, operands, out, (None, &[]), at, false)
    }

    pub fn can_reduce(reducer: Reducer, dtype: DType) -> bool {
        match reducer {
            Reducer::Sum | Reducer::Mean => dtype.widened() == DType::F32 || dtype == DType::I32,
            Reducer::Max | Reducer::Min => matches!(dtype.widened(), DType::F32 | DType::I32),
            Reducer::LogSumExp => dtype.widened() == DType::F32,
            Reducer::Product => false,
        }
    }

    /// As `map`, where `can_reduce` holds and `over` is not empty.
    pub fn reduce(
        formula: &Formula,
        operands: Vec<Tensor>,
        out: &Tensor,
        (reducer, over): (Reducer, &[usize]),
        at: Bindings,
    ) -> Option<Self> {
        Self::new(formula, operands, out, (Some(reducer), over), at, true)
    }

    fn new(
        formula: &Formula,
        mut operands: Vec<Tensor>,
        out: &Tensor,
        (reducer, over): (Option<Reducer>, &[usize]),
        at: Bindings,
        may_reorder: bool,
    ) -> Option<Self> {
        let mut out = out.clone();
        let rank = out.axes.len();
        out.axes.extend(over.iter().map(|&size| Axis { size, stride: 0 }));
        let space = out.shape();
        let mut strided: SmallVec<[&mut Tensor; 8]> = smallvec![&mut out];
        for (_, operand) in operands.iter_mut().enumerate().filter(|(index, _)| !formula.loads(*index)) {
            *operand = operand.broadcast(&space)?;
            strided.push(operand);
        }

        let is_indexed = |axis: usize| formula.steps().iter().any(|step| step.term == Term::Index(axis));
        let [mut kept, mut reduced] = [0..rank, rank..space.len()].map(|axes| {
            let mut loops = Loops::new();
            for axis in axes.filter(|&axis| space[axis] > 1) {
                let size = space[axis];
                let continues = |last: &&mut Loop| {
                    let is_even = |it: &&mut Tensor| it.stride(last.axis) == it.stride(axis) * size as isize;
                    strided.iter().all(is_even) && !is_indexed(axis) && !is_indexed(last.axis)
                };
                match loops.last_mut().filter(continues) {
                    Some(last) => *last = Loop { size: last.size * size, axis },
                    None => loops.push(Loop { size, axis }),
                }
            }
            loops
        });
        if may_reorder {
            prefer_long_run(&mut kept);
            prefer_long_run(&mut reduced);
        }
        let is_adjacent = |last: &Loop| strided.get(1).is_some_and(|first| first.stride(last.axis) == 1);
        let is_along = reduced.last().is_some_and(|last| {
            over.iter().product::<usize>() > LONGEST_ACROSS
                || reducer == Some(Reducer::LogSumExp)
                || kept.last().is_none_or(|own| own.size < last.size.min(8) || (last.size >= 16 && !is_adjacent(own)))
        });
        let run = if is_along { None } else { kept.pop().or(Some(Loop { size: 1, axis: usize::MAX })) };
        let reduction = reducer.map(|reducer| (reducer, kept.len()..kept.len() + reduced.len()));
        let loops: Loops = kept.into_iter().chain(reduced).chain(run).collect();

        for tensor in strided {
            let stride = |own: &Loop| tensor.axes.get(own.axis).map_or(0, |axis| axis.stride);
            tensor.axes = loops.iter().map(|own| Axis { size: own.size, stride: stride(own) }).collect();
        }
        let steps = analyze(formula, &operands, &loops, at);
        let sizes = loops.iter().map(|own| own.size).collect();
        Some(Self { formula: formula.clone(), steps, sizes, operands, out, reduction })
    }

    fn inner(&self) -> usize {
        self.sizes.len() - 1
    }

    /// The axes that tasks divide, how many runs each position of those has, and how many terms each run has.
    fn division(&self) -> (usize, usize, usize) {
        let reduced = self.reduction.as_ref().map_or(self.inner()..self.inner(), |(_, axes)| axes.clone());
        let width = if reduced.end > self.inner() { 1 } else { self.sizes[self.inner()] };
        let terms = self.sizes[reduced.clone()].iter().product::<usize>();
        (reduced.start, width.div_ceil(RUN), terms.saturating_mul(width.min(RUN)))
    }

    fn runs_per_task(&self) -> usize {
        TASK.div_ceil(self.division().2.max(32))
    }

    pub(crate) fn size(&self) -> Size {
        let (outer, runs, terms) = self.division();
        let runs = self.sizes[..outer].iter().product::<usize>() * runs;
        let work = runs as u64 * terms.max(32) as u64 * (self.steps.len() as u64 + 1) * 4;
        Size { tasks: runs.div_ceil(self.runs_per_task()), work, scratch: Machine::scratch(self) }
    }

    #[inline(always)]
    pub(crate) unsafe fn run<V: Vector>(&self, task: usize, scratch: *mut u8) {
        let (outer, runs, _) = self.division();
        let all = self.sizes[..outer].iter().product::<usize>() * runs;
        let first = task * self.runs_per_task();
        let machine = &mut Machine::new(self, scratch);
        machine.seek(0..outer, first / runs);
        let mut run = first % runs;
        for _ in first..all.min(first + self.runs_per_task()) {
            match &self.reduction {
                Some((reducer, axes)) if axes.end > self.inner() => self.reduce_along::<V>(machine, *reducer, outer),
                reduction => {
                    machine.start_run(run * RUN, usize::MAX);
                    let results = match reduction {
                        Some((reducer, axes)) => self.reduce_across::<V>(machine, *reducer, axes.clone()),
                        None => machine.evaluate::<V>(),
                    };
                    machine.store::<V>(results);
                }
            }
            run += 1;
            if run == runs {
                run = 0;
                machine.advance(0..outer);
            }
        }
    }

    /// Of an epilogue: `count` positions from `first`, and as many again each `pitch` later, `rows` times in all.
    #[inline(always)]
    pub(crate) unsafe fn positions<V: Vector>(&self, first: usize, [rows, pitch, count]: [usize; 3], scratch: *mut u8) {
        let machine = &mut Machine::new(self, scratch);
        let width = self.sizes[self.inner()];
        let (rows, count) = if pitch == count { (1, rows * count) } else { (rows, count) };
        for row in 0..rows {
            let mut at = first + row * pitch;
            let end = at + count;
            while at < end {
                machine.seek(0..self.inner(), at / width);
                at += machine.start_run(at % width, end - at);
                // A processor does not foresee such short rows. A residual mostly lies as the result does.
                for x in
                    self.operands.iter().filter(|x| rows > 1 && x.axes == self.out.axes && x.first != self.out.first)
                {
                    V::prefetch(machine.place(x).cast::<u32>().wrapping_add(4 * pitch), machine.count);
                }
                let results = machine.evaluate::<V>();
                machine.store::<V>(results);
            }
        }
    }

    /// Each lane has a result of its own.
    #[inline(always)]
    unsafe fn reduce_across<V: Vector>(&self, machine: &mut Machine, reducer: Reducer, axes: Range<usize>) -> Register {
        let terms = self.sizes[axes.clone()].iter().product::<usize>();
        let totals = machine.spare();
        let is_float = self.out.dtype == DType::F32;
        kernel!(V, {
            for term in 0..terms {
                let values = machine.evaluate::<V>();
                for at in (0..machine.count).step_by(V::LANES) {
                    let own = values.vector::<V>(at);
                    let total = if term == 0 { own } else { combine(reducer, is_float, V::load(totals.add(at)), own) };
                    let is_done = reducer == Reducer::Mean && term + 1 == terms;
                    if is_done { total / V::float(terms as f32) } else { total }.store(totals.add(at));
                }
                machine.advance(axes.clone());
            }
        });
        Register::varying(totals)
    }

    /// All lanes go into one result.
    #[inline(always)]
    unsafe fn reduce_along<V: Vector>(&self, machine: &mut Machine, reducer: Reducer, outer: usize) {
        let rows = self.sizes[outer..self.inner()].iter().product::<usize>();
        let width = self.sizes[self.inner()];
        let is_float = self.out.dtype == DType::F32;
        let is_sum = matches!(reducer, Reducer::Sum | Reducer::Mean);
        kernel!(V, {
            let mut sum = 0.0;
            let mut lanes = None;
            // Of a log of exponentials, what has been taken off their arguments.
            let mut shift = f32::MIN;
            for _ in 0..rows {
                for start in (0..width).step_by(RUN) {
                    let count = machine.start_run(start, usize::MAX);
                    let values = machine.evaluate::<V>();
                    if is_sum && is_float {
                        sum += total!(V, count, |at| values.vector::<V>(at));
                        continue;
                    }
                    if reducer == Reducer::LogSumExp {
                        let distinct = if values.mask == 0 { 1 } else { count };
                        let peak = peak::<V>(values.first.cast(), distinct, shift).min(f32::MAX);
                        sum *= f64::from(shift - peak).exp();
                        shift = peak;
                        sum += total!(V, count, |at| exp(values.vector::<V>(at) - V::float(shift)));
                        continue;
                    }
                    let mut own = lanes.unwrap_or(if is_sum { V::zero() } else { V::broadcast(values.first) });
                    for at in (0..count).step_by(V::LANES) {
                        own = V::first(count - at).select(combine(reducer, is_float, own, values.vector(at)), own);
                    }
                    lanes = Some(own);
                }
                machine.advance(outer..self.inner());
            }
            let mut result = V::float(match reducer {
                Reducer::Mean => sum / (rows as f64 * width as f64),
                Reducer::LogSumExp => sum.ln() + f64::from(shift),
                _ => sum,
            } as f32);
            if let Some(lanes) = lanes {
                let spare = machine.spare();
                lanes.store(spare);
                result = V::broadcast(spare);
                for lane in 1..V::LANES {
                    result = combine(reducer, is_float, result, V::broadcast(spare.add(lane)));
                }
            }
            fill!(V, machine.place(&self.out).cast::<u32>(), 1, |at| result);
        });
    }
}

/// Where a step's results are.
#[derive(Clone, Copy)]
struct Register {
    first: *const u32,
    /// No bits if they are the same all along the run. There is then one vector of them, or one of eight bytes.
    mask: usize,
}

impl Register {
    fn varying(first: *const u32) -> Self {
        Self { first, mask: usize::MAX }
    }

    #[inline(always)]
    unsafe fn vector<V: Vector>(self, at: usize) -> V {
        V::load(self.first.add(at & self.mask))
    }

    #[inline(always)]
    unsafe fn get<T>(self, at: usize) -> T {
        self.first.cast::<T>().add(at & self.mask).read()
    }
}

#[inline(always)]
fn combine<V: Vector>(reducer: Reducer, is_float: bool, a: V, b: V) -> V {
    match (reducer, is_float) {
        (Reducer::Max, true) => a.at_least(b) | b.is_nan(),
        (Reducer::Min, true) => a.at_most(b) | b.is_nan(),
        (_, true) => a + b,
        (Reducer::Max, false) => a.int_max(b),
        (Reducer::Min, false) => a.int_min(b),
        (_, false) => a.int_add(b),
    }
}

/// A run of a few positions costs nearly as much as a long one.
fn prefer_long_run(loops: &mut Loops) {
    let last = loops.last().map_or(0, |last| last.size);
    if let Some(longest) = (0..loops.len()).max_by_key(|&index| loops[index].size)
        && last < 8
        && loops[longest].size >= 4 * last
    {
        let longest = loops.remove(longest);
        loops.push(longest);
    }
}

fn analyze(formula: &Formula, operands: &[Tensor], loops: &[Loop], at: Bindings) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::with_capacity(formula.steps().len());
    for step in formula.steps() {
        let of = |operands: &[usize]| operands.iter().fold(0, |all, &operand| all | steps[operand].depends);
        let (depends, detail) = match step.term {
            Term::Element(input) => {
                let axes = operands[input].axes.iter().rev();
                (axes.fold(0, |all, axis| all << 1 | u32::from(axis.stride != 0)), 0)
            }
            Term::Load(_, ref coordinates) => (of(coordinates), 0),
            Term::Index(axis) => match loops.iter().position(|own| own.axis == axis) {
                Some(index) => (1 << index, index as i32),
                None => (0, -1),
            },
            Term::Size(ref dim) => (0, dim.at(at) as i32),
            Term::Constant(_) => (0, 0),
            Term::Unary(_, x) | Term::Cast(_, x) => (of(&[x]), 0),
            Term::Binary(_, a, b) => (of(&[a, b]), 0),
            Term::Select(condition, a, b) => (of(&[condition, a, b]), 0),
        };
        steps.push(Step { depends: depends | machine::START, detail });
    }
    steps
}
