//! Products of ordinary tensors, and convolutions as products with a matrix of patches.

use std::num::Wrapping;

use ndarray::{Array2, Array3, ArrayD, ArrayViewD, Axis, Ix5, LinalgScalar, s};

use super::Array;
use crate::graph::{Bindings, Conv, DType};

/// The matrix of patches is made this much at a time.
const MOST_PATCH_ELEMENTS: usize = 1 << 20;

type Product<'a, T> = &'a dyn Fn(&[ArrayViewD<T>]) -> Option<ArrayD<T>>;

/// Integers wrap at the width of `dtype`.
fn by_type(dtype: DType, args: &[Array], on_floats: Product<f32>, on_ints: Product<Wrapping<i64>>) -> Option<Array> {
    if dtype.is_float() {
        return on_floats(&args.iter().flat_map(Array::floats).map(|arg| arg.view()).collect::<Vec<_>>())
            .map(Array::from);
    }
    let args: Vec<_> = args.iter().flat_map(Array::ints).map(|arg| arg.mapv(Wrapping)).collect();
    let product = on_ints(&args.iter().map(|arg| arg.view()).collect::<Vec<_>>())?;
    Some(product.mapv(|sum| dtype.wrap(sum.0)).into())
}

pub fn batch_product(dtype: DType, args: &[Array], shape: &[usize]) -> Option<Array> {
    fn multiply<T: LinalgScalar>(args: &[ArrayViewD<T>], shape: &[usize]) -> Option<ArrayD<T>> {
        let ([a, b], [batch @ .., rows, cols]) = (args, shape) else { return None };
        let (batch, depth) = (batch.iter().product::<usize>(), *a.shape().last()?);
        let (a, b) = (a.to_shape((batch, *rows, depth)).ok()?, b.to_shape((batch, depth, *cols)).ok()?);
        let products = a.outer_iter().zip(b.outer_iter()).flat_map(|(a, b)| a.dot(&b));
        ArrayD::from_shape_vec(shape, products.collect()).ok()
    }
    by_type(dtype, args, &|args| multiply(args, shape), &|args| multiply(args, shape))
}

pub fn convolution(form: &Conv, at: Bindings, dtype: DType, args: &[Array], shape: &[usize]) -> Option<Array> {
    by_type(dtype, args, &|args| convolve(form, at, args, shape), &|args| convolve(form, at, args, shape))
}

fn convolve<T: LinalgScalar>(form: &Conv, at: Bindings, args: &[ArrayViewD<T>], shape: &[usize]) -> Option<ArrayD<T>> {
    let [x, weight] = [0, 1].map(|input| args[input].view().into_dimensionality::<Ix5>().ok());
    let (x, weight) = (x?, weight?);
    let (outputs, inputs, taps) = (shape[1] / form.groups, weight.dim().1, &weight.shape()[2..]);
    let (depth, positions) = (inputs * taps.iter().product::<usize>(), shape[2..].iter().product::<usize>());
    let padding = form.padding.each_ref().map(|padding| padding.at(at));
    // The input that a tap of an output meets on an axis.
    let source = |axis: usize, tap: usize, output: usize| {
        let (stride, reach) = (form.strides[axis] as i64, tap as i64 * form.dilations[axis] as i64 - padding[axis]);
        let input = match form.transposed {
            true => Some(output as i64 - reach).filter(|distance| distance % stride == 0)? / stride,
            false => output as i64 * stride + reach,
        };
        usize::try_from(input).ok().filter(|&input| input < x.shape()[2 + axis])
    };
    let mut y = Array3::zeros((shape[0], shape[1], positions));
    let chunk = (MOST_PATCH_ELEMENTS / depth.max(1)).max(1);
    for first in (0..positions).step_by(chunk) {
        let cols = first..positions.min(first + chunk);
        let meets = |(d, h, w): (usize, usize, usize)| {
            cols.clone().map(move |col| {
                let (plane, row) = (col / shape[4] / shape[3], col / shape[4] % shape[3]);
                Some((source(0, d, plane)?, source(1, h, row)?, source(2, w, col % shape[4])?))
            })
        };
        let sources: Vec<_> = ndarray::indices((taps[0], taps[1], taps[2])).into_iter().flat_map(meets).collect();
        for (image, group) in ndarray::indices((shape[0], form.groups)) {
            let patches = (group * inputs..(group + 1) * inputs).flat_map(|channel| {
                sources.iter().map(move |at| at.map_or(T::zero(), |(d, h, w)| x[[image, channel, d, h, w]]))
            });
            let patches = Array2::from_shape_vec((depth, cols.len()), patches.collect()).ok()?;
            let own = group * outputs..(group + 1) * outputs;
            let filters = weight.slice_axis(Axis(0), own.clone().into());
            y.slice_mut(s![image, own, cols.clone()]).assign(&filters.to_shape((outputs, depth)).ok()?.dot(&patches));
        }
    }
    if let Some(bias) = args.get(2) {
        y = y + bias.to_shape((shape[1], 1)).ok()?;
    }
    y.into_shape_with_order(shape).ok()
}
