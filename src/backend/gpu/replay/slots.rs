//! A replay as one of several slots: its steps join theirs, and its states can be copied.

use std::ops::Range;

use async_trait::async_trait;
use futures::channel::oneshot;
use lanecast_base::Result;
use lanecast_ir::{Bindings, Seat};

use super::Replay;
use super::programs::{Programs, SlotStep};
use crate::gpu::memory::part;
use crate::gpu::readback::{Pending, Readback};
use crate::{Data, Forks, Place, Session, SlotSession, Step};

pub struct HeldStep {
    at: Bindings,
    outputs: Vec<Place>,
    submitted: oneshot::Sender<Pending>,
}

impl Programs {
    /// In as few steps as the programs allow. Whoever calls this has the turn, so no step is added meanwhile.
    async fn run_held(&self) -> Result<()> {
        while let Some((count, program)) = self.next_batch()? {
            self.prepare(program).await?;
            let batch: Vec<_> = self.held.borrow_mut().drain(..count).collect();
            let steps: Vec<_> = batch.iter().map(HeldStep::step).collect();
            let results = self.run(program, self.gpu.encoder(), &steps)?;
            batch.into_iter().zip(results).for_each(|(step, pending)| _ = step.submitted.send(pending));
        }
        Ok(())
    }

    /// How many of the held steps one program takes, and which.
    fn next_batch(&self) -> Result<Option<(usize, usize)>> {
        let held = self.held.borrow();
        let steps: Vec<_> = held.iter().map(HeldStep::step).collect();
        let count = (2..=steps.len()).rev().find(|&count| self.program_for(&steps[..count]).is_ok()).unwrap_or(1);
        steps.get(..count).map(|steps| Ok((count, self.program_for(steps)?))).transpose()
    }
}

impl HeldStep {
    fn step(&self) -> SlotStep<'_> {
        SlotStep { at: self.at, outputs: &self.outputs }
    }
}

impl Replay {
    /// Runs the step that it holds, if any, with those of the other slots.
    pub(super) async fn submit_held(&mut self) -> Result<()> {
        let Some(pending) = &mut self.held else { return Ok(()) };
        let mut outcome = Ok(());
        if self.programs.held.borrow().iter().any(|step| step.at.seat.slot == self.slot) {
            let _turn = self.programs.turn.lock().await;
            outcome = self.programs.run_held().await;
            // After a failure, the other slots try again without this one.
            self.programs.held.borrow_mut().retain(|step| step.at.seat.slot != self.slot);
        }
        let submitted = pending.try_recv().ok().flatten();
        self.held = None;
        submitted.map_or(outcome, |pending| {
            self.readback.push(pending);
            Ok(())
        })
    }

    /// The buffer and the bytes of each of a slot's caches and recurrent states.
    fn states(&self, slot: usize, tokens: usize) -> Vec<(usize, Range<u64>)> {
        let Programs { plan, memory, .. } = &*self.programs;
        let region = memory.region(slot);
        let caches = plan.persistent.caches.values().map(|cache| (cache.buffer, part(cache, slot, region, tokens)));
        caches.chain(plan.persistent.recurrent.values().map(|state| (state.buffer, state.part(slot)))).collect()
    }

    /// `direction` orders the buffers of each recurrent state and of its checkpoint as source and destination.
    fn copy_states(&self, checkpoint: usize, direction: fn(usize, usize) -> [usize; 2]) {
        let Programs { gpu, plan, memory, .. } = &*self.programs;
        let buffers = memory.buffers();
        let mut encoder = gpu.encoder();
        for state in plan.persistent.recurrent.values() {
            let [from, to] = direction(state.buffer, state.checkpoints[checkpoint]).map(|it| &buffers[it]);
            let Range { start, end } = state.part(self.slot);
            encoder.copy_buffer_to_buffer(from, start, to, start, end - start);
        }
        gpu.queue.submit([encoder.finish()]);
    }

    fn set_written(&self, tokens: usize) {
        self.programs.memory.regions.borrow_mut()[self.slot].written = tokens;
    }
}

#[async_trait(?Send)]
impl SlotSession for Replay {
    fn forks(&self) -> Forks {
        let programs = self.programs.clone();
        Box::new(move |slot| {
            let mut fork = Self::new(programs.clone(), slot);
            Box::pin(async { fork.reserve(0).await.map(|()| Box::new(fork) as Box<dyn Session>) })
        })
    }

    async fn hold(&mut self, step: Step<'_>) -> Result<()> {
        self.submit_held().await?;
        let programs = self.programs.clone();
        let _turn = programs.turn.lock().await;
        let at = self.admit(step).await?;
        self.begin(at, step.inputs, None)?;
        let (submitted, pending) = oneshot::channel();
        programs.held.borrow_mut().push(HeldStep { at, outputs: step.outputs.into(), submitted });
        self.held = Some(pending);
        Ok(())
    }

    async fn release(&mut self) -> Result<()> {
        self.submit_held().await
    }

    fn shortest_past(&self) -> usize {
        self.programs.plan.persistent.rings.shortest_past(self.programs.memory.region(self.slot).written)
    }

    fn save(&mut self, checkpoint: usize) {
        self.copy_states(checkpoint, |state, saved| [state, saved]);
    }

    fn restore(&mut self, checkpoint: usize) {
        self.copy_states(checkpoint, |state, saved| [saved, state]);
    }

    fn clear(&mut self) {
        self.programs.held.borrow_mut().retain(|step| step.at.seat.slot != self.slot);
        self.programs.memory.regions.borrow_mut()[self.slot].used = 0;
    }

    async fn reserve(&mut self, tokens: usize) -> Result<()> {
        let programs = &self.programs;
        let _turn = programs.turn.lock().await;
        let seat = Seat { slot: self.slot, ..Seat::default() };
        programs.reserve(Bindings { seat, ..programs.plan.bounds }, tokens).await?;
        programs.run_held().await
    }

    fn copy_slot(&mut self, from: usize, tokens: usize) {
        let Programs { gpu, plan, memory, .. } = &*self.programs;
        let mut encoder = gpu.encoder();
        for ((buffer, source), (_, own)) in self.states(from, tokens).into_iter().zip(self.states(self.slot, tokens)) {
            memory.copy_within(&mut encoder, buffer, source, own.start);
        }
        for state in plan.persistent.recurrent.values() {
            for &buffer in &state.checkpoints {
                memory.copy_within(&mut encoder, buffer, state.part(from), state.part(self.slot).start);
            }
        }
        gpu.queue.submit([encoder.finish()]);
        self.set_written(memory.region(from).written);
    }

    fn least_bytes(&self) -> usize {
        let persistent = &self.programs.plan.persistent;
        let rings = persistent.caches.values().map(|cache| cache.period.unwrap_or(0) * cache.token_bytes);
        let states =
            persistent.recurrent.values().map(|state| state.part(0).end as usize * (1 + state.checkpoints.len()));
        rings.chain(states).fold(0, usize::saturating_add)
    }

    fn state_sizes(&self, tokens: usize) -> Vec<usize> {
        self.states(self.slot, tokens).into_iter().map(|(_, bytes)| (bytes.end - bytes.start) as usize).collect()
    }

    async fn read_state(&mut self, index: usize, tokens: usize) -> Result<Vec<u8>> {
        let Programs { gpu, memory, .. } = &*self.programs;
        let (buffer, bytes) = self.states(self.slot, tokens).swap_remove(index);
        let mut readback = Readback::default();
        readback.submit(gpu, gpu.encoder(), [(&*memory.buffers()[buffer], bytes, Place::Host)].into_iter());
        Ok(readback.receive(gpu).await?.iter().flatten().flat_map(Data::values::<u8>).collect())
    }

    fn write_state(&mut self, index: usize, tokens: usize, bytes: &[u8]) {
        let (buffer, place) = self.states(self.slot, tokens).swap_remove(index);
        self.programs.gpu.write(&self.programs.memory.buffers()[buffer], place.start, bytes);
        self.set_written(tokens);
    }
}
