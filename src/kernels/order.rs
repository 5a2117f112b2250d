//! The kernels that move elements to places that depend on data: scatter, sort and suppress.

use super::builder::Kernel;
use super::print::type_name;
use super::{Count, Dispatch, Tensor, wgsl};
use crate::error::{Result, error};
use crate::graph::{DType, Formula, Reducer};

const THREADS: u32 = 64;

/// `indices` and `updates` have one axis. `y` is dense, and already holds the data.
pub fn scatter(reducer: Option<Reducer>, dtype: DType, [indices, updates, y]: [&Tensor; 3]) -> Result<Vec<Dispatch>> {
    // Each thread goes through all the updates of a dispatch, which must not take too long.
    const MOST_UPDATES: usize = 1 << 14;
    let bind = |kernel: Kernel, indices: &Tensor, updates: &Tensor| {
        let kernel = kernel.parameter("updates", updates.count()).parameter("elements", y.count());
        kernel.read("indices", indices).read("updates", updates).array("y", type_name(dtype), y.buffer, true)
    };
    let Some(reducer) = reducer else {
        let kernel = bind(Kernel::new("scatter", THREADS, wgsl!("scatter")), indices, updates);
        return Ok(vec![kernel.launch([Count::groups(updates.count(), THREADS), 1.into(), 1.into()])]);
    };
    let count =
        updates.count().fixed().ok_or_else(|| error!(UnsupportedOp, "a reducing scatter needs a fixed size"))?;
    let dispatches = (0..count).step_by(MOST_UPDATES).map(|first| {
        let [indices, updates] = [indices, updates].map(|all| all.slice(0, first, MOST_UPDATES.min(count - first)));
        let kernel = bind(Kernel::new("scatter_reduce", 256, wgsl!("scatter_reduce")), &indices, &updates);
        Ok(kernel.reducer(reducer, dtype)?.launch([1.into(), 1.into(), 1.into()]))
    });
    dispatches.collect()
}

/// Merges the sorted runs of `order`, which are `run` long, into `y`. All are `[rows, width]`.
/// Runs of one need no order.
pub fn merge(descending: bool, run: usize, x: &Tensor, order: Option<&Tensor>, y: &Tensor) -> Result<Dispatch> {
    let kernel = Kernel::new("sort", THREADS, wgsl!("sort"))
        .operator("precedes", &Formula::precedes(x.element, descending)?, x.element)
        .parameter("count", x.count())
        .parameter("width", &x.shape[1])
        .parameter("run", run)
        .read("x", x)
        .write("y", y);
    let kernel = match order {
        Some(order) => kernel.read("order", order),
        None => kernel.code("fn order(row: u32, col: u32) -> i32 { return i32(col); }"),
    };
    Ok(kernel.launch([Count::groups(x.count(), THREADS), 1.into(), 1.into()]))
}

/// The inputs are those of `Op::Suppress`, and `flags` is dense.
pub fn suppress(inputs: &[Tensor], flags: &Tensor) -> Dispatch {
    let kernel = Kernel::new("suppress", 128, wgsl!("suppress")).parameter("width", &flags.shape[1]);
    let names = ["boxes", "counts", "limit", "threshold"];
    let kernel = names.into_iter().zip(inputs).fold(kernel, |kernel, (name, input)| kernel.read(name, input));
    kernel.array("flags", "i32", flags.buffer, true).launch([(&flags.shape[0]).into(), 1.into(), 1.into()])
}
