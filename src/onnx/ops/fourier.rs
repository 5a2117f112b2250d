//! The discrete Fourier transform, in plain ops.
//!
//! A short one is a matmul. A long one is Cooley and Tukey's FFT, whose butterflies are such matmuls, or Bluestein's
//! convolution if its length has no small factor. A signal is `[rows, samples, parts]`, with one part or with a real
//! and an imaginary one.

use std::f64::consts::TAU;

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Dim, Expr, Graph, Math, Value, dims};

use super::matmul::matmul;
use crate::call::fixed;

/// Up to this length, one matmul is the quickest. No butterfly is longer than half of it.
const LONGEST_DIRECT: usize = 128;

/// Bluestein's convolution is four times as long, and its angles are counted in sixteenths with an I32.
const LONGEST: usize = 1 << 26;

#[derive(Clone, Copy)]
pub struct Transform {
    pub length: usize,
    pub inverse: bool,
    /// The spectrum is that of a real signal, and has only its first half.
    pub onesided: bool,
}

impl Transform {
    /// `x` is `[.., samples, parts]`.
    pub fn apply(self, graph: &mut Graph, x: Value) -> Result<Value> {
        let Self { length, inverse, onesided } = self;
        let half = length / 2 + 1;
        let (inputs, outputs, result_parts) = match (onesided, inverse) {
            (true, true) => (half, length, 1),
            (true, false) => (length, half, 2),
            _ => (length, length, 2),
        };
        let mut shape = graph.sizes(x);
        let own = shape.split_off(shape.len() - 2);
        let given = fixed(&own[0])?;
        let parts = fixed(&own[1])?;
        ensure!(
            length > 0 && (1..=2).contains(&parts),
            InvalidModel,
            "it cannot transform {own:?} at a length of {length}"
        );
        ensure!(length <= LONGEST, OutOfMemory, "its length of {length} is more than the limit of {LONGEST}");
        let dtype = graph.dtype(x);
        let rows = Dim::product(&shape);
        let mut x = graph.reshape(x, &dims![&rows, given, parts])?;
        if given != length || inputs != length || dtype != dtype.real() {
            // The missing half of a spectrum mirrors the other, and whatever else is missing is zero.
            let [row, sample, part] = &std::array::from_fn(Expr::index);
            let is_mirrored = sample.greater_or_equal(Dim::from(inputs));
            let source = is_mirrored.select(-sample + Dim::from(length), sample);
            let element = x.at([row, &source, part]) * (is_mirrored & part).select(-1, 1);
            x = graph.tabulate(
                dtype.real(),
                &dims![&rows, length, parts],
                source.less(Dim::from(given.min(inputs))).select(element, 0),
            )?;
        }
        let y = transform(graph, x, inverse)?;
        let y = graph.slice(y, 1, 0, outputs)?;
        let y = graph.slice(y, 2, 0, result_parts)?;
        let y = graph.map_to(dtype, if inverse { y / Dim::from(length) } else { y.into() })?;
        graph.reshape(y, &[shape, dims![outputs, result_parts]].concat())
    }
}

/// What the part `from` of a number adds to the part `to` of its product with a root of unity, which is `turn` over
/// `length` of the way round. `turn` is from zero up to `length`.
fn rotation(real: DType, turn: Expr, length: usize, inverse: bool, [from, to]: [Expr; 2]) -> Expr {
    let length = &Dim::from(length);
    // In quarters of that unit, exactly: the imaginary unit is a quarter turn.
    let turn = (turn * if inverse { 4 } else { -4 } + (from - to) * length).modulo(length * 4);
    // Folded into the first quadrant as a sine, so that the zeros of the cosine are exact.
    (((turn - length * 2).abs() - length).cast(real) * Expr::precise(TAU / 4.0) / length).sin()
}

/// The product of complex numbers at `[row, .., part]`, with a table of rotations `[.., from, to]`.
fn rotated(x: impl Fn(Expr) -> Expr, parts: usize, table: Value, at: &[Expr]) -> Expr {
    let (part, place) = (&at[at.len() - 1], &at[1..at.len() - 1]);
    let term = |from: i32| x(from.into()) * table.at([place, &[from.into(), part.clone()]].concat());
    if parts == 1 { term(0) } else { term(0) + term(1) }
}

/// Not divided by its length. It gives both parts.
fn transform(graph: &mut Graph, x: Value, inverse: bool) -> Result<Value> {
    let shape = graph.sizes(x);
    let (rows, length, parts) = (&shape[0], fixed(&shape[1])?, fixed(&shape[2])?);
    let real = graph.dtype(x);
    let [a, b, c, d] = std::array::from_fn(Expr::index);
    if length <= LONGEST_DIRECT {
        let entry = rotation(real, a * c % Dim::from(length), length, inverse, [b, d]);
        let matrix = graph.tabulate(real, &dims![length, parts, length, 2], entry)?;
        let matrix = graph.reshape(matrix, &dims![length * parts, length * 2])?;
        let x = graph.reshape(x, &dims![rows, length * parts])?;
        let y = matmul(graph, x, matrix)?;
        return graph.reshape(y, &dims![rows, length, 2]);
    }
    let Some(first) = (2..=length.isqrt().min(LONGEST_DIRECT / 2)).rfind(|&factor| length.is_multiple_of(factor))
    else {
        return by_convolution(graph, x, inverse);
    };
    let second = length / first;
    let columns = graph.reshape(x, &dims![rows, first, second, parts])?;
    let columns = graph.transpose(columns, &[0, 2, 1, 3])?;
    let columns = graph.reshape(columns, &dims![rows * second, first, parts])?;
    let columns = transform(graph, columns, inverse)?;
    let columns = graph.reshape(columns, &dims![rows, second, first, 2])?;
    let twiddles =
        graph.tabulate(real, &dims![first, second, 2, 2], rotation(real, &a * &b, length, inverse, [c, d]))?;
    let at = &Expr::position(4);
    let turned = rotated(|part| columns.at([&at[0], &at[2], &at[1], &part]), 2, twiddles, at);
    let lines = graph.tabulate(real, &dims![rows, first, second, 2], turned)?;
    let lines = graph.reshape(lines, &dims![rows * first, second, 2])?;
    let lines = transform(graph, lines, inverse)?;
    let lines = graph.reshape(lines, &dims![rows, first, second, 2])?;
    let y = graph.transpose(lines, &[0, 2, 1, 3])?;
    graph.reshape(y, &dims![rows, length, 2])
}

/// Since `2nk = n² + k² - (k - n)²`, the transform is a convolution with a chirp, between two products with it.
fn by_convolution(graph: &mut Graph, x: Value, inverse: bool) -> Result<Value> {
    let shape = graph.sizes(x);
    let (rows, length, parts) = (&shape[0], fixed(&shape[1])?, fixed(&shape[2])?);
    let real = graph.dtype(x);
    let padded = (2 * length - 1).next_power_of_two();
    let at @ [row, sample, part] = &std::array::from_fn(Expr::index);
    let turn = (row.cast(DType::I64) * row % Dim::from(2 * length)).cast(DType::I32);
    let chirp = graph.tabulate(
        real,
        &dims![length, 2, 2],
        rotation(real, turn, 2 * length, inverse, [sample.clone(), part.clone()]),
    )?;
    let by_chirp = |x: Value, parts| rotated(|part| x.at([row, sample, &part]), parts, chirp, at);

    let signal =
        graph.tabulate(real, &dims![rows, padded, 2], sample.less(Dim::from(length)).select(by_chirp(x, parts), 0))?;
    let distance = sample.minimum(-sample + Dim::from(padded));
    let conjugate = distance.less(Dim::from(length)).select(chirp.at([&distance, part, &0.into()]), 0);
    let filter = graph.tabulate(real, &dims![1, padded, 2], conjugate)?;
    let [signal, filter] = [transform(graph, signal, false)?, transform(graph, filter, false)?];
    let own = |part: Expr| signal.at([row, sample, &part]);
    let other = |part: Expr| filter.at([&0.into(), sample, &part]);
    let product = own(0.into()) * other(part.clone()) + own(1.into()) * other(-part + 1) * (part * 2 - 1);
    let product = graph.tabulate(real, &dims![rows, padded, 2], product / Dim::from(padded))?;
    let convolved = transform(graph, product, true)?;
    graph.tabulate(real, &dims![rows, length, 2], by_chirp(convolved, 2))
}
