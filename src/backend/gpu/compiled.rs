//! A program with its pipelines. A step writes one uniform buffer and encodes one compute pass, unless it
//! is too long for one submission.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use lanecast_ir::Bindings;
use lanecast_kernels::{BufferId, DispatchLoad, Parameters, VECTOR_TOKENS};
use lanecast_plan::Program;
use web_time::Instant;

use super::pipelines::Pipeline;
use super::schedule::{Submission, schedule};
use super::{Buffer, Gpu};

/// Blocks of parameters start at multiples of this: WebGPU's offset alignment.
const BLOCK_WORDS: usize = 64;

pub struct Compiled {
    /// For each dispatch, its pipeline and the index of its block.
    steps: Vec<(Rc<Pipeline>, usize)>,
    /// Layers mostly have equal parameters, so there are far fewer of these than dispatches.
    blocks: Vec<ParameterBlock>,
    words: Vec<u32>,
    uniforms: Buffer,
}

struct ParameterBlock {
    parameters: Parameters,
    words: Range<usize>,
    /// These two are of the step that is being encoded. The grid is folded.
    load: DispatchLoad,
    grid: [u32; 2],
}

fn launch(pass: &mut wgpu::ComputePass, pipeline: &Pipeline, bind_group: &wgpu::BindGroup, [x, y]: [u32; 2]) {
    pass.set_pipeline(&pipeline.compute);
    pass.set_bind_group(0, bind_group, &[]);
    pass.dispatch_workgroups(x, y, 1);
}

impl Compiled {
    pub fn new(gpu: &Gpu, program: &Program) -> Self {
        let mut blocks = Vec::new();
        let mut known = HashMap::new();
        let mut end = 0;
        let steps = program.dispatches.iter().map(|dispatch| {
            let block = *known.entry(&dispatch.parameters).or_insert_with(|| {
                let start = end;
                let parameters = dispatch.parameters.clone();
                end += parameters.words().next_multiple_of(BLOCK_WORDS);
                blocks.push(ParameterBlock {
                    parameters,
                    words: start..end,
                    load: DispatchLoad::default(),
                    grid: [0; 2],
                });
                blocks.len() - 1
            });
            (gpu.pipelines.get(&gpu.device, dispatch), block)
        });
        let steps = steps.collect();
        let uniforms = gpu.buffer(end as u64 * 4, wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST);
        Self { steps, blocks, words: vec![0; end], uniforms }
    }

    pub fn bind<'a>(
        &'a self,
        gpu: &Gpu,
        program: &Program,
        buffer: impl Fn(BufferId) -> &'a Buffer,
    ) -> Vec<wgpu::BindGroup> {
        let groups = program.dispatches.iter().zip(&self.steps).map(|(dispatch, (pipeline, block))| {
            let words = &self.blocks[*block].words;
            let parameters = wgpu::BufferBinding {
                buffer: &self.uniforms,
                offset: words.start as u64 * 4,
                size: wgpu::BufferSize::new(words.len() as u64 * 4),
            };
            let storage = dispatch.bindings.iter().map(|binding| buffer(binding.buffer).as_entire_buffer_binding());
            let resources = [parameters].into_iter().chain(storage).map(wgpu::BindingResource::Buffer);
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

    /// Takes the steps of some sequences through the first dispatches, one for each of `bind_groups`. It submits all
    /// but the last part of that.
    pub fn encode(
        &mut self,
        gpu: &Gpu,
        encoder: &mut wgpu::CommandEncoder,
        program: &Program,
        bind_groups: &[wgpu::BindGroup],
        at: &[Bindings],
    ) {
        // A few tokens of a model that fits a device are brief on it, so a decode step need not earn its budget.
        let ceiling = gpu.capabilities.work_limit;
        let is_decoding = at.iter().all(|at| at.past > 0 && at.new + at.seat.other_rows <= VECTOR_TOKENS);
        let limit = if is_decoding { ceiling } else { gpu.budget.within(ceiling) };
        self.blocks.iter_mut().for_each(|block| block.write_whole(at, &mut self.words));
        let sequence = program.sequence(bind_groups.len(), at[0]);
        let loads = sequence.iter().map(|&dispatch| self.blocks[self.steps[dispatch].1].load);
        let launched = loads.clone().filter(|load| load.groups > 0).count();
        gpu.widest_batch_step.update(|widest| widest.max((at.len(), launched)));
        let submissions = schedule(loads, limit);
        let early_work = submissions.iter().rev().skip(1).fold(0, |sum, it| it.work.saturating_add(sum));
        let start = (early_work > 0 && limit < ceiling).then(Instant::now);
        for (index, Submission { dispatches, groups, .. }) in submissions.into_iter().enumerate() {
            if index > 0 {
                gpu.queue.submit([std::mem::replace(encoder, gpu.encoder()).finish()]);
            }
            // A dispatch that runs in parts has its block written for each, and then as it was.
            let cut = groups.as_ref().map(|_| self.steps[sequence[dispatches.start]].1);
            if let Some((block, groups)) = cut.zip(groups.clone()) {
                self.blocks[block].write(at, groups, &mut self.words);
            }
            gpu.write(&self.uniforms, 0, bytemuck::cast_slice(&self.words));

            let launch = |pass: &mut wgpu::ComputePass, dispatch: usize| {
                let (pipeline, block) = &self.steps[dispatch];
                launch(pass, pipeline, &bind_groups[dispatch], self.blocks[*block].grid);
            };
            let groups_of = |dispatch: usize| self.blocks[self.steps[dispatch].1].load.groups;
            let dispatches = sequence[dispatches].iter().copied().filter(|&dispatch| groups_of(dispatch) > 0);
            if let Some(profiler) = &mut *gpu.profiler.borrow_mut() {
                for dispatch in dispatches {
                    let is_first_part = groups.as_ref().is_none_or(|groups| groups.start == 0);
                    let whole = is_first_part.then(|| (groups_of(dispatch), program.dispatches[dispatch].bytes(at[0])));
                    launch(
                        &mut profiler.pass(&gpu.device, encoder, &program.dispatches[dispatch].name, whole),
                        dispatch,
                    );
                }
            } else {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                dispatches.for_each(|dispatch| launch(&mut pass, dispatch));
            }
            if let Some(block) = cut {
                self.blocks[block].write_whole(at, &mut self.words);
            }
        }
        if let Some(start) = start {
            gpu.budget.time(&gpu.queue, early_work, start);
        }
    }
}

impl ParameterBlock {
    fn write_whole(&mut self, at: &[Bindings], words: &mut [u32]) {
        self.load = self.parameters.load(at);
        self.write(at, 0..self.load.groups, words);
    }

    fn write(&mut self, at: &[Bindings], groups: Range<u32>, words: &mut [u32]) {
        self.grid = self.parameters.write(at, groups, &mut words[self.words.clone()]);
    }
}
