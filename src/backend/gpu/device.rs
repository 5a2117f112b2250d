//! Opens a device, and turns its failures into errors.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use futures::channel::oneshot;

use super::buffer::Ledger;
use super::pipelines::Pipelines;
use super::profiler::Profiler;
use super::{Buffer, Tuning, adapters};
use crate::backend::{AdapterInfo, Backend};
use crate::error::{Error, Result, error};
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

/// How much of an adapter is used.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Level {
    /// WebGPU's default limits, and no optional feature.
    Baseline,
    /// Its own limits.
    Plain,
    Subgroups,
    Full,
}

pub struct Gpu {
    pub info: AdapterInfo,
    pub capabilities: Capabilities,
    pub tuning: Cell<Tuning>,
    /// The most bytes that the caller lets a model have.
    pub memory_limit: Cell<u64>,
    /// What tells this adapter from others. `None` if it is not to be tuned.
    pub(super) identity: Option<String>,
    /// Whether a page may use the device too. Then a stray error need not be ours, so each of
    /// our calls is checked, and only the loss of the device is a fault.
    pub(super) is_shared: bool,
    pub device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(in crate::backend) pipelines: Pipelines,
    pub(in crate::backend) ledger: Rc<Ledger>,
    pub(super) profiler: RefCell<Option<Profiler>>,
    /// The most lanes that have taken a step together, and the dispatches of that step.
    #[cfg(test)]
    pub widest_round: Cell<(usize, usize)>,
    /// The first failure that no call was waiting for. After it, no result can be trusted.
    fault: Arc<OnceLock<Error>>,
}

impl Gpu {
    pub async fn open(backend: Backend, level: Level, is_shared: bool) -> Result<Self> {
        let adapter = adapters::find(backend).await?;
        let (mut required_limits, mut required_features) = (wgpu::Limits::default(), wgpu::Features::empty());
        if level > Level::Baseline {
            required_limits.max_buffer_size = adapter.limits().max_buffer_size;
            required_limits.max_storage_buffer_binding_size = adapter.limits().max_storage_buffer_binding_size;
            required_features = adapter.features() & wgpu::Features::TIMESTAMP_QUERY;
        }
        if level >= Level::Subgroups {
            required_features |= adapter.features() & wgpu::Features::SUBGROUP;
        }
        let (matrix_units, mut experimental_features) =
            (matrix_units(&adapter).filter(|_| level == Level::Full), Default::default());
        if matrix_units.is_some() {
            required_features |= MATRIX_FEATURES;
            required_limits.max_compute_workgroup_storage_size = MATRIX_WORKGROUP_BYTES;
            required_limits.max_storage_buffers_per_shader_stage = MATRIX_BINDINGS;
            // SAFETY: wgpu does not check the bounds of cooperative loads and stores. Ours lie within fixed tiles.
            experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        }
        let binding_limit =
            required_limits.max_storage_buffer_binding_size.min(required_limits.max_buffer_size).min(MAX_BINDING);
        let info = AdapterInfo::new(adapter.get_info(), required_features);
        let subgroup_size = info.subgroups.then_some(adapter.get_info().subgroup_min_size);
        let (device, queue) = adapter
            .request_device(&wgpu::DeviceDescriptor {
                required_features,
                required_limits,
                experimental_features,
                ..Default::default()
            })
            .await
            .map_err(|cause| error!(NoAdapter, "{} cannot be used: {cause}", info.adapter))?;

        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (fault.clone(), fault.clone());
        if !is_shared {
            device.on_uncaptured_error(Arc::new(move |cause| _ = on_error.set(describe(cause))));
        }
        device.set_device_lost_callback(move |_, cause| _ = on_loss.set(lost(&cause)));
        let is_discrete = adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
        let plain = Capabilities::plain(binding_limit / 16 * 16);
        let work_limit = plain.work_limit * if is_discrete { 8 } else { 1 };
        let capabilities = Capabilities { subgroup_size, matrix_units, work_limit, ..plain };
        let hardware = if is_discrete { Hardware::DISCRETE } else { Hardware::default() };
        // A browser names no adapter, so there the limits and features stand in.
        let identity = format!("{level:?} {:?} {:?} {:?}", adapter.get_info(), adapter.limits(), adapter.features());
        Ok(Self {
            capabilities,
            tuning: Tuning { hardware, ..Tuning::default() }.into(),
            memory_limit: u64::MAX.into(),
            identity: (level > Level::Baseline && !info.software).then_some(identity),
            is_shared,
            device,
            queue,
            pipelines: Pipelines::new(info.backend),
            ledger: Rc::default(),
            profiler: RefCell::default(),
            #[cfg(test)]
            widest_round: Cell::default(),
            fault,
            info,
        })
    }

    /// With what has been chosen since it was opened.
    pub fn for_planning(&self) -> Capabilities {
        Capabilities { shapes: self.tuning.get().shapes, memory_limit: self.memory_limit.get(), ..self.capabilities }
    }

    /// Runs `create` and waits to hear whether the device accepted what it made.
    pub(super) async fn checked<T>(&self, create: impl FnOnce() -> T) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let [invalid, internal, memory] =
            [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let created = create();
        // Memory first: when it runs out, validation errors follow.
        for outcome in [memory.pop(), internal.pop(), invalid.pop()] {
            if let Some(cause) = outcome.await {
                return Err(describe(cause));
            }
        }
        self.healthy().map(|()| created)
    }

    /// Waits for a callback that fires once `submission` has run.
    pub(super) async fn wait<T>(
        &self,
        submission: Option<wgpu::SubmissionIndex>,
        callback: &mut oneshot::Receiver<T>,
    ) -> Result<T> {
        // A browser cannot block, and runs callbacks by itself.
        if !cfg!(target_arch = "wasm32") {
            // A chance to cancel.
            futures_lite::future::yield_now().await;
            let polled = self.device.poll(wgpu::PollType::Wait { submission_index: submission, timeout: None });
            self.healthy()?;
            polled.map_err(|cause| lost(&cause))?;
        }
        let value = callback.await;
        self.healthy()?;
        value.map_err(|_| lost(&"it dropped a request"))
    }

    /// Waits until all that has been submitted or written has run.
    pub(super) async fn drain(&self) -> Result<()> {
        let (sender, mut done) = oneshot::channel();
        let submission = self.queue.submit([]);
        self.queue.on_submitted_work_done(move || _ = sender.send(()));
        self.wait(submission, &mut done).await
    }

    #[cfg(all(target_arch = "wasm32", feature = "web-text"))]
    pub fn held_bytes(&self) -> u64 {
        self.ledger.live.get()
    }

    /// An empty submission.
    #[cfg(all(target_arch = "wasm32", feature = "web-text"))]
    pub fn nudge(&self) {
        self.queue.submit([]);
    }

    pub(super) fn healthy(&self) -> Result<()> {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    pub(super) fn buffer(&self, bytes: u64, usage: wgpu::BufferUsages) -> Buffer {
        Buffer::new(&self.device, &self.ledger, bytes, usage)
    }

    pub(super) fn storage(&self, bytes: u64) -> Buffer {
        use wgpu::BufferUsages as Usage;
        self.buffer(bytes, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST)
    }

    /// The size for a buffer that replaces one that was outgrown: what grew once will grow again.
    pub(super) fn with_headroom(&self, bytes: u64, outgrown: Option<&Buffer>) -> u64 {
        bytes.max(outgrown.map_or(0, |old| (old.size() / 2 * 3).min(self.capabilities.binding_limit)))
    }

    /// WebGPU writes whole words, so the last is filled up.
    pub(super) fn write(&self, buffer: &Buffer, offset: u64, bytes: &[u8]) {
        let (words, rest) = bytes.split_at(bytes.len() / 4 * 4);
        if !words.is_empty() {
            self.queue.write_buffer(buffer, offset, words);
        }
        if !rest.is_empty() {
            self.queue.write_buffer(buffer, offset + words.len() as u64, &[rest, &[0; 3]].concat()[..4]);
        }
    }
}

impl Drop for Gpu {
    /// In a browser, dropping handles frees nothing.
    fn drop(&mut self) {
        self.device.destroy();
    }
}

pub(super) fn lost(cause: &dyn std::fmt::Display) -> Error {
    error!(DeviceLost, "the GPU was lost ({cause}); load the model again")
}

fn describe(cause: wgpu::Error) -> Error {
    match cause {
        wgpu::Error::OutOfMemory { .. } => {
            error!(OutOfMemory, "the GPU is out of memory; try a smaller model, a quantized one or a shorter context")
        }
        cause => error!(Gpu, "{}", cause.to_string().split_whitespace().collect::<Vec<_>>().join(" ")),
    }
}
