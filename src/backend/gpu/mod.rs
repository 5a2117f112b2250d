//! The wgpu backend: WebGPU in a browser; Vulkan, Metal, DX12 or CUDA natively.

pub mod adapters;
mod buffer;
mod compiled;
mod device;
mod memory;
mod pipelines;
mod probe;
mod profiler;
mod readback;
mod replay;
mod request;
mod round;
mod schedule;
mod tuning;
mod upload;

pub use buffer::Buffer;
pub use device::{Gpu, Level};
pub use profiler::KernelProfile;
pub use replay::Replay;
pub use tuning::Tuning;
pub use upload::Weights;
