//! The counterpart of `browser` for Vulkan, Metal, DX12 and CUDA.

use std::sync::{Arc, OnceLock};

use futures::FutureExt;

use super::device::scoped;
use super::pipelines::{Pipeline, Shader};
use crate::error::{Result, error};

pub async fn request_device(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
) -> Result<(wgpu::Device, wgpu::Queue), wgpu::RequestDeviceError> {
    adapter.request_device(descriptor).await
}

/// A shader that is compiled by the first thread to get to it: one of the pool, or the one that needs it.
pub struct Compilation(Arc<Job>);

struct Job {
    shader: Shader,
    outcome: OnceLock<Result<Pipeline>>,
}

impl Job {
    fn run(&self, device: &wgpu::Device) -> &Result<Pipeline> {
        self.outcome.get_or_init(|| {
            let compiled = scoped(device, || self.shader.parse(device).link(device));
            compiled.now_or_never().unwrap_or_else(|| Err(error!(Internal, "an error scope did not end at once")))
        })
    }
}

impl Compilation {
    pub fn start(device: &wgpu::Device, shader: Shader) -> Self {
        let job = Arc::new(Job { shader, outcome: OnceLock::new() });
        // CUDA's adapter has compiling threads of its own, and one stack of error scopes for all threads.
        if job.shader.is_for_cuda {
            job.run(device);
        } else {
            let (job, device) = (job.clone(), device.clone());
            rayon::spawn(move || _ = job.run(&device));
        }
        Self(job)
    }

    pub fn is_done(&self) -> bool {
        self.0.outcome.get().is_some()
    }

    pub async fn finish(&self, device: &wgpu::Device) -> Result<Pipeline> {
        self.0.run(device).clone()
    }
}

impl Drop for Compilation {
    /// Cancels the job or waits for it: a process must not exit while a thread is in the driver's compiler.
    fn drop(&mut self) {
        self.0.outcome.get_or_init(|| Err(error!(Aborted, "the shader is no longer needed")));
    }
}
