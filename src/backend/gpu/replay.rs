//! Replays a plan. A step writes one uniform buffer, encodes one compute pass and submits it.

use async_trait::async_trait;

use super::Gpu;
use super::pipelines::{Pipeline, Pipelines};
use super::readback::{Readback, STEPS_IN_FLIGHT};
use super::upload::upload;
use crate::backend::{Session, Step};
use crate::error::{Result, error};
use crate::graph::{Bindings, Graph};
use crate::kernels::{BufferId, Parameters};
use crate::plan::{Plan, Program, Size};
use crate::report::Reporter;

/// Buffers are first sized for a past of this many tokens, which then doubles as needed.
const FIRST_CAPACITY: usize = 1024;

/// A block of parameters takes this much of the uniform buffer: WebGPU's offset alignment.
const BLOCK_WORDS: usize = 64;
const BLOCK_BYTES: u64 = BLOCK_WORDS as u64 * 4;

pub struct Replay {
    plan: Plan,
    /// One for each of the plan's programs.
    compiled: Vec<Compiled>,
    memory: Memory,
    readback: Readback,
    gpu: Gpu,
}

/// What never changes after loading.
struct Compiled {
    /// For each dispatch, its pipeline and the index of its parameters.
    steps: Vec<(Pipeline, usize)>,
    /// Layers mostly have equal parameters, so there are far fewer of these than dispatches.
    blocks: Vec<Parameters>,
    uniforms: wgpu::Buffer,
}

/// What is made again when the past outgrows it.
#[derive(Default)]
struct Memory {
    capacity: usize,
    kept: Vec<wgpu::Buffer>,
    /// For each program.
    scratch: Vec<Vec<wgpu::Buffer>>,
    bind_groups: Vec<Vec<wgpu::BindGroup>>,
}

impl Replay {
    pub async fn load(gpu: Gpu, graph: &Graph, wanted: Bindings, reporter: &Reporter) -> Result<Self> {
        let mut plan = Plan::new(graph, gpu.capabilities, wanted)?;
        let (compiled, readback) = gpu
            .checked(|| {
                let mut pipelines = Pipelines::new(&gpu.device);
                let compiled = plan.programs.iter().map(|program| Compiled::new(&gpu, program, &mut pipelines));
                (compiled.collect(), Readback::new(&gpu))
            })
            .await?;
        let uploads = plan.kept.take_uploads();
        let mut replay = Self { plan, compiled, memory: Memory::default(), readback, gpu };
        replay.reserve(FIRST_CAPACITY).await?;
        upload(&replay.gpu, &uploads, &replay.memory.kept, reporter).await?;
        Ok(replay)
    }

    /// Makes room for `past`. If that fails, the old memory stays in use.
    async fn reserve(&mut self, past: usize) -> Result<()> {
        let grown = self.gpu.checked(|| self.allocate(past.next_power_of_two().min(self.plan.bounds.past))).await?;
        let old = std::mem::replace(&mut self.memory, grown);
        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        let replaced: Vec<_> = old.buffers().zip(self.memory.buffers()).filter(|(old, new)| old != new).collect();
        for (old, new) in &replaced {
            encoder.copy_buffer_to_buffer(old, 0, new, 0, old.size());
        }
        self.gpu.queue.submit([encoder.finish()]);
        replaced.iter().for_each(|(old, _)| old.destroy());
        Ok(())
    }

    fn allocate(&self, capacity: usize) -> Memory {
        use wgpu::BufferUsages as Usage;
        let buffers = |sizes: &[Size], old: &[wgpu::Buffer], new: usize| -> Vec<wgpu::Buffer> {
            let sized = sizes.iter().map(|size| size.at(Bindings { new, past: capacity })).enumerate();
            let fresh = |bytes| self.gpu.buffer(bytes, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST);
            sized
                .map(|(index, bytes)| {
                    old.get(index).filter(|old| old.size() >= bytes).cloned().unwrap_or_else(|| fresh(bytes))
                })
                .collect()
        };
        let kept = buffers(&self.plan.kept.sizes, &self.memory.kept, self.plan.bounds.new);
        let mut memory = Memory { capacity, kept, ..Memory::default() };
        for (index, (program, compiled)) in self.plan.programs.iter().zip(&self.compiled).enumerate() {
            let old = self.memory.scratch.get(index).map_or(&[][..], Vec::as_slice);
            memory.scratch.push(buffers(&program.scratch, old, program.max_new));
            let bind_groups = compiled.bind(&self.gpu, program, |id| memory.buffer(index, id));
            memory.bind_groups.push(bind_groups);
        }
        memory
    }

    fn program_for(&self, new: usize) -> Option<usize> {
        self.plan.programs.iter().position(|program| new <= program.max_new)
    }

    fn encode(&self, program: usize, at: Bindings) -> wgpu::CommandEncoder {
        let Compiled { steps, blocks, uniforms } = &self.compiled[program];
        let mut words = vec![0; blocks.len() * BLOCK_WORDS];
        let grids: Vec<_> =
            blocks.iter().zip(words.chunks_mut(BLOCK_WORDS)).map(|(block, words)| block.write(at, words)).collect();
        self.gpu.queue.write_buffer(uniforms, 0, bytemuck::cast_slice(&words));

        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for ((pipeline, block), bind_group) in steps.iter().zip(&self.memory.bind_groups[program]) {
            let [x, y] = grids[*block];
            if x > 0 {
                pass.set_pipeline(&pipeline.compute);
                pass.set_bind_group(0, bind_group, &[]);
                pass.dispatch_workgroups(x, y, 1);
            }
        }
        drop(pass);
        encoder
    }
}

impl Compiled {
    fn new(gpu: &Gpu, program: &Program, pipelines: &mut Pipelines) -> Self {
        let mut blocks = Vec::new();
        let steps = program.dispatches.iter().map(|dispatch| {
            let block = blocks.iter().position(|block| *block == dispatch.parameters).unwrap_or_else(|| {
                blocks.push(dispatch.parameters.clone());
                blocks.len() - 1
            });
            (pipelines.get(dispatch), block)
        });
        let steps = steps.collect();
        let uniforms =
            gpu.buffer(blocks.len() as u64 * BLOCK_BYTES, wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST);
        Self { steps, blocks, uniforms }
    }

    fn bind<'a>(
        &'a self,
        gpu: &Gpu,
        program: &Program,
        buffer: impl Fn(BufferId) -> &'a wgpu::Buffer,
    ) -> Vec<wgpu::BindGroup> {
        let groups = program.dispatches.iter().zip(&self.steps).map(|(dispatch, (pipeline, block))| {
            let parameters = wgpu::BufferBinding {
                buffer: &self.uniforms,
                offset: *block as u64 * BLOCK_BYTES,
                size: wgpu::BufferSize::new(BLOCK_BYTES),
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
    fn buffer(&self, program: usize, id: BufferId) -> &wgpu::Buffer {
        match id {
            BufferId::Kept(index) => &self.kept[index],
            BufferId::Scratch(index) => &self.scratch[program][index],
        }
    }

    fn buffers(&self) -> impl Iterator<Item = &wgpu::Buffer> {
        self.kept.iter().chain(self.scratch.iter().flatten())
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

    async fn submit(&mut self, Step { at, inputs, outputs }: Step<'_>) -> Result<()> {
        let program = self.program_for(at.new).filter(|_| at.past <= self.plan.bounds.past);
        let program = program.ok_or_else(|| error!(Internal, "{at:?} is beyond {:?}", self.plan.bounds))?;
        if at.past > self.memory.capacity {
            self.reserve(at.past).await?;
        }
        for (index, values) in inputs {
            if let Some(&buffer) = self.plan.kept.inputs.get(index) {
                self.gpu.queue.write_buffer(&self.memory.kept[buffer], 0, bytemuck::cast_slice(values));
            }
        }
        let encoder = self.encode(program, at);
        let outputs = self.plan.programs[program].outputs[..outputs].iter().map(|output| {
            let [start, length] = [&output.offset, &output.count()].map(|elements| elements.at(at) as u64 * 4);
            (self.memory.buffer(program, output.buffer), start..start + length)
        });
        self.readback.submit(&self.gpu, encoder, &outputs.collect::<Vec<_>>());
        Ok(())
    }

    async fn receive(&mut self) -> Result<Option<Vec<Vec<f32>>>> {
        self.readback.receive(&self.gpu).await
    }
}
