//! The ops of a backward pass.

use std::ops::Range;

use lanecast_base::Result;
use lanecast_ir::{AttentionForm, DType, GradientOp, Type, Value};
use lanecast_simd::{AttentionGradient, Job, Pack, Tensor, TransposedMatMul};
use smallvec::smallvec;

use super::{Outputs, Planner, misfit};

impl Planner<'_> {
    pub fn gradient(&mut self, op: &GradientOp, inputs: &[Value], outputs: &[Type]) -> Result<Outputs> {
        let result = match op {
            GradientOp::Recall => self.tensor(inputs[0])?,
            GradientOp::MatMul { experts } => {
                let dx = self.transposed(inputs, *experts)?;
                dx.reshape(&self.shape(&outputs[0].shape)).ok_or_else(misfit)?
            }
            GradientOp::Attention(attrs) => return self.attention_gradient(attrs, inputs, outputs),
        };
        Ok(smallvec![result])
    }

    fn transposed(&mut self, inputs: &[Value], experts: usize) -> Result<Tensor> {
        let stored = self.model.nodes[self.node].weights.first().ok_or_else(misfit)?.clone();
        let cols = self.model.graph.weight(inputs[1]).ok_or_else(misfit)?.cols;
        let lanes = self.model.isa.lanes;
        let dy = self.tensor(inputs[0])?;
        let groups = inputs.get(2).map(|&choices| self.group(choices, experts)).transpose()?;
        let mut dy = self.as_matrix(&dy)?;
        if let Some(groups) = &groups {
            dy = self.pick_rows(&dy, &groups.order, 1)?;
        }
        let vectors = dy.size(0);
        let panels = self.allocate(DType::F32, &[vectors.next_multiple_of(2 * lanes), dy.width()])?.first.cast();
        let dx = self.allocate(DType::F32, &[vectors, cols])?;
        let all = dx.clone();
        let jobs = move |expert: usize, rows: Range<usize>| {
            let own = |all: &Tensor| all.clone().slice(0, rows.start, rows.len()).ok_or_else(misfit);
            let product =
                TransposedMatMul { panels, weight: stored.matrix(expert), depth: dy.width(), out: own(&all)? };
            Ok(Vec::<Job>::from([Pack { x: own(&dy)?, out: panels, lanes }.into(), product.into()]))
        };
        let Some(groups) = groups else {
            jobs(0, 0..vectors)?.into_iter().for_each(|job| self.push(job));
            return Ok(dx);
        };
        self.for_each_expert(&groups, jobs);
        self.pick_rows(&dx, &groups.places, 1)
    }

    fn attention_gradient(&mut self, attrs: &AttentionForm, inputs: &[Value], outputs: &[Type]) -> Result<Outputs> {
        let [y, dy] = [self.rows(inputs[3])?, self.rows(inputs[4])?];
        let forward = self.attention_job(attrs, &[&inputs[..3], &inputs[5..]].concat(), y)?;
        let mut results: Outputs = smallvec![self.by_tokens(&self.shape(&outputs[0].shape))?];
        for ty in &outputs[1..] {
            let mut shape = self.shape(&ty.shape);
            let width = shape[3];
            shape[3] = width.next_multiple_of(2 * self.model.isa.lanes);
            results.push(self.allocate(DType::F32, &shape)?.slice(3, 0, width).ok_or_else(misfit)?);
        }
        self.push(AttentionGradient { forward, dy, results: results.first_chunk().cloned().ok_or_else(misfit)? });
        Ok(results)
    }
}
