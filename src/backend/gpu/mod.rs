//! The wgpu backend: WebGPU in a browser; Vulkan, Metal, DX12 or CUDA natively.

pub mod adapters;
#[cfg(target_arch = "wasm32")]
pub mod browser;
mod buffer;
mod compiled;
mod device;
mod memory;
#[cfg(not(target_arch = "wasm32"))]
mod native;
mod pipelines;
mod probe;
mod profiler;
mod readback;
mod regions;
mod replay;
mod request;
mod schedule;
mod tuning;
mod upload;

#[cfg(target_arch = "wasm32")]
use browser as platform;
pub use buffer::{Buffer, ForeignBuffer};
pub use device::{Gpu, Level};
#[cfg(not(target_arch = "wasm32"))]
use native as platform;
pub use profiler::KernelProfile;
pub use replay::Replay;
pub use tuning::Tuning;
pub use upload::GpuWeights;
