//! RMSNorm, alone or after the residual addition.

use super::builder::Kernel;
use super::{Dispatch, Target, Tensor, wgsl};

const PLAIN: &str = "fn element(row: u32, col: u32) -> f32 { return x(row, col); }
fn keep(row: u32, col: u32, value: f32) {}";

const WITH_RESIDUAL: &str = "fn element(row: u32, col: u32) -> f32 { return x(row, col) + skip(row, col); }
fn keep(row: u32, col: u32, value: f32) { set_stream(row, col, value); }";

/// All but `gain` are `[rows, width]`. `residual` is what to add to `x`, and where the sum goes.
pub fn norm(target: &Target, epsilon: f32, [x, gain, y]: [&Tensor; 3], residual: Option<[&Tensor; 2]>) -> Dispatch {
    let threads = (x.width() / 4).next_power_of_two().clamp(32, 256) as u32;
    let kernel = Kernel::new(if residual.is_some() { "add_norm" } else { "norm" }, threads, wgsl!("norm"))
        .reductions(target)
        .constant("WIDTH", x.width())
        .constant("EPSILON", epsilon)
        .read("x", x)
        .read("gain", gain)
        .write("y", y);
    let kernel = match residual {
        Some([skip, sum]) => kernel.read("skip", skip).write("stream", sum).code(WITH_RESIDUAL),
        None => kernel.code(PLAIN),
    };
    kernel.launch([(&x.shape[0]).into(), 1.into(), 1.into()])
}
