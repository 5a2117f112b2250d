//! Spectra, and the windows and filters that go with them.

use std::f64::consts::TAU;

use lanecast_base::ensure;
use lanecast_ir::{DType, Dim, Expr, Math, dims};

use super::fourier::Transform;
use super::{Operator, standard};
use crate::call::{Call, Outputs, axis, fixed, one, quotient};

pub const OPS: &[Operator] = &[
    standard("DFT", dft),
    standard("STFT", stft),
    standard("HannWindow", |call| window(call, [0.5, 0.5, 0.0])),
    standard("HammingWindow", hamming),
    standard("BlackmanWindow", |call| window(call, [0.42, 0.5, 0.08])),
    standard("MelWeightMatrix", mel_weights),
];

fn dft(call: &mut Call) -> Outputs {
    let x = call.value(0)?;
    let inverse = call.flag("inverse", false)?;
    let onesided = call.flag("onesided", false)?;
    let shape = call.shape(x, 2)?;
    let default = if call.opset < 20 { 1 } else { -2 };
    let named = if call.has(2) { call.dim(2)? } else { Dim::int(call.int("axis")?.unwrap_or(default)) };
    let axis = axis(&named, shape.len())?;
    let last = shape.len() - 2;
    ensure!(axis <= last, InvalidModel, "its axis {named:?} is that of the real and imaginary parts");
    let implied = if inverse && onesided { (&shape[axis] - 1) * 2 } else { shape[axis].clone() };
    let length = fixed(&if call.has(1) { call.dim(1)? } else { implied })?;
    let signals = call.graph.move_axis(x, axis, last)?;
    let y = Transform { length, inverse, onesided }.apply(call.graph, signals)?;
    one(call.graph.move_axis(y, last, axis)?)
}

fn stft(call: &mut Call) -> Outputs {
    let mut signal = call.value(0)?;
    let hop = fixed(&call.dim(1)?)?;
    let window = call.optional(2)?;
    if call.graph.rank(signal) == 2 {
        signal = call.graph.unsqueeze(signal, 2)?;
    }
    let [batch, samples, parts] = call.axes(signal)?;
    let length =
        if call.has(3) { call.dim(3)? } else { window.map_or(samples.clone(), |window| call.graph.count(window)) };
    window.map(|window| call.expect_shape(window, "window", &dims![&length])).transpose()?;
    let fits = hop > 0 && call.at_most(&length, &samples)?;
    ensure!(fits, InvalidModel, "it cannot take frames of {length:?} every {hop} from {samples:?} samples");
    let [row, frame, sample, part] = &std::array::from_fn(Expr::index);
    let element = signal.at([row, &(frame * Dim::from(hop) + sample), part]);
    let element = window.into_iter().fold(element, |element, window| element * window.at([sample]));
    let shape = dims![batch, quotient(&(samples - &length), hop)? + 1, &length, parts];
    let frames = call.graph.tabulate(call.graph.dtype(signal), &shape, element)?;
    let onesided = call.flag("onesided", true)?;
    let bins = Transform { length: fixed(&length)?, inverse: false, onesided }.apply(call.graph, frames)?;
    // torch exports a phase as -pi where the imaginary part is 0, and means pi. Kokoro depends on it.
    one(call.graph.map(bins + Expr::index(3).cast(call.graph.dtype(bins)) * 1e-30)?)
}

/// `a0 - a1 cos(t) + a2 cos(2t)`
fn window(call: &mut Call, terms: [f64; 3]) -> Outputs {
    let [a0, a1, a2] = terms.map(Expr::precise);
    let size = call.dim(0)?;
    let dtype = call.dtype("output_datatype")?.unwrap_or(DType::F32);
    let angle =
        Expr::index(0).cast(dtype.real()) * Expr::precise(TAU) / (&size - usize::from(!call.flag("periodic", true)?));
    one(call.graph.tabulate(dtype, &[size], -(angle.cos() * a1) + a0 + (angle * 2).cos() * a2)?)
}

fn hamming(call: &mut Call) -> Outputs {
    let [alpha, beta] = if call.opset < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
    let terms = [call.float("alpha")?.map_or(alpha, f64::from), call.float("beta")?.map_or(beta, f64::from), 0.0];
    window(call, terms)
}

fn mel_weights(call: &mut Call) -> Outputs {
    const MAX_BANDS: usize = 1 << 16;
    let bands = fixed(&call.dim(0)?)?;
    let length = fixed(&call.dim(1)?)?;
    let rate = fixed(&call.dim(2)?)?;
    let hertz = [call.reals(3)?, call.reals(4)?].concat();
    let dtype = call.dtype("output_datatype")?.unwrap_or(DType::F32);
    ensure!(hertz.len() == 2 && bands <= MAX_BANDS, InvalidModel, "it cannot make {bands} bands between {hertz:?} Hz");
    // The mel scale's factor cancels.
    let [low, high] = [0, 1].map(|edge| (f64::from(hertz[edge]) / 700.0).ln_1p());
    let edges = (0..bands + 2).map(|edge| {
        let frequency = 700.0 * (low + (high - low) * edge as f64 / (bands + 2) as f64).exp_m1();
        Dim::int(i64::from(((length + 1) as f64 * frequency / rate as f64) as i32))
    });
    let edges = call.graph.numbers(DType::I32, &[bands + 2], edges)?;
    let bin = Expr::index(0).cast(dtype.real());
    let [left, peak, right] = [0, 1, 2].map(|edge| edges.at([Expr::index(1) + edge]));
    let foot = bin.less(&peak).select(left, right);
    let slope = foot.equals(&peak).select(0, (&bin - &foot) / (&peak - &foot)).maximum(0);
    one(call.graph.tabulate(dtype, &dims![length / 2 + 1, bands], bin.equals(peak).select(1, slope))?)
}
