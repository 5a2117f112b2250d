//! Opens a device, and turns its failures into errors.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use futures::channel::oneshot;
use lanecast_base::{Error, Result, error};
use lanecast_plan::Capabilities;

use super::buffer::Ledger;
use super::pipelines::Pipelines;
use super::profiler::Profiler;
use super::request::DeviceRequest;
use super::schedule::Budget;
use super::{Buffer, Tuning, adapters, platform};
use crate::{AdapterInfo, Backend};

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
    pub pipelines: Pipelines,
    pub ledger: Rc<Ledger>,
    pub(super) budget: Budget,
    pub(super) profiler: RefCell<Option<Profiler>>,
    /// The most slots that have taken a step together, and the most dispatches in such a step.
    pub widest_batch_step: Cell<(usize, usize)>,
    /// The first failure that no call was waiting for. After it, no result can be trusted.
    fault: Arc<OnceLock<Error>>,
}

impl Gpu {
    pub async fn open(backend: Backend, level: Level, is_shared: bool) -> Result<Self> {
        let adapter = adapters::find(backend).await?;
        let DeviceRequest { descriptor, capabilities, hardware } = DeviceRequest::new(&adapter, level);
        let info = AdapterInfo::new(adapter.get_info(), descriptor.required_features);
        let (device, queue) = platform::request_device(&adapter, &descriptor)
            .await
            .map_err(|cause| error!(NoAdapter, "{} cannot be used: {cause}", info.adapter))?;

        let fault = Arc::new(OnceLock::new());
        let on_error = fault.clone();
        let on_loss = fault.clone();
        if !is_shared {
            device.on_uncaptured_error(Arc::new(move |cause| _ = on_error.set(describe(cause))));
        }
        device.set_device_lost_callback(move |_, cause| _ = on_loss.set(lost(&cause)));
        // A browser names no adapter, so there the limits and features stand in.
        let identity = format!("{level:?} {:?} {:?} {:?}", adapter.get_info(), adapter.limits(), adapter.features());
        #[cfg(target_arch = "wasm32")]
        let identity = identity + &platform::BROWSER.identify(&device);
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
            budget: Budget::default(),
            profiler: RefCell::default(),
            widest_batch_step: Cell::default(),
            fault,
            info,
        })
    }

    /// With what has been chosen since it was opened.
    pub fn for_planning(&self) -> Capabilities {
        Capabilities { memory_limit: self.memory_limit.get(), ..self.tuning.get().applied_to(self.capabilities) }
    }

    /// Runs `create` and waits to hear whether the device accepted what it made.
    pub(super) async fn checked<T>(&self, create: impl FnOnce() -> T) -> Result<T> {
        let created = scoped(&self.device, create).await?;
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
        #[cfg(target_arch = "wasm32")]
        let _nudging = platform::BROWSER.nudge(&self.device);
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

    pub fn held_bytes(&self) -> u64 {
        self.ledger.live.get()
    }

    pub fn healthy(&self) -> Result<()> {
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

/// Runs `create` within error scopes, and gives the first error that they caught.
pub(super) async fn scoped<T>(device: &wgpu::Device, create: impl FnOnce() -> T) -> Result<T> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let [invalid, internal, memory] = [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let created = create();
    // Memory first: when it runs out, validation errors follow.
    for outcome in [memory.pop(), internal.pop(), invalid.pop()] {
        if let Some(cause) = outcome.await {
            return Err(describe(cause));
        }
    }
    Ok(created)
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
