//! Matmuls by experts. The rows are sorted by their experts, so that each expert is read once.

use std::ops::Range;

use lanecast_base::{Result, sort};
use lanecast_ir::{self as ir, DType, Expr, Formula, Value};
use lanecast_simd::{FEW_TOKENS, Job, Tensor};

use super::{Planner, misfit};
use crate::memory::elements;
use crate::plan::Action;

// SAFETY, of each use of `elements`: the tensor is dense, and an action runs between two jobs of its plan.

/// Of the pairs of a token and a choice.
#[derive(Clone)]
pub struct Groups {
    choices: Tensor,
    experts: usize,
    /// The pair at each place, and the place of each pair.
    pub order: Tensor,
    pub places: Tensor,
}

impl Groups {
    fn expert_of(&self, pair: u32) -> usize {
        (unsafe { elements::<i32>(&self.choices) }[pair as usize].max(0) as usize).min(self.experts - 1)
    }
}

impl Planner<'_> {
    pub fn experts(&mut self, attrs: ir::MatMul, count: usize, inputs: &[Value], shape: &[usize]) -> Result<Tensor> {
        let x = self.tensor(inputs[0])?;
        let groups = self.group(inputs[2], count)?;
        let x = self.as_matrix(&x)?;
        let sorted = self.pick_rows(&x, &groups.order, (groups.order.count() / x.size(0)) as i32)?;
        let y = self.project(attrs, &sorted, inputs.get(3).copied(), shape[0] <= FEW_TOKENS, |own, projection| {
            own.for_each_expert(&groups, move |expert, rows| Ok(vec![projection.job(expert, rows)?]));
            Ok(false)
        })?;
        self.pick_rows(&y, &groups.places, 1)?.reshape(shape).ok_or_else(misfit)
    }

    pub fn group(&mut self, choices: Value, experts: usize) -> Result<Groups> {
        let choices = self.dense(choices)?;
        let pairs = choices.count();
        let [order, places] = [self.allocate(DType::I32, &[pairs])?, self.allocate(DType::I32, &[pairs])?];
        let groups = Groups { choices, experts, order, places };
        let own = groups.clone();
        self.on_host(move || {
            let [order, places] = [&own.order, &own.places].map(|list| unsafe { elements::<u32>(list) });
            let sorted = sort::indices(pairs, &|a, b| own.expert_of(a as u32).cmp(&own.expert_of(b as u32)));
            for (place, pair) in sorted.into_iter().enumerate() {
                order[place] = pair as u32;
                places[pair] = place as u32;
            }
            Some(())
        });
        Ok(groups)
    }

    /// `jobs` gets each expert that has been chosen, with its sorted rows.
    pub fn for_each_expert(
        &mut self,
        groups: &Groups,
        jobs: impl Fn(usize, Range<usize>) -> Result<Vec<Job>> + 'static,
    ) {
        let groups = groups.clone();
        self.act(Action::Host(Box::new(move || {
            let order = unsafe { elements::<u32>(&groups.order) };
            let mut all = Vec::new();
            let mut end = 0;
            for run in order.chunk_by(|&a, &b| groups.expert_of(a) == groups.expert_of(b)) {
                end += run.len();
                all.extend(jobs(groups.expert_of(run[0]), end - run.len()..end)?);
            }
            Ok(all)
        })));
    }

    /// The row of each index over `divisor`.
    pub fn pick_rows(&mut self, x: &Tensor, indices: &Tensor, divisor: i32) -> Result<Tensor> {
        let pick = |[indices, x]: [Value; 2]| x.at([indices.at([Expr::index(0)]) / divisor, Expr::index(1)]);
        let out = self.allocate(DType::F32, &[indices.count(), x.width()])?;
        self.map(&Formula::of([DType::I32, DType::F32], DType::F32, pick)?, vec![indices.clone(), x.clone()], &out)?;
        Ok(out)
    }
}
