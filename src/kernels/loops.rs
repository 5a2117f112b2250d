//! Recurrent layers, and the stores of a loop.

use lanecast_ir::{Cell, Recurrence};

use super::builder::Kernel;
use super::{Count, Dispatch, TensorView, wgsl};

/// Of one thread's loops.
const MAX_TRIPS: usize = 1 << 15;

/// `inputs` are the op's, with the states where they may be overwritten.
pub fn recurrence(attrs: Recurrence, inputs: &[TensorView], y: &TensorView) -> Dispatch {
    let hidden = y.width();
    let threads = hidden.next_multiple_of(32).min(256);
    let span = (MAX_TRIPS / (hidden.div_ceil(threads) * (hidden + 8))).max(1);
    let steps = &y.shape[0];
    let kernel = Kernel::new("recurrence", threads as u32, wgsl!("recurrence"))
        .library(wgsl!("lib/scalar"))
        .library(wgsl!("lib/math"))
        .constant("HIDDEN", hidden)
        .constant("SPAN", span)
        .constant("IS_LSTM", attrs.cell == Cell::Lstm)
        .constant("IS_REVERSED", attrs.is_reversed)
        .parameter("steps", steps)
        // One workgroup uses little of a GPU, so this is far more than its multiplications.
        .work(steps * (256 * hidden * hidden))
        .write("states", &inputs[3])
        .write("y", y);
    let names = ["x", "r", "bias", "past", "lengths"];
    let kernel = names.into_iter().zip(inputs).fold(kernel, |kernel, (name, tensor)| kernel.read(name, tensor));
    kernel.launch([(&y.shape[2]).into(), (&y.shape[1]).into(), Count::groups(steps, span as u32)]).in_rounds()
}

/// Writes `x` into the row of `y` that the scalar `trip` names.
pub fn collect(trip: &TensorView, x: &TensorView, y: &TensorView) -> Dispatch {
    const THREADS: u32 = 64;
    let kernel = Kernel::new("collect", THREADS, wgsl!("collect")).parameter("count", &x.shape[0]);
    let grid = [Count::groups(&x.shape[0], THREADS), 1.into(), 1.into()];
    kernel.read("trip", trip).read("x", x).write("y", y).launch(grid)
}
