//! The wgpu backend: WebGPU in a browser; Vulkan, Metal or DX12 natively.

mod device;
mod pipelines;
mod readback;
mod replay;
mod upload;

pub use device::{Gpu, adapters};
pub use replay::Replay;
