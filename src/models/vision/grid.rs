//! Blocks for a model with fixed tiles, whose patches `[batch, side * side, width]` are a square that the graph knows.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Dim, Expr, Reducer, dims};
use lanecast_nn::{Convolution, Scope, Value, numbers, reduce};

use super::positions::Interpolation;

pub fn side(x: Value) -> usize {
    x.size(1).fixed().unwrap_or(0).isqrt()
}

pub fn convolve(weights: &Scope, convolution: Convolution, x: Value) -> Result<Value> {
    let planes = x.transpose(&[0, 2, 1])?.unflatten(&[side(x); 2])?;
    let y = convolution.apply(weights, planes)?;
    y.reshape(&dims![y.size(0), y.size(1), y.width().pow(2)])?.transpose(&[0, 2, 1])
}

/// The mean of each square with `step` on a side. What is left over at the edges is dropped.
pub fn pool(x: Value, step: usize) -> Result<Value> {
    let pooled = side(x) / step;
    ensure!(pooled > 0, InvalidModel, "the vision encoder cannot pool a grid of {} by {step}", side(x));
    let shape = dims![x.size(0), pooled * pooled, x.width()];
    let over = dims![step, step];
    let [side, pooled, step] = [side(x), pooled, step].map(|size| size as i32);
    let [tile, cell, col, down, across] = &std::array::from_fn(Expr::index);
    let patch = (cell / pooled * step + down) * side + cell % pooled * step + across;
    reduce(Reducer::Mean, &shape, &over, x.at([tile, &patch, col]))
}

/// A square table `[entries, width]`, with another `side`.
pub fn resized_square(table: Value, side: usize, interpolation: Interpolation) -> Result<Value> {
    let width = table.width();
    let own = table.size(0).fixed().unwrap_or(0).isqrt();
    let lines = resized(table.reshape(&dims![own, own, width])?, 0, side, interpolation)?;
    resized(lines, 1, side, interpolation)?.reshape(&dims![side * side, width])
}

/// A table with another `length` on one axis.
pub fn resized(table: Value, axis: usize, length: usize, interpolation: Interpolation) -> Result<Value> {
    let own = table.size(axis).fixed().unwrap_or(0);
    if own == length {
        return Ok(table);
    }
    ensure!((1..=1 << 10).contains(&own), InvalidModel, "a table of {own} positions cannot be resized");
    let mut shares = vec![0.0; length * own];
    for place in 0..length {
        interpolation.entries(own, length, place).for_each(|(entry, share)| shares[place * own + entry] += share);
    }
    let shares = numbers(DType::F32, &[length, own], shares.into_iter().map(Into::into).collect())?;
    let mut shape = table.shape();
    shape[axis] = length.into();
    let mut at = Expr::position(shape.len());
    let entry = Expr::index(shape.len());
    let place = std::mem::replace(&mut at[axis], entry.clone());
    reduce(Reducer::Sum, &shape, &[Dim::from(own)], table.at(at) * shares.at([place, entry]))
}
