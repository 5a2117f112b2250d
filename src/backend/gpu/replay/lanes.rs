//! Several replays of one plan, each a lane with its own caches and states.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use futures::channel::oneshot;

use super::{Replay, Stage, outputs_of};
use crate::backend::gpu::memory::Memory;
use crate::backend::gpu::round::{self, Held};
use crate::backend::gpu::{Buffer, Gpu};
use crate::backend::{Data, Step};
use crate::error::{Result, bail};
use crate::plan::Plan;

/// What the lanes have in common.
pub struct Shared {
    weights: HashMap<usize, Rc<Buffer>>,
    /// Of each program, the first lane's scratch buffers that the others may use, while it keeps them. Only the steps
    /// of a round run between each other.
    scratch: Vec<Vec<Weak<Buffer>>>,
    held: RefCell<Vec<Held>>,
}

impl Shared {
    pub(super) fn new(plan: &Plan, memory: &Memory, stages: &[Stage]) -> Self {
        let scratch = stages.iter().enumerate().map(|(program, stage)| {
            let shared = |(buffer, stride): (&Rc<Buffer>, Option<u64>)| match stride {
                None if plan.joint == Some(program) => Weak::new(),
                _ => Rc::downgrade(buffer),
            };
            stage.scratch.iter().zip(plan.programs[program].lane_strides()).map(shared).collect()
        });
        Self { weights: memory.weights(), scratch: scratch.collect(), held: RefCell::default() }
    }
}

impl Replay {
    pub(super) async fn fork(gpu: Rc<Gpu>, plan: Rc<Plan>, shared: Rc<Shared>, lane: usize) -> Result<Self> {
        let memory = Memory::new(&gpu, &plan, shared.weights.keys().copied().collect(), shared.weights.clone()).await?;
        let stages = shared.scratch.iter().map(|buffers| {
            // An empty one grows when its program is prepared.
            let scratch = buffers.iter().map(|buffer| buffer.upgrade().unwrap_or_else(|| gpu.storage(0).into()));
            Stage { scratch: scratch.collect(), ..Stage::default() }
        });
        let stages = stages.collect();
        Ok(Self::assemble(gpu, plan, shared, lane, memory, stages))
    }

    /// Readies a step of the joint program, and leaves it for the next round.
    pub(super) fn leave_for_round(&mut self, index: usize, Step { mut at, inputs, outputs }: Step<'_>) -> Result<()> {
        at.lanes = self.lane + 1;
        self.begin(at);
        let Self { gpu, plan, memory, stages, readback, lane, .. } = self;
        let Stage { compiled: Some(compiled), scratch, bind_groups: Some(bind_groups), rows, .. } = &mut stages[index]
        else {
            bail!(Internal, "a program ran before it was ready");
        };
        for (index, data) in inputs {
            let Data::Host(bytes) = data else { bail!(Internal, "a lane's inputs must be on the host") };
            plan.kept.inputs.get(index).inspect(|&&buffer| gpu.write(&memory.buffers[buffer], 0, bytes));
        }
        let program = &plan.programs[index];
        let launches = compiled.launches(gpu, program, bind_groups, at);
        let copies = readback.copies(gpu, outputs_of(program, memory, scratch, rows, at, outputs));
        let (submitted, pending) = oneshot::channel();
        self.shared.held.borrow_mut().push(Held { lane: *lane, launches, copies, submitted });
        self.held = Some(pending);
        Ok(())
    }

    /// Runs the round that has this lane's held step, unless another lane has done that.
    pub(super) fn finish_round(&mut self) {
        let Some(mut pending) = self.held.take() else { return };
        if self.shared.held.borrow().iter().any(|step| step.lane == self.lane) {
            round::run(&self.gpu, self.shared.held.take());
        }
        pending.try_recv().into_iter().flatten().for_each(|pending| self.readback.push(pending));
    }
}
