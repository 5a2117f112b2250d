//! The generation loop of chat, Whisper and the speech models: `prefill` takes in a prompt, and `decode` goes on from
//! it, mostly one position at a time.
//!
//! A step leaves its token or frame on the device, where the next step reads it. So the host submits several steps
//! before it reads the first result, and the GPU does not wait for it:
//!
//! ```text
//! host     submit 1 2 3 4 | read 1, submit 5 | read 2, submit 6 | read 3: stop
//! device   step 1           step 2             step 3             steps 4, 5 and 6, which nobody reads
//! ```
//!
//! A stop and a cancellation, which drops the future, are the same: the steps in flight run out. They only write cache
//! positions that the next prompt overwrites, and its `prefill` discards their results.

#[cfg(test)]
mod tests;

use std::ops::{ControlFlow, Range};

use lanecast_backend::{Step, TensorMap};
use lanecast_base::Result;
use lanecast_ir::Bindings;
use web_time::Instant;

use super::Runner;
use super::batch::BatchMember;

/// One step of a prompt.
pub struct PromptChunk {
    pub at: Bindings,
    pub inputs: TensorMap,
    /// An output to wait for before more than one further chunk is submitted. Two long chunks keep the GPU busy, and
    /// more would run on after a cancellation.
    pub awaited: Option<&'static str>,
}

impl PromptChunk {
    /// All of these positions, with no waiting.
    pub fn whole(positions: Range<usize>, inputs: TensorMap) -> Self {
        Self { at: Bindings::step(positions.len(), positions.start), inputs, awaited: None }
    }
}

/// What a generator wants to do next.
pub enum Next {
    Step {
        at: Bindings,
        /// Those that change.
        inputs: TensorMap,
        /// An output to read beside the usual ones.
        also: Option<&'static str>,
    },
    /// A step should follow, but only after the next result.
    Wait,
    /// The loop ends once the steps in flight have been read, unless one of them takes the generator back.
    End,
}

impl Next {
    /// The step of the next position.
    pub fn position(runner: &Runner, inputs: TensorMap) -> Self {
        Self::Step { at: Bindings::step(1, runner.past.get()), inputs, also: None }
    }
}

/// A task's part in `Runner::decode`: all that differs between chat, Whisper and the speech models.
pub trait Generator {
    async fn next(&mut self, runner: &mut Runner) -> Result<Next> {
        Ok(Next::position(runner, TensorMap::new()))
    }

    /// The host's work while the device computes the next result.
    fn while_waiting(&mut self) -> Result<()> {
        Ok(())
    }

    /// Takes each result in order, and tells whether to stop. It may take the runner back to an earlier position.
    async fn accept(&mut self, runner: &mut Runner, outputs: &TensorMap) -> Result<ControlFlow<()>>;
}

impl Runner {
    /// Submits the positions from `past` to `end`. `chunk` is offered as many as fit a step, and may take fewer. Only
    /// the last step is left in flight, with `outputs`, for `decode` or `receive` to read.
    pub async fn prefill(
        &mut self,
        end: usize,
        outputs: &[&str],
        mut chunk: impl FnMut(&mut Self, Range<usize>) -> Result<PromptChunk>,
    ) -> Result<()> {
        self.discard_results().await?;
        let member = self.batch.join();
        while self.past.get() < end {
            let past = self.past.get();
            let offered = past..end.min(past + self.bounds().new);
            let PromptChunk { at, inputs, awaited } = chunk(self, offered)?;
            let is_last = at.past + at.new == end;
            let places = self.places(if is_last { outputs } else { awaited.as_slice() })?;
            self.submit_in_batch(Step { at, inputs: &inputs, outputs: &places }, &member).await?;
            if self.in_flight > 1 {
                self.receive().await?;
            }
        }
        Ok(())
    }

    /// Hands `generator` the result of the prompt, and then those of its steps, which go up to the position `end`.
    /// Returns `Break` if that has stopped it.
    pub async fn decode(
        &mut self,
        end: usize,
        outputs: &[&str],
        generator: &mut impl Generator,
    ) -> Result<ControlFlow<()>> {
        // The rest of the batch waits for a member, so it is one only while it has steps to submit.
        let mut membership = None;
        let mut last_arrival = None;
        loop {
            while self.past.get() < end {
                let member = membership.get_or_insert_with(|| self.batch.join());
                if self.in_flight >= self.pace.in_flight() {
                    break;
                }
                match generator.next(self).await? {
                    Next::Step { at, inputs, also } => {
                        // A result that the host has waited for tells nothing about the pace.
                        last_arrival.take_if(|_| self.in_flight == 0);
                        let outputs = &self.places(&[outputs, also.as_slice()].concat())?;
                        self.submit_in_batch(Step { at, inputs: &inputs, outputs }, member).await?;
                    }
                    Next::Wait => break,
                    Next::End => {
                        membership = None;
                        break;
                    }
                }
            }
            membership.take_if(|_| self.past.get() >= end);
            if self.in_flight == 0 {
                return Ok(ControlFlow::Continue(()));
            }
            generator.while_waiting()?;
            let results = self.receive().await?;
            let now = Instant::now();
            if let Some(before) = last_arrival.replace(now) {
                self.pace.record(now - before);
            }
            if generator.accept(self, &results).await?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
    }

    /// Holds the step until each slot that is at work has one. They then run as one.
    async fn submit_in_batch(&mut self, step: Step<'_>, member: &BatchMember) -> Result<()> {
        if self.is_alone() {
            return self.submit(step).await;
        }
        self.session.slot()?.hold(step).await?;
        self.count(step);
        let held = HeldStep { runner: self, step };
        member.wait_for_others().await;
        held.runner.session.slot()?.release().await.inspect_err(|_| held.runner.past.set(step.at.past))
    }
}

/// A cancellation takes the step back, if the device has not run it.
struct HeldStep<'a> {
    runner: &'a mut Runner,
    step: Step<'a>,
}

impl Drop for HeldStep<'_> {
    fn drop(&mut self) {
        if self.runner.session.slot().is_ok_and(|slot| slot.withdraw()) {
            self.runner.past.set(self.step.at.past);
            self.runner.in_flight -= usize::from(!self.step.outputs.is_empty());
        }
    }
}
