//! Pooling, as reductions over a window.

use lanecast_base::Result;
use lanecast_ir::{DType, Dim, Expr, Math, Reducer, Value};

use super::reduce::SAME;
use super::scatter::{place, zeros};
use super::window::{SlidingWindow, WindowOp, outputs};
use super::{Operator, standard};
use crate::call::{Call, Outputs, many, one, quotient};

pub const OPS: &[Operator] = &[
    standard("MaxPool", max_pool),
    standard("AveragePool", average_pool),
    standard("LpPool", lp_pool),
    standard("GlobalMaxPool", |call| one(global(call, Reducer::Max, SAME)?)),
    standard("GlobalAveragePool", |call| one(global(call, Reducer::Mean, SAME)?)),
    standard("GlobalLpPool", global_lp_pool),
    standard("MaxUnpool", max_unpool),
];

/// Its positions are `[batch, channel, output.., tap..]`.
struct Pool {
    x: Value,
    windows: Vec<SlidingWindow>,
    shape: Vec<Dim>,
    taps: Vec<Dim>,
    /// The coordinates that a position reads, and whether they are in the input.
    source: Vec<Expr>,
    inside: Expr,
}

impl Pool {
    fn new(call: &mut Call) -> Result<Self> {
        let x = call.value(0)?;
        let mut taps = call.sizes("kernel_shape")?.unwrap_or_default();
        let input = call.shape(x, 3)?;
        let windows = SlidingWindow::sliding(call, &input[2..], &taps, WindowOp::Pool)?;
        let mut source = Expr::position(input.len());
        let mut inside = Expr::from(1);
        for (axis, window) in windows.iter().enumerate() {
            let mut tap = Expr::index(input.len() + axis);
            // A window that is longer than the input starts at its first tap that is not padding.
            if !call.at_most(&window.extent(), &(&window.input + window.dilation - 1))? {
                taps[axis] = quotient(&(&window.input + window.dilation - 1), window.dilation)?;
                tap = tap + window.taps_below(&source[2 + axis], Dim::ZERO);
                inside = inside & tap.less(&window.taps);
            }
            source[2 + axis] = window.source(&source[2 + axis], tap);
            inside = inside & source[2 + axis].within(&window.input);
        }
        Ok(Self { x, shape: [&input[..2], &outputs(&windows)].concat(), windows, taps, source, inside })
    }

    fn reduce(&self, call: &mut Call, reducer: Reducer, term: impl FnOnce(Expr) -> Expr) -> Result<Value> {
        let dtype = call.graph.dtype(self.x);
        let term = self.inside.select(term(self.x.at(&self.source)), Expr::typed(reducer.identity(dtype), dtype));
        call.graph.reduce(reducer, dtype, [&self.shape, &self.taps], term)
    }
}

fn max_pool(call: &mut Call) -> Outputs {
    let pool = Pool::new(call)?;
    let column_major = call.flag("storage_order", false)?;
    // A load is clamped, so a tap in the padding repeats an edge. That changes no maximum of a window that has the edge.
    let y = match pool.windows.iter().all(|window| window.has_its_edges(call)) {
        true => call.graph.reduce(
            Reducer::Max,
            call.graph.dtype(pool.x),
            [&pool.shape, &pool.taps],
            pool.x.at(&pool.source),
        )?,
        false => pool.reduce(call, Reducer::Max, |x| x)?,
    };
    if !call.wants(1) {
        return one(y);
    }
    let input = call.graph.sizes(pool.x);
    let element = pool.x.at(&pool.source);
    let is_best = pool.inside & (element.equals(y.at(Expr::position(input.len()))) | element.is_nan());
    let index = is_best.select(Expr::ravel(&pool.source, &input), i32::MAX);
    let mut index = Expr::from(call.graph.reduce(Reducer::Min, DType::I32, [&pool.shape, &pool.taps], index)?);
    if column_major {
        let mut at = index.unravel(&input);
        let mut sizes = input;
        at[2..].reverse();
        sizes[2..].reverse();
        index = Expr::ravel(&at, &sizes);
    }
    many([y, call.graph.map_to(DType::I64, index)?])
}

pub fn average_pool(call: &mut Call) -> Outputs {
    let pool = Pool::new(call)?;
    let counts_padding = call.flag("count_include_pad", false)?;
    let sum = pool.reduce(call, Reducer::Sum, |x| x)?;
    let count = pool.windows.iter().enumerate().fold(1.into(), |count: Expr, (axis, window)| {
        let output = Expr::index(2 + axis);
        let [before, after] = if counts_padding { window.pads.clone() } else { [Dim::ZERO; 2] };
        count * (window.taps_below(&output, &window.input + after) - window.taps_below(&output, Dim::ZERO - before))
    });
    one(call.graph.map(sum / count.maximum(1))?)
}

fn lp_pool(call: &mut Call) -> Outputs {
    let pool = Pool::new(call)?;
    let p = call.count("p", 1)?.unwrap_or(2) as f32;
    let sum = pool.reduce(call, Reducer::Sum, |x| x.abs().pow(p))?;
    one(call.graph.map(root(sum, p))?)
}

fn root(x: Value, degree: f32) -> Expr {
    x.pow(Expr::precise(f64::from(degree).recip()))
}

fn global(call: &mut Call, reducer: Reducer, term: impl FnOnce(&Value) -> Expr) -> Result<Value> {
    let x = call.value(0)?;
    let axes: Vec<_> = (2..call.shape(x, 2)?.len()).collect();
    call.graph.over(x, &axes, reducer, term)
}

fn global_lp_pool(call: &mut Call) -> Outputs {
    let p = call.count("p", 1)?.unwrap_or(2) as f32;
    let sum = global(call, Reducer::Sum, |x| x.abs().pow(p))?;
    one(call.graph.map(root(sum, p))?)
}

fn max_unpool(call: &mut Call) -> Outputs {
    let x = call.value(0)?;
    let indices = call.integers(1)?;
    let taps = call.sizes("kernel_shape")?.unwrap_or_default();
    let input = call.shape(x, 3)?;
    call.expect_shape(indices, "indices", &input)?;
    let windows = SlidingWindow::declared(call, &input[2..], &taps)?.into_iter();
    let sizes =
        windows.map(|window| (&window.input - 1) * window.stride + window.extent() - &window.pads[0] - &window.pads[1]);
    let shape = if call.has(2) { call.dims(2)? } else { input[..2].iter().cloned().chain(sizes).collect() };
    call.check(1, indices, Dim::ZERO, &Dim::product(&shape))?;
    let empty = zeros(call.graph, call.graph.dtype(x), &shape)?;
    one(place(call.graph, empty, indices.into(), x, None)?)
}
