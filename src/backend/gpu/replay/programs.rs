//! A plan's programs on the device. Each is compiled and given memory when it is first needed.

use std::cell::RefCell;
use std::rc::Rc;

use futures::lock::Mutex;
use lanecast_base::{Code, Result, bail, error};
use lanecast_io::encoding::GRIDS;
use lanecast_ir::{Bindings, Seat};
use lanecast_kernels::{BufferId, VECTOR_TOKENS};
use lanecast_plan::{Plan, Program, WeightUpload};

use super::slots::HeldStep;
use crate::Place;
use crate::gpu::compiled::Compiled;
use crate::gpu::memory::PersistentMemory;
use crate::gpu::readback::{MAX_IN_FLIGHT, Pending, Staging};
use crate::gpu::upload::GpuWeights;
use crate::gpu::{Buffer, Gpu};

pub struct Programs {
    pub plan: Plan,
    /// One for each of the plan's.
    pub loaded: RefCell<Vec<LoadedProgram>>,
    pub memory: PersistentMemory,
    pub staging: Staging,
    pub held: RefCell<Vec<HeldStep>>,
    /// Whoever has it may wait for memory or shaders, and then run a step. No other slot replaces buffers meanwhile.
    pub turn: Mutex<()>,
    /// Last, so that it outlives its buffers.
    pub gpu: Rc<Gpu>,
}

#[derive(Default)]
pub struct LoadedProgram {
    compiled: Option<Compiled>,
    pub scratch: Vec<Rc<Buffer>>,
    /// Dropped when a buffer is replaced.
    bind_groups: Option<Vec<wgpu::BindGroup>>,
    /// Whether the scratch is known to be large enough.
    is_ready: bool,
}

/// One sequence's share of a step. Its inputs have been written.
#[derive(Clone, Copy)]
pub struct SlotStep<'a> {
    pub at: Bindings,
    pub outputs: &'a [Place],
}

impl LoadedProgram {
    pub fn new(scratch: Vec<Rc<Buffer>>) -> Self {
        Self { scratch, ..Self::default() }
    }
}

impl Programs {
    /// Makes all that the first steps need, so that a device without room refuses before the weights are fetched.
    pub async fn new(gpu: Rc<Gpu>, mut plan: Plan, weights: &GpuWeights) -> Result<(Self, Vec<WeightUpload>)> {
        let uploads = plan.persistent.take_uploads();
        let (memory, loaded) = match allocate(&gpu, &plan, &uploads, weights).await {
            Err(error) if error.code == Code::OutOfMemory => {
                return Err(PersistentMemory::shortage(&gpu, &plan).await.unwrap_or(error));
            }
            allocated => allocated?,
        };
        let staging = Staging::new(&gpu, if plan.bounds.past > 0 { MAX_IN_FLIGHT } else { 0 });
        plan.persistent.grids.inspect(|&buffer| gpu.write(&memory.buffers()[buffer], 0, GRIDS));
        let loaded = loaded.into();
        let programs = Self { plan, loaded, memory, staging, held: RefCell::default(), turn: Mutex::new(()), gpu };
        programs.write_literals(&[programs.memory.bounds(&programs.plan)]);
        Ok((programs, uploads))
    }

    pub fn is_compiling(&self, program: usize) -> bool {
        self.loaded.borrow()[program].compiled.is_none()
            && self.gpu.pipelines.is_compiling(&self.plan.programs[program].dispatches)
    }

    pub fn scratch_bytes(&self) -> u64 {
        self.loaded.borrow().iter().flat_map(|program| &program.scratch).map(|buffer| buffer.size()).sum()
    }

    /// Makes room for that many tokens of the slot of `at`.
    pub async fn reserve(&self, at: Bindings, tokens: usize) -> Result<()> {
        let on_change = |replaces_buffers: bool| {
            for program in self.loaded.borrow_mut().iter_mut() {
                program.is_ready = false;
                program.bind_groups.take_if(|_| replaces_buffers);
            }
        };
        self.memory.reserve(&self.gpu, &self.plan, at, tokens, &on_change).await
    }

    /// The first that can run these steps as one.
    pub fn program_for(&self, steps: &[SlotStep]) -> Result<usize> {
        let rows: usize = steps.iter().map(|step| step.at.new).sum();
        let serves = |program: &Program| {
            let gives = |step: &SlotStep| {
                step.outputs.len() <= program.outputs.len() && (step.at.scored <= 1 || program.scores_all)
            };
            rows <= program.max_new && (steps.len() == 1 || program.is_batched) && steps.iter().all(gives)
        };
        self.plan.programs.iter().position(serves).ok_or_else(|| error!(Internal, "no program takes {rows} tokens"))
    }

    /// Makes what a program lacks. If that fails, it stays as it was.
    pub async fn prepare(&self, index: usize) -> Result<()> {
        let Self { gpu, plan, memory, loaded, .. } = self;
        let program = &plan.programs[index];
        if loaded.borrow()[index].is_ready {
            return Ok(());
        }
        if loaded.borrow()[index].compiled.is_none() {
            let compiled = gpu.pipelines.compile(&gpu.device, &program.dispatches).await;
            gpu.healthy().and(compiled)?;
        }
        let bounds = program.bounds(memory.bounds(plan));
        let sizes = || program.scratch.iter().map(|size| size.at(bounds));
        let is_outgrown = sizes().zip(&loaded.borrow()[index].scratch).any(|(bytes, old)| bytes > old.size());
        if is_outgrown || loaded.borrow()[index].bind_groups.is_none() {
            let create = || {
                let own = &loaded.borrow()[index];
                let sized = |(index, bytes)| match own.scratch.get::<usize>(index) {
                    Some(old) if old.size() >= bytes => old.clone(),
                    outgrown => gpu.storage(gpu.with_headroom(bytes, outgrown.map(Rc::as_ref))).into(),
                };
                let scratch: Vec<Rc<Buffer>> = sizes().enumerate().map(sized).collect();
                let fresh = own.compiled.is_none().then(|| Compiled::new(gpu, program));
                let compiled = fresh.as_ref().or(own.compiled.as_ref());
                let persistent = memory.buffers();
                let bind_groups = compiled.map(|it| it.bind(gpu, program, |id| buffer(&persistent, &scratch, id)));
                (fresh, scratch, bind_groups)
            };
            let (fresh, scratch, bind_groups) = gpu.checked(create).await?;
            let own = &mut loaded.borrow_mut()[index];
            *own = LoadedProgram { compiled: fresh.or(own.compiled.take()), scratch, bind_groups, is_ready: false };
        }
        loaded.borrow_mut()[index].is_ready = true;
        Ok(())
    }

    /// Submits the steps as one, after what the encoder has. Returns the outputs of each.
    pub fn run(
        &self,
        index: usize,
        mut encoder: wgpu::CommandEncoder,
        steps: &[SlotStep],
    ) -> Result<impl Iterator<Item = Pending> + use<>> {
        let Self { gpu, plan, memory, staging, .. } = self;
        let program = &plan.programs[index];
        let LoadedProgram { compiled: Some(compiled), scratch, bind_groups: Some(bind_groups), .. } =
            &mut self.loaded.borrow_mut()[index]
        else {
            bail!(Internal, "a program ran before it was ready");
        };
        let seated = self.seated(program, steps);
        if plan.persistent.literals_vary {
            self.write_literals(&seated);
        }
        let persistent = memory.buffers();
        for at in seated.iter().filter(|at| at.past == 0) {
            for state in plan.persistent.recurrent.values() {
                let part = state.part(at.seat.slot);
                encoder.clear_buffer(&persistent[state.buffer], part.start, Some(part.end - part.start));
            }
        }
        // What only the optional outputs need comes last, and so do they.
        let wants_all = steps.iter().any(|step| step.outputs.len() == program.outputs.len());
        let dispatches = if wants_all { bind_groups.len() } else { program.optional_from };
        compiled.encode(gpu, &mut encoder, program, &bind_groups[..dispatches], &seated);

        let copies = steps.iter().zip(&seated).map(|(step, &at)| {
            let outputs = program.outputs.iter().zip(step.outputs).map(|(output, &place)| {
                let bytes = |count: i64| count as u64 * output.element.bytes() as u64;
                let count = |at| output.shape.iter().map(|size| size.at(at)).product::<i64>();
                // A program may score more rows than were asked for. Those come first.
                let end = bytes(output.offset.at(at) + count(at));
                (buffer(&persistent, scratch, output.buffer), end - bytes(count(step.at))..end, place)
            });
            let copies = staging.copies(gpu, outputs);
            copies.encode(&mut encoder);
            copies
        });
        let copies: Vec<_> = copies.collect();
        let submission = gpu.queue.submit([encoder.finish()]);
        Ok(copies.into_iter().map(move |copies| copies.map(submission.clone())))
    }

    /// Each step as the program computes it, with its place among the others.
    fn seated(&self, program: &Program, steps: &[SlotStep]) -> Vec<Bindings> {
        let rows: usize = steps.iter().map(|step| step.at.new).sum();
        let longest_past = steps.iter().map(|step| step.at.past).fold(0, usize::max);
        let mut rows_before = 0;
        let seated = steps.iter().enumerate().map(|(slots_before, &SlotStep { at, .. })| {
            let slot = at.seat.slot;
            let base = self.memory.region(slot).base;
            let seat = Seat { slot, base, slots_before, rows_before, other_rows: rows - at.new, longest_past };
            rows_before += at.new;
            Bindings { slots: steps.len(), seat, ..program.step(at) }
        });
        seated.collect()
    }

    fn write_literals(&self, steps: &[Bindings]) {
        if let Some((buffer, bytes)) = self.plan.persistent.literals(steps) {
            self.gpu.write(&self.memory.buffers()[buffer], 0, &bytes);
        }
    }
}

/// The programs to compile at once, in that order. Nearly every use needs the longest steps, and then the shortest.
pub fn usual(plan: &Plan) -> Vec<usize> {
    let longest = plan.programs.len() - 1;
    let short = plan.program_for(VECTOR_TOKENS).unwrap_or(longest);
    if cfg!(target_arch = "wasm32") && plan.bounds.past > 0 {
        // A page's first prompt can do without the longer programs, whose shaders take the longest by far.
        vec![0, short, longest]
    } else if plan.persistent.recurrent.is_empty() {
        vec![longest, 0]
    } else {
        // After a checkpoint, a prompt ends in a short step.
        vec![longest, short, 0]
    }
}

async fn allocate(
    gpu: &Gpu,
    plan: &Plan,
    uploads: &[WeightUpload],
    weights: &GpuWeights,
) -> Result<(PersistentMemory, Vec<LoadedProgram>)> {
    let for_weights = uploads.iter().map(|upload| upload.buffer).collect();
    let memory = PersistentMemory::new(gpu, plan, for_weights, weights.resident(uploads)).await?;
    let loaded = plan.programs.iter().enumerate().map(|(index, program)| {
        let bounds = program.bounds(memory.bounds(plan));
        let sizes = program.scratch.iter().filter(|_| usual(plan).contains(&index));
        LoadedProgram::new(sizes.map(|size| gpu.storage(size.at(bounds)).into()).collect())
    });
    let loaded = gpu.checked(|| loaded.collect()).await?;
    Ok((memory, loaded))
}

fn buffer<'a>(persistent: &'a [Rc<Buffer>], scratch: &'a [Rc<Buffer>], id: BufferId) -> &'a Buffer {
    match id {
        BufferId::Persistent(index) => &persistent[index],
        BufferId::Scratch(index) => &scratch[index],
    }
}
