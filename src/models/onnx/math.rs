//! Arithmetic and normalization.

use super::call::{Call, Operand, Outputs, axis, dtype, one};
use crate::error::{bail, ensure, error};
use crate::format::onnx::ElementType;
use crate::graph::{Binary, DType, Dim, Expr, Op, Unary, View};

pub fn add(call: &mut Call) -> Outputs {
    binary(call, Binary::Add)
}

pub fn sub(call: &mut Call) -> Outputs {
    binary(call, Binary::Sub)
}

pub fn mul(call: &mut Call) -> Outputs {
    binary(call, Binary::Mul)
}

fn binary(call: &mut Call, op: Binary) -> Outputs {
    let (a, b) = (call.value(0)?, call.value(1)?);
    let result = call.graph.binary(op, a, b)?;
    let computable = call.graph.ty(result).dtype.is_float() || call.graph.literal(result).is_some();
    ensure!(computable, UnsupportedOp, "integer arithmetic is supported on shapes only");
    one(result)
}

pub fn sigmoid(call: &mut Call) -> Outputs {
    let x = call.value(0)?;
    one(call.graph.unary(Unary::Sigmoid, x)?)
}

pub fn cast(call: &mut Call) -> Outputs {
    let (x, to) = (call.value(0)?, dtype(ElementType(call.size("to")? as u64))?);
    // It concerns 8-bit floats only.
    call.attribute("saturate");
    let from = call.graph.ty(x).dtype;
    ensure!(from.is_float() == to.is_float(), UnsupportedOp, "a cast from {from:?} to {to:?} is not supported");
    let expr = match to {
        DType::F16 if from != to => Expr::unary(Unary::RoundToF16),
        DType::BF16 if from != to => Expr::unary(Unary::RoundToBF16),
        _ => Expr::Arg(0),
    };
    one(call.graph.add(Op::Map { expr, dtype: to }, &[x])?)
}

/// Of one repeated integer, which is how exports count the tokens in their attention mask.
pub fn reduce_sum(call: &mut Call) -> Outputs {
    let x = call.value(0)?;
    let (axes, keep) = (call.list(1, "axes")?.unwrap_or_default(), call.int("keepdims")? != Some(0));
    call.only("noop_with_empty_axes", 0)?;
    let ty = call.graph.ty(x).clone();
    let source = if let Op::View(View::Expand(_)) = call.graph.op(x) { call.graph.inputs(x)[0] } else { x };
    let Some([element]) = call.graph.literal(source).and_then(|values| values.as_slice()) else {
        bail!(UnsupportedOp, "it is supported on the attention mask only, not on {ty:?}");
    };
    let axes = axes.iter().map(|index| axis(index, ty.shape.len())).collect::<Result<Vec<_>, _>>()?;
    let (mut sum, mut shape) = (element.clone(), Vec::new());
    for (index, size) in ty.shape.iter().enumerate() {
        if axes.is_empty() || axes.contains(&index) {
            sum = sum * size;
            shape.extend(keep.then(|| Dim::int(1)));
        } else {
            shape.push(size.clone());
        }
    }
    let sum = call.literal(&[], vec![sum], ty.dtype)?;
    one(call.graph.view(sum, View::Expand(shape))?)
}

pub fn norm(call: &mut Call) -> Outputs {
    let (x, gain) = (call.value(0)?, call.value(1)?);
    let rank = call.graph.shape(x).len();
    if axis(Dim::int(call.int("axis")?.unwrap_or(-1)), rank)? + 1 != rank {
        return Err(error!(UnsupportedOp, "only the last axis can be normalized"));
    }
    // We always accumulate in f32.
    call.attribute("stash_type");
    let epsilon = call.float("epsilon")?.unwrap_or(1e-5);
    one(call.graph.norm(x, gain, epsilon)?)
}

pub fn skip_norm(call: &mut Call) -> Outputs {
    let (mut x, skip, gain) = (call.value(0)?, call.value(1)?, call.value(2)?);
    if call.has(3) {
        let bias = call.value(3)?;
        x = call.graph.binary(Binary::Add, x, bias)?;
    }
    let (sum, epsilon) = (call.graph.binary(Binary::Add, x, skip)?, call.float("epsilon")?.unwrap_or(1e-12));
    let normed = call.graph.norm(sum, gain, epsilon)?;
    Ok(vec![Some(Operand::Value(normed)), None, None, Some(Operand::Value(sum))])
}
