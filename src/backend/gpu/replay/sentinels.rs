//! For tests: a session that finds writes past the end of a scratch value.

use async_trait::async_trait;
use lanecast_base::Result;
use lanecast_ir::Bindings;

use super::Replay;
use super::programs::{LoadedProgram, Programs};
use crate::gpu::readback::Readback;
use crate::{Data, Place, Session, SlotSession, Step};

/// A NaN, so that reading what was never written shows too.
const SENTINEL: u32 = 0x7fc0_dead;
const MARGIN: u64 = 256;

pub struct Guarded(Replay);

impl Replay {
    pub fn guarded(self) -> Guarded {
        let Programs { gpu, plan, loaded, .. } = &*self.programs;
        for (program, loaded) in plan.programs.iter().zip(loaded.borrow_mut().iter_mut()) {
            let largest = program.bounds(plan.bounds);
            *loaded = LoadedProgram::new(
                program.scratch.iter().map(|it| gpu.storage(it.at(largest) + MARGIN).into()).collect(),
            );
        }
        Guarded(self)
    }
}

#[async_trait(?Send)]
impl Session for Guarded {
    fn bounds(&self) -> Bindings {
        self.0.bounds()
    }

    fn most_in_flight(&self) -> usize {
        1
    }

    fn kernels(&self, new: usize) -> Vec<&str> {
        self.0.kernels(new)
    }

    fn slot(&mut self) -> Result<&mut dyn SlotSession> {
        self.0.slot()
    }

    async fn submit(&mut self, step: Step<'_>) -> Result<()> {
        let at = step.at;
        let programs = self.0.programs.clone();
        let gpu = programs.gpu.clone();
        let program = programs.plan.program_for(step.at.new).unwrap();
        let buffers = programs.loaded.borrow()[program].scratch.clone();
        for buffer in &buffers {
            gpu.write(buffer, 0, bytemuck::cast_slice(&vec![SENTINEL; buffer.size() as usize / 4]));
        }
        self.0.submit(step).await?;

        let program = &programs.plan.programs[program];
        let ends = program.scratch.iter().map(|size| size.exactly(Bindings { slots: 1, ..program.step(at) }));
        let tails = buffers.iter().zip(ends).map(|(buffer, end)| (&**buffer, end..buffer.size(), Place::Host));
        let mut readback = Readback::default();
        readback.submit(&gpu, gpu.encoder(), tails);
        for tail in readback.receive(&gpu).await?.unwrap_or_default() {
            assert!(
                tail.values::<u32>().iter().all(|&word| word == SENTINEL),
                "{:?} wrote past an end",
                self.kernels(at.new)
            );
        }
        Ok(())
    }

    async fn receive(&mut self) -> Result<Option<Vec<Data>>> {
        self.0.receive().await
    }
}
