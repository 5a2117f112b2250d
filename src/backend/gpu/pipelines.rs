//! Compiles each distinct shader once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::backend::Backend;
use crate::kernels::Dispatch;

pub struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

pub struct Pipelines {
    by_source: RefCell<HashMap<Rc<str>, Rc<Pipeline>>>,
    /// Whether to do without the checks that wgpu adds to a shader. A browser adds its own in any case.
    pub trusts_shaders: bool,
    /// There the device itself keeps accesses within their buffers.
    is_vulkan: bool,
}

impl Pipelines {
    pub fn new(backend: Backend) -> Self {
        let (trusts_shaders, is_vulkan) = (!cfg!(debug_assertions), backend == Backend::Vulkan);
        Self { by_source: RefCell::default(), trusts_shaders, is_vulkan }
    }

    pub fn get(&self, device: &wgpu::Device, dispatch: &Dispatch) -> Rc<Pipeline> {
        let mut by_source = self.by_source.borrow_mut();
        let compile = || compile(device, dispatch, self.checks(dispatch)).into();
        by_source.entry(dispatch.source.clone()).or_insert_with(compile).clone()
    }

    /// The counters that bound loops keep compilers from unrolling them.
    fn checks(&self, dispatch: &Dispatch) -> wgpu::ShaderRuntimeChecks {
        let is_trusted = self.trusts_shaders && dispatch.has_fixed_indices;
        wgpu::ShaderRuntimeChecks {
            force_loop_bounding: !is_trusted,
            bounds_checks: !(is_trusted && self.is_vulkan),
            ..wgpu::ShaderRuntimeChecks::checked()
        }
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.by_source.borrow().len()
    }
}

fn compile(device: &wgpu::Device, dispatch: &Dispatch, checks: wgpu::ShaderRuntimeChecks) -> Pipeline {
    let label = Some(dispatch.name.as_str());
    let storage =
        dispatch.bindings.iter().map(|binding| wgpu::BufferBindingType::Storage { read_only: !binding.writable });
    let entries = [wgpu::BufferBindingType::Uniform].into_iter().chain(storage).zip(0..).map(|(ty, binding)| {
        wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        }
    });
    let layout = device
        .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries.collect::<Vec<_>>() });
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(&layout)],
        ..Default::default()
    });
    let source = if cfg!(target_arch = "wasm32") { dispatch.browser_source() } else { dispatch.source.to_string() };
    let shader = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
    // SAFETY: checks are dropped only from kernels whose loops count up to a size, and whose own arrays are indexed
    // by what follows from the thread's number.
    let module = unsafe { device.create_shader_module_trusted(shader, checks) };
    let compute = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&pipeline_layout),
        module: &module,
        entry_point: Some("entry"),
        // Every kernel writes workgroup memory before it reads it.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    });
    Pipeline { compute, layout }
}
