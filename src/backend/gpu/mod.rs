//! The wgpu backend: WebGPU in a browser; Vulkan, Metal or DX12 natively.

mod buffer;
mod device;
mod pipelines;
mod readback;
mod replay;
mod schedule;
mod upload;

pub use buffer::Buffer;
pub use device::{Gpu, adapters};
pub use replay::Replay;
pub use upload::Weights;
