//! Products of ordinary tensors, and convolutions as products with a matrix of patches.

use std::num::Wrapping;

use ndarray::{Array2, ArrayD, ArrayViewD, Axis, Ix5, LinalgScalar, s};

use super::Array;
use crate::graph::{Bindings, Conv, DType};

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
    // For each axis and tap, the input that each output meets.
    let sources = [0, 1, 2].map(|axis| {
        let (stride, padding) = (form.strides[axis] as i64, form.padding[axis].at(at));
        Array2::from_shape_fn((taps[axis], shape[2 + axis]), |(tap, output)| {
            let (reach, output) = (tap as i64 * form.dilations[axis] as i64 - padding, output as i64);
            let input = match form.transposed {
                true => ((output - reach) % stride == 0).then_some((output - reach) / stride)?,
                false => output * stride + reach,
            };
            usize::try_from(input).ok().filter(|&input| input < x.shape()[2 + axis])
        })
    });
    let mut y = Vec::with_capacity(shape.iter().product());
    for (image, group) in ndarray::indices((shape[0], form.groups)) {
        let patch_shape = (inputs, taps[0], taps[1], taps[2]);
        let mut patches = Vec::new();
        for (input, d, h, w) in ndarray::indices(patch_shape) {
            let channel = x.slice(s![image, group * inputs + input, .., .., ..]);
            for (&d, &h) in
                sources[0].row(d).into_iter().flat_map(|d| sources[1].row(h).into_iter().map(move |h| (d, h)))
            {
                let element = |w: &Option<usize>| Some(channel[[d?, h?, (*w)?]]);
                patches.extend(sources[2].row(w).iter().map(|w| element(w).unwrap_or(T::zero())));
            }
        }
        let depth = inputs * taps.iter().product::<usize>();
        let patches = Array2::from_shape_vec((depth, shape[2..].iter().product()), patches).ok()?;
        let own = weight.slice_axis(Axis(0), (group * outputs..(group + 1) * outputs).into());
        for (output, sums) in own.to_shape((outputs, depth)).ok()?.dot(&patches).rows().into_iter().enumerate() {
            let bias = args.get(2).map_or(T::zero(), |bias| bias[group * outputs + output]);
            y.extend(sums.iter().map(|&sum| sum + bias));
        }
    }
    ArrayD::from_shape_vec(shape, y).ok()
}
