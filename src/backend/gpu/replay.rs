//! Replays a plan. A step writes one uniform buffer, encodes one compute pass and submits it,
//! unless it is too long for one submission.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;

use super::pipelines::Pipeline;
use super::readback::{Readback, STEPS_IN_FLIGHT};
use super::schedule::{Submission, schedule};
use super::upload::Weights;
use super::{Buffer, Gpu};
use crate::backend::{Data, Session, Step};
use crate::encoding::GRIDS;
use crate::error::{Result, ensure, error};
use crate::graph::{Bindings, Graph};
use crate::kernels::{BufferId, Parameters};
use crate::plan::{Plan, Program, Size};
use crate::report::Reporter;

#[cfg(test)]
mod sentinels;

/// Buffers are first sized for a past of this many tokens, which then doubles as needed.
const FIRST_CAPACITY: usize = 1024;

/// Blocks of parameters start at multiples of this: WebGPU's offset alignment.
const BLOCK_WORDS: usize = 64;

pub struct Replay {
    plan: Plan,
    /// One for each of the plan's programs.
    compiled: Vec<Compiled>,
    memory: Memory,
    readback: Readback,
    gpu: Rc<Gpu>,
}

/// What never changes after loading.
struct Compiled {
    /// For each dispatch, its pipeline and the index of its parameters.
    steps: Vec<(Pipeline, usize)>,
    /// Each with its words in `uniforms`. Layers mostly have equal parameters, so there are far
    /// fewer of these than dispatches.
    blocks: Vec<(Parameters, Range<usize>)>,
    uniforms: Buffer,
}

/// What is made again when sizes outgrow it.
#[derive(Default)]
struct Memory {
    capacity: Bindings,
    kept: Vec<Rc<Buffer>>,
    /// For each program.
    scratch: Vec<Vec<Rc<Buffer>>>,
    bind_groups: Vec<Vec<wgpu::BindGroup>>,
}

impl Replay {
    /// Adds to `weights` what they lack.
    pub async fn load(
        gpu: Rc<Gpu>,
        graph: &Graph,
        wanted: Bindings,
        weights: &mut Weights,
        reporter: &Reporter,
    ) -> Result<Self> {
        let mut plan = Plan::new(graph, gpu.capabilities, wanted)?;
        let uploads = plan.kept.take_uploads();
        let capacity = Bindings { past: FIRST_CAPACITY.min(plan.bounds.past), run: 0, ..plan.bounds };
        let (compiled, readback, kept) = gpu
            .checked(|| {
                let compiled = plan.programs.iter().map(|program| Compiled::new(&gpu, program)).collect();
                let mut resident = weights.resident(&uploads);
                let kept = plan.kept.sizes.iter().enumerate().map(|(index, size)| {
                    resident.remove(&index).unwrap_or_else(|| gpu.storage(size.at(capacity)).into())
                });
                (compiled, Readback::new(&gpu), kept.collect())
            })
            .await?;
        let mut replay = Self { plan, compiled, memory: Memory { kept, ..Memory::default() }, readback, gpu };
        replay.reserve(capacity).await?;
        weights.upload(&replay.gpu, uploads, &replay.memory.kept, reporter).await?;
        replay.write_literals(capacity);
        replay.plan.kept.grids.inspect(|&buffer| replay.gpu.write(&replay.memory.kept[buffer], 0, GRIDS));
        Ok(replay)
    }

    /// Makes room for steps up to `capacity`. If that fails, the old memory stays in use.
    async fn reserve(&mut self, capacity: Bindings) -> Result<()> {
        let (needed, limit) = (self.plan.largest_buffer(capacity), self.gpu.capabilities.binding_limit);
        ensure!(
            needed <= limit,
            OutOfMemory,
            "the model needs a buffer of {needed} bytes, and this device allows {limit}"
        );
        if self.memory.holds(self.plan.sizes(capacity)) {
            self.memory.capacity = capacity;
            return Ok(());
        }
        let grown = self.gpu.checked(|| self.allocate(capacity)).await?;
        let old = std::mem::replace(&mut self.memory, grown);
        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        for (old, new) in old.kept.iter().zip(&self.memory.kept).filter(|(old, new)| !Rc::ptr_eq(old, new)) {
            encoder.copy_buffer_to_buffer(old, 0, new, 0, old.size());
        }
        self.gpu.queue.submit([encoder.finish()]);
        Ok(())
    }

    fn allocate(&self, capacity: Bindings) -> Memory {
        let buffers = |sizes: &[Size], old: &[Rc<Buffer>], new: usize| -> Vec<Rc<Buffer>> {
            let sized = sizes.iter().map(|size| size.at(Bindings { new, ..capacity })).enumerate();
            sized
                .map(|(index, bytes)| match old.get(index) {
                    Some(old) if old.size() >= bytes => old.clone(),
                    outgrown => self.gpu.storage(self.gpu.with_headroom(bytes, outgrown.map(Rc::as_ref))).into(),
                })
                .collect()
        };
        let kept = buffers(&self.plan.kept.sizes, &self.memory.kept, capacity.new);
        let mut memory = Memory { capacity, kept, ..Memory::default() };
        for (index, (program, compiled)) in self.plan.programs.iter().zip(&self.compiled).enumerate() {
            let old = self.memory.scratch.get(index).map_or(&[][..], Vec::as_slice);
            memory.scratch.push(buffers(&program.scratch, old, program.max_new));
            let bind_groups = compiled.bind(&self.gpu, program, |id| memory.buffer(index, id));
            memory.bind_groups.push(bind_groups);
        }
        memory
    }

    fn write_literals(&self, at: Bindings) {
        if let Some((buffer, bytes)) = self.plan.kept.literals(at) {
            self.gpu.write(&self.memory.kept[buffer], 0, &bytes);
        }
    }

    fn program_for(&self, new: usize) -> Option<usize> {
        self.plan.programs.iter().position(|program| new <= program.max_new)
    }

    fn run(&mut self, program: usize, Step { at, inputs, outputs }: Step<'_>) -> Result<()> {
        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        for (index, data) in inputs {
            let Some(buffer) = self.plan.kept.inputs.get(index).map(|&buffer| &self.memory.kept[buffer]) else {
                continue;
            };
            match data {
                Data::Host(bytes) => self.gpu.write(buffer, 0, bytes),
                Data::Gpu(from) => encoder.copy_buffer_to_buffer(from, 0, buffer, 0, from.size().min(buffer.size())),
                Data::Foreign(copy_to) => copy_to(buffer)?,
            }
        }
        for &buffer in self.plan.kept.recurrent.values().filter(|_| at.past == 0) {
            encoder.clear_buffer(&self.memory.kept[buffer], 0, None);
        }
        if self.plan.kept.literals_vary {
            self.write_literals(at);
        }
        self.encode(&mut encoder, program, at);
        let outputs = self.plan.programs[program].outputs.iter().zip(outputs).map(|(output, &place)| {
            let bytes = |elements: i64| elements as u64 * output.element.bytes() as u64;
            let [start, length] = [output.offset.at(at), output.count().at(at)].map(bytes);
            (self.memory.buffer(program, output.buffer), start..start + length, place)
        });
        self.readback.submit(&self.gpu, encoder, &outputs.collect::<Vec<_>>());
        Ok(())
    }

    /// Submits all but the last part of the step.
    fn encode(&self, encoder: &mut wgpu::CommandEncoder, program: usize, at: Bindings) {
        let Compiled { steps, blocks, uniforms } = &self.compiled[program];
        let loads: Vec<_> = blocks.iter().map(|(block, _)| block.load(at)).collect();
        let submissions = schedule(steps.iter().map(|&(_, block)| loads[block]), self.gpu.capabilities.work_limit);
        let mut words = vec![0; uniforms.size() as usize / 4];
        for (index, Submission { dispatches, groups }) in submissions.into_iter().enumerate() {
            if index > 0 {
                let next = self.gpu.device.create_command_encoder(&Default::default());
                self.gpu.queue.submit([std::mem::replace(encoder, next).finish()]);
            }
            let write = |((block, range), &(all, _)): (&(Parameters, Range<usize>), _)| {
                block.write(at, groups.clone().unwrap_or(0..all), &mut words[range.clone()])
            };
            let grids: Vec<_> = blocks.iter().zip(&loads).map(write).collect();
            self.gpu.write(uniforms, 0, bytemuck::cast_slice(&words));

            let mut pass = encoder.begin_compute_pass(&Default::default());
            for dispatch in dispatches {
                let (pipeline, block) = &steps[dispatch];
                let [x, y] = grids[*block];
                if x > 0 {
                    pass.set_pipeline(&pipeline.compute);
                    pass.set_bind_group(0, &self.memory.bind_groups[program][dispatch], &[]);
                    pass.dispatch_workgroups(x, y, 1);
                }
            }
        }
    }
}

impl Compiled {
    fn new(gpu: &Gpu, program: &Program) -> Self {
        let (mut blocks, mut known, mut words) = (Vec::new(), HashMap::new(), 0);
        let steps = program.dispatches.iter().map(|dispatch| {
            let block = *known.entry(&dispatch.parameters).or_insert_with(|| {
                let start = words;
                words += dispatch.parameters.words().next_multiple_of(BLOCK_WORDS);
                blocks.push((dispatch.parameters.clone(), start..words));
                blocks.len() - 1
            });
            (gpu.pipelines.get(&gpu.device, dispatch), block)
        });
        let steps = steps.collect();
        let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST;
        Self { steps, blocks, uniforms: Buffer::new(&gpu.device, words as u64 * 4, usage) }
    }

    fn bind<'a>(
        &'a self,
        gpu: &Gpu,
        program: &Program,
        buffer: impl Fn(BufferId) -> &'a Buffer,
    ) -> Vec<wgpu::BindGroup> {
        let groups = program.dispatches.iter().zip(&self.steps).map(|(dispatch, (pipeline, block))| {
            let words = &self.blocks[*block].1;
            let parameters = wgpu::BufferBinding {
                buffer: &self.uniforms,
                offset: words.start as u64 * 4,
                size: wgpu::BufferSize::new(words.len() as u64 * 4),
            };
            let storage = dispatch.bindings.iter().map(|binding| buffer(binding.buffer).as_entire_binding());
            let resources = [wgpu::BindingResource::Buffer(parameters)].into_iter().chain(storage);
            let entries: Vec<_> =
                resources.zip(0..).map(|(resource, binding)| wgpu::BindGroupEntry { binding, resource }).collect();
            gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.layout,
                entries: &entries,
            })
        });
        groups.collect()
    }
}

impl Memory {
    fn buffer(&self, program: usize, id: BufferId) -> &Buffer {
        match id {
            BufferId::Kept(index) => &self.kept[index],
            BufferId::Scratch(index) => &self.scratch[program][index],
        }
    }

    /// Whether the buffers are as large as `sizes`, which are in the order of `Plan::sizes`.
    fn holds(&self, sizes: impl Iterator<Item = u64>) -> bool {
        let buffers = self.kept.iter().chain(self.scratch.iter().flatten());
        !self.bind_groups.is_empty() && sizes.zip(buffers).all(|(bytes, buffer)| bytes <= buffer.size())
    }
}

#[async_trait(?Send)]
impl Session for Replay {
    fn bounds(&self) -> Bindings {
        self.plan.bounds
    }

    fn steps_in_flight(&self) -> usize {
        STEPS_IN_FLIGHT
    }

    fn kernels(&self, new: usize) -> Vec<&str> {
        let dispatches = self.program_for(new).into_iter().flat_map(|program| &self.plan.programs[program].dispatches);
        dispatches.map(|dispatch| dispatch.name.as_str()).collect()
    }

    async fn submit(&mut self, step: Step<'_>) -> Result<()> {
        let (at, bounds, held) = (step.at, self.plan.bounds, self.memory.capacity);
        let program = self.program_for(at.new).filter(|_| at.past <= bounds.past);
        let program = program.ok_or_else(|| error!(Internal, "{at:?} is beyond {bounds:?}"))?;
        if at.past > held.past || at.free != held.free {
            let past = at.past.next_power_of_two().min(bounds.past).max(held.past);
            self.reserve(Bindings { past, free: at.free, ..held }).await?;
        }
        match self.gpu.is_shared {
            true => self.gpu.clone().checked(|| self.run(program, step)).await?,
            false => self.run(program, step),
        }
    }

    async fn receive(&mut self) -> Result<Option<Vec<Data>>> {
        self.readback.receive(&self.gpu).await
    }
}
