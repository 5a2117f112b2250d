//! Loops, whose jobs are planned once and run for each trip, and recurrent layers.

use lanecast_base::Result;
use lanecast_ir::{self as ir, DType, Expr, Formula, Type, Value};
use lanecast_simd::{Recurrence, Tensor};
use smallvec::smallvec;

use super::{Outputs, Planner, misfit};
use crate::memory::{Buffer, bytes_for, elements};
use crate::plan::Action;

/// Of one task of a recurrent layer, so that it can be stopped soon.
const SPAN_WORK: u64 = 1 << 26;

impl Planner<'_> {
    pub fn carried(&mut self, initial: Value) -> Result<Tensor> {
        let initial = self.tensor(initial)?;
        let own = self.copied(&initial)?;
        self.body_start = self.plan.actions.len();
        Ok(own)
    }

    pub fn repeat(&mut self, trips: usize, count: usize, inputs: &[Value], outputs: &[Type]) -> Result<Outputs> {
        let mut results: Outputs = self.tensors(&inputs[..count])?.into();
        let mut next = self.tensors(&inputs[count..2 * count])?;
        // One may be a view of a carried value that is about to be overwritten.
        for (next, &value) in next.iter_mut().zip(&inputs[count..]) {
            if inputs[..count].contains(&self.model.graph.base(value)) {
                *next = self.copied(next)?;
            }
        }
        for (&value, ty) in inputs[2 * count..].iter().zip(&outputs[count..]) {
            let x = self.dense(value)?;
            let shape = self.shape(&ty.shape);
            // A block of the pool might be one that the body writes.
            let stack = self.literal(Buffer::new(bytes_for(x.dtype, &shape))?, x.dtype, &shape);
            let (trip, all) = (results[0].clone(), stack.clone());
            // SAFETY: the tensors are dense, and an action runs between two jobs of its plan.
            self.on_host(move || unsafe {
                let row = elements::<u8>(&x);
                let start = elements::<u32>(&trip)[0] as usize * row.len();
                elements(&all).get_mut(start..start + row.len()).map(|place| place.copy_from_slice(row))
            });
            results.push(stack);
        }
        next.iter().zip(&results).try_for_each(|(next, carried)| self.copy(next, carried))?;
        match trips {
            0 => self.plan.actions.truncate(self.body_start),
            _ => self.act(Action::Repeat { from: self.body_start, trips }),
        }
        Ok(results)
    }

    /// Of floats `[.., depth, cols]`, as `[the rest, panels, depth, lanes]`. `number` is for `once`.
    pub fn in_panels(&mut self, value: Value, number: usize) -> Result<Tensor> {
        self.once(self.is_constant(value), number, |own| {
            let x = own.tensor(value)?;
            let [depth, cols] = [2, 1].map(|back| x.size(x.axes.len() - back));
            let x = x.reshape(&[x.count() / depth / cols, depth, cols]).ok_or_else(misfit)?;
            let width = 2 * own.model.isa.lanes;
            let out = own.allocate(DType::F32, &[x.size(0), cols.div_ceil(width), depth, width])?;
            let pick = |[x]: [Value; 1]| {
                x.at([Expr::index(0), Expr::index(2), Expr::index(1) * width as i32 + Expr::index(3)])
            };
            own.map(&Formula::of([DType::F32], DType::F32, pick)?, vec![x], &out).map(|()| out)
        })
    }

    pub fn recurrence(&mut self, attrs: ir::Recurrence, inputs: &[Value], shape: &[usize]) -> Result<Outputs> {
        let [projected, bias, lengths] = [self.rows(inputs[0])?, self.rows(inputs[2])?, self.rows(inputs[4])?];
        let panels = self.in_panels(inputs[1], 1)?;
        let initial = self.tensor(inputs[3])?;
        let states = self.copied(&initial)?;
        let out = self.allocate(DType::F32, shape)?;
        let mut start = 0;
        while start < shape[0] && out.count() > 0 {
            let [projected, panels, bias, lengths, states, out] =
                [&projected, &panels, &bias, &lengths, &states, &out].map(Tensor::clone);
            let mut job = Recurrence { attrs, projected, panels, bias, lengths, states, out, steps: 0..0 };
            job.steps = start..shape[0].min(start + (SPAN_WORK / job.step_work()).max(1) as usize);
            start = job.steps.end;
            self.push(job);
        }
        Ok(smallvec![out, states])
    }
}
