//! Compiles each distinct shader once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::kernels::Dispatch;

#[derive(Clone)]
pub struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

#[derive(Default)]
pub struct Pipelines {
    by_source: RefCell<HashMap<Rc<str>, Pipeline>>,
}

impl Pipelines {
    pub fn get(&self, device: &wgpu::Device, dispatch: &Dispatch) -> Pipeline {
        let mut by_source = self.by_source.borrow_mut();
        by_source.entry(dispatch.source.clone()).or_insert_with(|| compile(device, dispatch)).clone()
    }
}

fn compile(device: &wgpu::Device, dispatch: &Dispatch) -> Pipeline {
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
    let module = device
        .create_shader_module(wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) });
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
