//! Replays a plan. A `Replay` is one slot's session, and `programs` has what all slots share.

use std::rc::Rc;

use async_trait::async_trait;
use futures::channel::oneshot;
use lanecast_base::{Reporter, Result, bail, ensure};
use lanecast_ir::session::Splice;
use lanecast_ir::session::{TensorMap, missing_input};
use lanecast_ir::{Bindings, Graph, Name};
use lanecast_kernels::VECTOR_TOKENS;
use lanecast_plan::Plan;
use programs::{Programs, SlotStep};

use super::Gpu;
use super::readback::{MAX_IN_FLIGHT, Pending, Readback};
use super::upload::GpuWeights;
use crate::{Data, Footprint, Session, SlotSession, Step};

mod programs;
#[cfg(test)]
mod sentinels;
mod slots;

/// A prompt up to this long takes a few short steps sooner than its tiled shaders compile.
const SHORT_PROMPT: usize = 8 * VECTOR_TOKENS;

pub struct Replay {
    slot: usize,
    programs: Rc<Programs>,
    readback: Readback,
    /// The inputs that no step has given yet.
    missing: Vec<Name>,
    /// What becomes of the step that it holds.
    held: Option<oneshot::Receiver<Pending>>,
}

impl Replay {
    /// Adds to `weights` what they lack.
    pub async fn load(
        gpu: Rc<Gpu>,
        graph: &Graph,
        wanted: Bindings,
        weights: &mut GpuWeights,
        reporter: &Reporter,
    ) -> Result<Self> {
        let plan = Plan::new(graph, gpu.for_planning(), wanted)?;
        let (programs, uploads) = Programs::new(gpu, plan, weights).await?;
        let Programs { gpu, plan, memory, .. } = &programs;

        // The shaders compile while the weights download.
        let usual = programs::usual(plan);
        for &program in &usual {
            gpu.pipelines.start(&gpu.device, &plan.programs[program].dispatches);
        }
        let buffers = memory.buffers().clone();
        weights.upload(gpu, uploads, &buffers, reporter).await?;
        // A page goes on with its first program. A process might exit while its threads were still compiling.
        for &program in if cfg!(target_arch = "wasm32") { &usual[..1] } else { &usual } {
            programs.prepare(program).await?;
        }
        Ok(Self::new(programs.into(), 0))
    }

    /// With weights and inputs that are all zero, for timing.
    pub(super) async fn blank(gpu: Rc<Gpu>, plan: Plan, weights: &mut GpuWeights) -> Result<Self> {
        let (programs, uploads) = Programs::new(gpu, plan, weights).await?;
        weights.adopt(&uploads, &programs.memory.buffers());
        Ok(Self { missing: Vec::new(), ..Self::new(programs.into(), 0) })
    }

    fn new(programs: Rc<Programs>, slot: usize) -> Self {
        let readback = Readback::new(programs.staging.clone());
        let missing = programs.plan.persistent.inputs.keys().cloned().collect();
        Self { slot, programs, readback, missing, held: None }
    }

    /// Checks a step and makes room for it. Returns it with its slot.
    async fn admit(&self, Step { mut at, inputs, .. }: Step<'_>) -> Result<Bindings> {
        let Programs { gpu, plan, .. } = &*self.programs;
        gpu.healthy()?;
        let bounds = plan.bounds;
        ensure!(at.past <= bounds.past && at.new <= bounds.new, Internal, "{at:?} is beyond {bounds:?}");
        ensure!(at.past == 0 || at.past >= self.shortest_past(), Internal, "the window of {at:?} has been overwritten");
        inputs.iter().try_for_each(|(name, _)| plan.persistent.declared_inputs.check(name))?;
        if let Some(name) = self.missing.iter().filter(|name| inputs.find(name).is_none()).min() {
            return Err(missing_input(name));
        }
        at.seat.slot = self.slot;
        self.programs.reserve(at, at.past + at.new).await.map(|()| at)
    }

    /// Writes a step's inputs. Whole tensors on the device need an encoder.
    fn begin(
        &mut self,
        at: Bindings,
        inputs: &TensorMap,
        mut encoder: Option<&mut wgpu::CommandEncoder>,
    ) -> Result<()> {
        let Programs { gpu, plan, memory, .. } = &*self.programs;
        for (name, data) in inputs.iter() {
            let Some(&(buffer, stride)) = plan.persistent.inputs.get(name) else { continue };
            let buffer = &memory.buffers()[buffer];
            match (data, encoder.as_deref_mut().filter(|_| self.slot == 0)) {
                (Data::Host(bytes), _) => gpu.write(buffer, (self.slot * stride) as u64, bytes),
                (Data::Device(from), _) if let Some(splices) = from.downcast_ref::<Vec<Splice>>() => {
                    super::buffer::splice(gpu, splices, buffer, self.slot * stride)?
                }
                (Data::Device(from), Some(encoder)) => super::buffer::copy(encoder, &**from, buffer)?,
                (Data::Device(_), None) => bail!(Internal, "a slot's inputs must be on the host"),
            }
        }
        self.missing.clear();
        let region = &mut memory.regions.borrow_mut()[self.slot];
        region.used = at.past + at.new;
        region.written = if at.past == 0 { at.new } else { region.written.max(region.used) };
        Ok(())
    }

    fn run(&mut self, program: usize, step: SlotStep<'_>, inputs: &TensorMap) -> Result<()> {
        let mut encoder = self.programs.gpu.encoder();
        self.begin(step.at, inputs, Some(&mut encoder))?;
        self.programs.run(program, encoder, &[step])?.for_each(|pending| self.readback.push(pending));
        Ok(())
    }
}

#[async_trait(?Send)]
impl Session for Replay {
    fn bounds(&self) -> Bindings {
        self.programs.plan.bounds
    }

    fn most_in_flight(&self) -> usize {
        MAX_IN_FLIGHT
    }

    fn longest_step(&self, left: usize) -> usize {
        let plan = &self.programs.plan;
        if left > SHORT_PROMPT {
            usize::MAX
        } else if plan.program_for(VECTOR_TOKENS).is_some_and(|program| self.programs.is_compiling(program)) {
            1
        } else if self.programs.is_compiling(plan.programs.len() - 1) {
            // Any other shader would wait its turn behind those.
            VECTOR_TOKENS
        } else {
            usize::MAX
        }
    }

    async fn warm(&mut self) -> Result<()> {
        let _turn = self.programs.turn.lock().await;
        for program in programs::usual(&self.programs.plan) {
            self.programs.prepare(program).await?;
        }
        Ok(())
    }

    fn kernels(&self, new: usize) -> Vec<&str> {
        let plan = &self.programs.plan;
        let program = plan.program_for(new).map(|program| &plan.programs[program]);
        let dispatches = program.into_iter().flat_map(|program| &program.dispatches[..program.optional_from]);
        dispatches.map(|dispatch| dispatch.name.as_str()).collect()
    }

    fn footprint(&self, tokens: usize) -> Option<Footprint> {
        let Programs { gpu, plan, memory, .. } = &*self.programs;
        Some(memory.footprint(gpu, plan, tokens, self.programs.scratch_bytes()))
    }

    async fn submit(&mut self, step: Step<'_>) -> Result<()> {
        self.submit_held().await?;
        let programs = self.programs.clone();
        let _turn = programs.turn.lock().await;
        let own = SlotStep { at: self.admit(step).await?, outputs: step.outputs };
        let program = programs.program_for(&[own])?;
        programs.prepare(program).await?;
        match programs.gpu.is_shared {
            true => programs.gpu.checked(|| self.run(program, own, step.inputs)).await?,
            false => self.run(program, own, step.inputs),
        }
    }

    async fn receive(&mut self) -> Result<Option<Vec<Data>>> {
        self.submit_held().await?;
        self.readback.receive(&self.programs.gpu).await
    }

    fn slot(&mut self) -> Result<&mut dyn SlotSession> {
        Ok(self)
    }
}
