//! What to ask of an adapter, and what the kernels may then count on.

use super::Level;
use crate::kernels::MatrixUnits;
use crate::passes::Hardware;
use crate::plan::Capabilities;

/// Shaders index elements, down to two bytes each, with 32 bits.
const MAX_BINDING: u64 = 1 << 31;

/// What the kernels on matrix units need.
const MATRIX_FEATURES: wgpu::Features =
    wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(wgpu::Features::SHADER_F16).union(wgpu::Features::SUBGROUP);
const MATRIX_WORKGROUP_BYTES: u32 = 32 << 10;
const MATRIX_BINDINGS: u32 = 9;

/// On Vulkan and CUDA only: they have been tested nowhere else.
fn matrix_units(adapter: &wgpu::Adapter) -> Option<MatrixUnits> {
    use wgpu::CooperativeScalarType::{F16, F32};
    let (info, limits) = (adapter.get_info(), adapter.limits());
    let suits = matches!(info.backend, wgpu::Backend::Vulkan | wgpu::Backend::Noop)
        && adapter.features().contains(MATRIX_FEATURES)
        && info.subgroup_max_size <= 64
        && limits.max_compute_workgroup_storage_size >= MATRIX_WORKGROUP_BYTES
        && limits.max_storage_buffers_per_shader_stage >= MATRIX_BINDINGS;
    let shapes = suits.then(|| adapter.cooperative_matrix_properties())?;
    let side = [16, 8].into_iter().find(|&side| {
        shapes.iter().any(|it| [it.m_size, it.n_size, it.k_size] == [side; 3] && (it.ab_type, it.cr_type) == (F16, F32))
    })?;
    Some(MatrixUnits { side: side as usize, largest_subgroup: info.subgroup_max_size })
}

pub struct Request {
    pub descriptor: wgpu::DeviceDescriptor<'static>,
    pub capabilities: Capabilities,
    pub hardware: Hardware,
}

impl Request {
    pub fn new(adapter: &wgpu::Adapter, level: Level) -> Self {
        let info = adapter.get_info();
        let mut descriptor = wgpu::DeviceDescriptor::default();
        let (limits, features) = (&mut descriptor.required_limits, &mut descriptor.required_features);
        if level > Level::Baseline {
            limits.max_buffer_size = adapter.limits().max_buffer_size;
            limits.max_storage_buffer_binding_size = adapter.limits().max_storage_buffer_binding_size;
            *features = adapter.features() & wgpu::Features::TIMESTAMP_QUERY;
        }
        if level >= Level::Subgroups {
            *features |= adapter.features() & wgpu::Features::SUBGROUP;
        }
        let matrix_units = matrix_units(adapter).filter(|_| level == Level::Full);
        if matrix_units.is_some() {
            *features |= MATRIX_FEATURES;
            limits.max_compute_workgroup_storage_size = MATRIX_WORKGROUP_BYTES;
            limits.max_storage_buffers_per_shader_stage = MATRIX_BINDINGS;
            // SAFETY: wgpu does not check the bounds of cooperative loads and stores. Ours lie within fixed tiles.
            descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        }
        let binding_limit = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(MAX_BINDING);
        let subgroup_size = features.contains(wgpu::Features::SUBGROUP).then_some(info.subgroup_min_size);
        let is_discrete = info.device_type == wgpu::DeviceType::DiscreteGpu;
        let plain = Capabilities::plain(binding_limit / 16 * 16);
        let work_limit = plain.work_limit * if is_discrete { 8 } else { 1 };
        let capabilities = Capabilities { subgroup_size, matrix_units, work_limit, ..plain };
        let hardware = if is_discrete { Hardware::DISCRETE } else { Hardware::default() };
        Self { descriptor, capabilities, hardware }
    }
}
