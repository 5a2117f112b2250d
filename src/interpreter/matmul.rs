//! Matmuls of ordinary tensors, and convolutions as matmuls with a matrix of patches.

use std::num::Wrapping;

use bytemuck::Pod;
use lanecast_base::{Result, parts};
use lanecast_ir::{Bindings, Conv, DType, Scalar};
use ndarray::{Array2, Array3, ArrayD, ArrayViewD, Axis, CowArray, Ix5, LinalgScalar};

use super::Array;

/// The matrix of patches is made this much at a time.
const MAX_PATCH_ELEMENTS: usize = 1 << 20;

pub fn batch_matmul(dtype: DType, args: &[Array], shape: &[usize]) -> Option<Array> {
    let [batch @ .., rows, cols] = shape else { return None };
    let depth = *args.first()?.shape().last()?;
    let sizes = [*rows, depth, *cols];
    match args {
        [Array::Floats(a), Array::Floats(b)] => {
            let batch = batch.iter().product::<usize>();
            let a = a.to_shape((batch, *rows, depth)).ok()?;
            let b = b.to_shape((batch, depth, *cols)).ok()?;
            let products = a.outer_iter().zip(b.outer_iter()).flat_map(|(a, b)| a.dot(&b));
            ArrayD::<f32>::from_shape_vec(shape, products.collect()).ok().map(Array::from)
        }
        [Array::Ints(a), Array::Ints(b)] => {
            let y = plain_matmul::<Wrapping<i64>>(a.as_slice()?, b.as_slice()?, sizes, shape);
            ArrayD::from_shape_vec(shape, y.into_iter().map(|sum| dtype.wrap(sum.0)).collect()).ok().map(Array::from)
        }
        [Array::Doubles(a), Array::Doubles(b)] => {
            let y = plain_matmul::<f64>(a.as_slice()?, b.as_slice()?, sizes, shape);
            Array::collect(dtype, shape, y.into_iter().map(Scalar::of_double))
        }
        _ => None,
    }
}

/// Of the bits of `T`s. Not ndarray's, which would add its kernels for each type to every download.
fn plain_matmul<T: LinalgScalar + Pod>(
    a: &[i64],
    b: &[i64],
    [rows, depth, cols]: [usize; 3],
    shape: &[usize],
) -> Vec<T> {
    let a: &[T] = bytemuck::cast_slice(a);
    let b: &[T] = bytemuck::cast_slice(b);
    let mut y = vec![T::zero(); shape.iter().product()];
    for (row, sums) in y.chunks_mut(cols.max(1)).enumerate() {
        for k in 0..depth {
            let factor = a[row * depth + k];
            let terms = &b[(row / rows * depth + k) * cols..];
            sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = *sum + factor * term);
        }
    }
    y
}

pub type Convolve = fn(&Conv, Bindings, DType, &[Array], &[usize]) -> Option<Array>;

pub async fn convolution_part() -> Result<Convolve> {
    parts::convolution(async || Ok(convolution as Convolve)).await
}

/// Integers wrap at the width of `dtype`.
fn convolution(attrs: &Conv, at: Bindings, dtype: DType, args: &[Array], shape: &[usize]) -> Option<Array> {
    if dtype.is_float() {
        let args: Vec<_> = args.iter().flat_map(Array::floats).map(|arg| arg.view()).collect();
        return convolve(attrs, at, &args, shape).map(Array::from);
    }
    let args: Vec<_> = args.iter().flat_map(Array::ints).map(|arg| arg.mapv(Wrapping)).collect();
    let sums = convolve(attrs, at, &args.iter().map(|arg| arg.view()).collect::<Vec<_>>(), shape)?;
    Some(sums.mapv(|sum| dtype.wrap(sum.0)).into())
}

fn convolve<T: LinalgScalar>(attrs: &Conv, at: Bindings, args: &[ArrayViewD<T>], shape: &[usize]) -> Option<ArrayD<T>> {
    let [x, weight] = [0, 1].map(|input| args[input].view().into_dimensionality::<Ix5>().ok());
    let x = x?;
    let weight = weight?;
    let outputs = shape[1] / attrs.groups;
    let inputs = weight.dim().1;
    let taps = &weight.shape()[2..];
    let depth = inputs * taps.iter().product::<usize>();
    let positions = shape[2..].iter().product::<usize>();
    let padding = attrs.padding.each_ref().map(|padding| padding.at(at));
    // The input that a tap of an output meets on an axis.
    let source = |axis: usize, tap: usize, output: usize| {
        let stride = attrs.strides[axis] as i64;
        let reach = tap as i64 * attrs.dilations[axis] as i64 - padding[axis];
        let input = match attrs.transposed {
            true => Some(output as i64 - reach).filter(|distance| distance % stride == 0)? / stride,
            false => output as i64 * stride + reach,
        };
        usize::try_from(input).ok().filter(|&input| input < args[0].shape()[2 + axis])
    };
    let (_, channels, planes, rows, cols) = x.dim();
    let x = x.as_standard_layout();
    let x = x.as_slice()?;
    let volume = planes * rows * cols;
    let weight = weight.to_shape((shape[1], inputs, taps.iter().product::<usize>())).ok()?;
    let mut y = Array3::zeros((shape[0], shape[1], positions));
    // Of a transposed one, the outputs a stride apart meet the same few taps.
    let phases = if attrs.transposed { attrs.strides[2].min(shape[4]) } else { 1 };
    for phase in 0..phases {
        let starts = (0..shape[2] * shape[3]).map(|row| row * shape[4]);
        let all: Vec<_> = starts.flat_map(|start| (start + phase..start + shape[4]).step_by(phases)).collect();
        for chunk in all.chunks((MAX_PATCH_ELEMENTS / depth.max(1) * phases).max(1)) {
            let meets = |(d, h, w): (usize, usize, usize)| -> Vec<_> {
                let offset = |at: usize| {
                    let plane = at / shape[4] / shape[3];
                    let row = at / shape[4] % shape[3];
                    Some((source(0, d, plane)? * rows + source(1, h, row)?) * cols + source(2, w, at % shape[4])?)
                };
                chunk.iter().map(|&at| offset(at).unwrap_or(volume)).collect()
            };
            let sources = ndarray::indices((taps[0], taps[1], taps[2])).into_iter().map(meets).enumerate();
            let is_live = |offsets: &[usize]| phases == 1 || offsets.iter().any(|&offset| offset < volume);
            let (live, sources): (Vec<_>, Vec<_>) = sources.filter(|(_, offsets)| is_live(offsets)).unzip();
            let sources = sources.concat();
            let depth = inputs * live.len();
            let filters =
                if phases == 1 { weight.view().into() } else { CowArray::from(weight.select(Axis(2), &live)) };
            let filters = filters.to_shape((shape[1], depth)).ok()?;
            for (image, group) in ndarray::indices((shape[0], attrs.groups)) {
                let mut patches = Vec::with_capacity(depth * chunk.len());
                for channel in group * inputs..(group + 1) * inputs {
                    let own = &x[(image * channels + channel) * volume..][..volume];
                    patches.extend(sources.iter().map(|&offset| own.get(offset).copied().unwrap_or(T::zero())));
                }
                let patches = Array2::from_shape_vec((depth, chunk.len()), patches).ok()?;
                let first = group * outputs;
                let sums = filters.slice_axis(Axis(0), (first..first + outputs).into()).dot(&patches);
                for (output, sums) in (first..).zip(sums.outer_iter()) {
                    let row = &mut y.as_slice_mut()?[(image * shape[1] + output) * positions..];
                    chunk.iter().zip(sums).for_each(|(&at, &sum)| row[at] = sum);
                }
            }
        }
    }
    if let Some(bias) = args.get(2) {
        y = y + bias.to_shape((shape[1], 1)).ok()?;
    }
    y.into_shape_with_order(shape).ok()
}
