//! One thread's position in a program's space, and its registers.

use std::ops::Range;

use lanecast_ir::{Scalar, Term};

use super::{Program, RUN, Register, operands, steps};
use crate::Tensor;
use crate::vector::{Vector, fill, kernel};

/// A tensor and what it is reduced over have up to 12 axes each.
const MOST_AXES: usize = 25;

/// The bit of what every step depends on: that the machine is new.
pub const START: u32 = 1 << 31;

pub struct Machine<'a> {
    program: &'a Program,
    /// For each step, room for its results, and then room for one more.
    room: *mut u32,
    words: usize,
    pub registers: *mut Register,
    /// Of the run's first position.
    coordinates: [usize; MOST_AXES],
    pub count: usize,
    changed: u32,
}

fn words_per_step(program: &Program) -> usize {
    if program.formula.steps().iter().any(|step| step.dtype.bytes() == 8) { 2 * RUN } else { RUN }
}

impl<'a> Machine<'a> {
    pub fn scratch(program: &Program) -> usize {
        (program.steps.len() + 1) * (4 * words_per_step(program) + size_of::<Register>())
    }

    #[inline(always)]
    pub unsafe fn new(program: &'a Program, scratch: *mut u8) -> Self {
        let room = scratch.cast::<u32>();
        let words = words_per_step(program);
        let registers = room.add((program.steps.len() + 1) * words).cast();
        Self { program, room, words, registers, coordinates: [0; _], count: 0, changed: u32::MAX }
    }

    pub unsafe fn spare(&self) -> *mut u32 {
        self.room.add(self.program.steps.len() * self.words)
    }

    #[inline(always)]
    fn set(&mut self, axis: usize, coordinate: usize) {
        self.changed |= u32::from(self.coordinates[axis] != coordinate) << axis;
        self.coordinates[axis] = coordinate;
    }

    /// To the position of these axes that has this row-major index.
    #[inline(always)]
    pub fn seek(&mut self, axes: Range<usize>, mut index: usize) {
        for axis in axes.rev() {
            self.set(axis, index % self.program.sizes[axis]);
            index /= self.program.sizes[axis];
        }
    }

    /// To the next position of these axes, or from the last to the first.
    #[inline(always)]
    pub fn advance(&mut self, axes: Range<usize>) {
        for axis in axes.rev() {
            let next = self.coordinates[axis] + 1;
            if next < self.program.sizes[axis] {
                return self.set(axis, next);
            }
            self.set(axis, 0);
        }
    }

    /// Returns how long the run is, which is at most `most`.
    #[inline(always)]
    pub fn start_run(&mut self, start: usize, most: usize) -> usize {
        let inner = self.program.inner();
        let count = (self.program.sizes[inner] - start).min(RUN).min(most);
        self.set(inner, start);
        self.changed |= u32::from(count > self.count) << inner;
        self.count = count;
        count
    }

    /// Of the run's first position, in a tensor that has the program's axes.
    #[inline(always)]
    pub unsafe fn place(&self, tensor: &Tensor) -> *mut u8 {
        let offsets = tensor.axes.iter().zip(&self.coordinates).map(|(axis, &at)| at as isize * axis.stride);
        tensor.first.offset(offsets.sum::<isize>() * tensor.dtype.bytes() as isize)
    }

    /// The formula's results on the run.
    #[inline(always)]
    pub unsafe fn evaluate<V: Vector>(&mut self) -> Register {
        kernel!(V, {
            let program = self.program;
            let inner = program.inner();
            let changed = std::mem::take(&mut self.changed);
            for (index, (own, step)) in program.steps.iter().zip(program.formula.steps()).enumerate() {
                if own.depends & changed == 0 {
                    continue;
                }
                let varies = own.depends >> inner & 1 == 1;
                let count = if varies { self.count } else { 1 };
                let out = self.room.add(index * self.words);
                let mut first = out.cast_const();
                match step.term {
                    Term::Element(input) => {
                        let x = &program.operands[input];
                        first = operands::strided::<V>(self.place(x), x.dtype, x.stride(inner), out, count);
                    }
                    Term::Load(input, ref coordinates) => {
                        first = self.load::<V>(&program.operands[input], coordinates, out, count);
                    }
                    Term::Index(_) => {
                        let start = self.coordinates.get(own.detail as usize).map_or(0, |&start| start);
                        for at in (0..count).step_by(V::LANES) {
                            V::iota().int_add(V::int((start + at) as i32)).store(out.add(at));
                        }
                    }
                    Term::Size(_) => steps::write(out, 0, step.dtype, Scalar::Int(own.detail.into())),
                    Term::Constant(value) => steps::write(out, 0, step.dtype, value),
                    _ => steps::compute::<V>(&program.formula, index, self.registers, out, count),
                }
                if !varies && step.dtype.bytes() == 4 {
                    V::broadcast(first).store(out);
                    first = out;
                }
                self.registers.add(index).write(Register { first, mask: if varies { usize::MAX } else { 0 } });
            }
            self.registers.add(program.steps.len() - 1).read()
        })
    }

    /// Each coordinate is clamped to its axis.
    #[inline(always)]
    unsafe fn load<V: Vector>(&self, x: &Tensor, coordinates: &[usize], out: *mut u32, count: usize) -> *const u32 {
        let inner = self.program.inner();
        let start = self.coordinates[inner];
        let mut offset = 0;
        // Of the axes whose coordinate is the run's own, and so needs no list.
        let mut stride = 0;
        let listed = out.add(self.words - RUN).cast::<i32>();
        let mut has_list = false;
        for (axis, &step) in x.axes.iter().zip(coordinates) {
            let register = self.registers.add(step).read();
            if register.mask == 0 {
                offset += (register.get::<i32>(0).max(0) as usize).min(axis.size - 1) as isize * axis.stride;
            } else if matches!(self.program.formula.steps()[step].term, Term::Index(_)) && start + count <= axis.size {
                offset += start as isize * axis.stride;
                stride += axis.stride;
            } else {
                for at in (0..count).step_by(V::LANES) {
                    let clamped = register.vector::<V>(at).int_max(V::zero()).int_min(V::int(axis.size as i32 - 1));
                    let before = if has_list { V::load(listed.add(at)) } else { V::zero() };
                    clamped.int_mul(V::int(axis.stride as i32)).int_add(before).store(listed.add(at));
                }
                has_list = true;
            }
        }
        let first = x.first.offset(offset * x.dtype.bytes() as isize);
        if !has_list {
            return operands::strided::<V>(first, x.dtype, stride, out, count);
        }
        operands::gather(first, x.dtype, stride, listed, out, count);
        out
    }

    #[inline(always)]
    pub unsafe fn store<V: Vector>(&self, results: Register) {
        let out = &self.program.out;
        let first = self.place(out);
        let stride = out.stride(self.program.inner());
        let count = self.count;
        match out.dtype.bytes() {
            4 if stride == 1 => kernel!(V, fill!(V, first.cast::<u32>(), count, |at| results.vector(at))),
            4 => (0..count).for_each(|at| first.cast::<u32>().offset(at as isize * stride).write(results.get(at))),
            _ => (0..count).for_each(|at| first.cast::<u64>().offset(at as isize * stride).write(results.get(at))),
        }
    }
}
