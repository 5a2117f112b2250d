//! The kernels that give each row a workgroup. Tensors are `[rows, width]`.

use super::builder::Kernel;
use super::{Dispatch, Epilogue, Target, Tensor, wgsl};
use crate::error::Result;
use crate::graph::{DType, Norm, NormKind, Reducer};

const PLAIN: &str = "fn element(row: u32, col: u32) -> f32 { return x(row, col); }
fn keep(row: u32, col: u32, value: f32) {}";

const WITH_RESIDUAL: &str = "fn element(row: u32, col: u32) -> f32 { return x(row, col) + skip(row, col); }
fn keep(row: u32, col: u32, value: f32) { set_stream(row, col, value); }";

/// `affine` is a gain and a bias, or the first, or neither. `residual` is what to add to `x`, and where the sum goes.
pub fn norm(
    target: &Target,
    form: Norm,
    [x, y]: [&Tensor; 2],
    affine: &[Tensor],
    residual: Option<[&Tensor; 2]>,
    epilogue: Option<&Epilogue>,
) -> Dispatch {
    let mut kernel = row_kernel(target, if residual.is_some() { "add_norm" } else { "norm" }, wgsl!("norm"), x)
        .result(y, epilogue)
        .reductions(target)
        .constant("CENTERED", form.kind == NormKind::Layer)
        .constant("SUMMED", form.kind == NormKind::L2)
        .constant("EPSILON", form.epsilon.0);
    let mut result = String::from("value");
    for (tensor, (name, operator)) in affine.iter().zip([("gain", '*'), ("bias", '+')]) {
        kernel = kernel.read(name, tensor);
        result += &format!(" {operator} {name}(col)");
    }
    let kernel = match residual {
        Some([skip, sum]) => kernel.read("skip", skip).write("stream", sum).code(WITH_RESIDUAL),
        None => kernel.code(PLAIN),
    };
    launch(kernel.code(&format!("fn affine(col: u32, value: f32) -> f32 {{ return {result}; }}")), x)
}

pub fn softmax(target: &Target, log: bool, x: &Tensor, y: &Tensor) -> Dispatch {
    let kernel =
        row_kernel(target, "softmax", wgsl!("softmax"), x).write("y", y).reductions(target).constant("LOG", log);
    launch(kernel.library(wgsl!("lib/scalar")).library(wgsl!("lib/math")), x)
}

pub fn cumulate(target: &Target, reducer: Reducer, dtype: DType, x: &Tensor, y: &Tensor) -> Result<Dispatch> {
    Ok(launch(row_kernel(target, "cumulate", wgsl!("cumulate"), x).write("y", y).reducer(reducer, dtype)?, x))
}

fn row_kernel(target: &Target, name: &str, body: &str, x: &Tensor) -> Kernel {
    let threads = match x.shape[1].at(target.bounds) {
        ..=256 => 32,
        257..=2048 => 128,
        _ => 256,
    };
    Kernel::new(name, threads, body).parameter("width", &x.shape[1]).read("x", x)
}

fn launch(kernel: Kernel, x: &Tensor) -> Dispatch {
    kernel.launch([(&x.shape[0]).into(), 1.into(), 1.into()])
}
