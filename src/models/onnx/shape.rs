//! Ops that rearrange tensors or compute with their shapes.

use super::call::{Call, Operand, Outputs, axis, one};
use crate::error::{Result, bail, ensure, error};
use crate::format::onnx::{Attribute, ElementType, Tensor};
use crate::graph::{DType, Dim, Op, Value, View};

pub fn constant(call: &mut Call) -> Outputs {
    if let Some(Attribute::Tensor(tensor)) = call.attribute("value") {
        return Ok(vec![Some(Operand::Stored(tensor.clone()))]);
    }
    let (shape, values) = match (call.int("value_int")?, call.ints("value_ints")?) {
        (Some(value), _) => (Vec::new(), vec![value]),
        (_, Some(values)) => (vec![values.len()], values.to_vec()),
        _ => bail!(UnsupportedOp, "only value, value_int and value_ints are supported"),
    };
    one(call.literal(&shape, values.into_iter().map(Dim::int).collect(), DType::I64)?)
}

pub fn identity(call: &mut Call) -> Outputs {
    Ok(vec![Some(call.operand(0)?)])
}

pub fn shape(call: &mut Call) -> Outputs {
    let x = call.value(0)?;
    let sizes = call.graph.shape(x).to_vec();
    let rank = sizes.len() as i64;
    let [start, end] = [call.int("start")?.unwrap_or(0), call.int("end")?.unwrap_or(rank)]
        .map(|bound| if bound < 0 { bound + rank } else { bound }.clamp(0, rank) as usize);
    let sizes = sizes.get(start..end).unwrap_or_default();
    one(call.literal(&[sizes.len()], sizes.to_vec(), DType::I64)?)
}

pub fn reshape(call: &mut Call) -> Outputs {
    let (operand, target) = (call.operand(0)?, call.dims(1)?);
    call.only("allowzero", 0)?;
    match operand {
        // Packed codes are no value of the IR: only the op that reads them knows their format.
        Operand::Stored(tensor) if tensor.element == ElementType::UINT8 => {
            let from: Vec<_> = tensor.shape.iter().map(|&size| Dim::int(size as i64)).collect();
            let shape = resolve_shape(&from, target)?
                .iter()
                .map(|size| size.as_int().map(i64::cast_unsigned))
                .collect::<Option<_>>();
            let shape = shape.ok_or_else(|| error!(UnsupportedOp, "a quantized weight needs a fixed shape"))?;
            Ok(vec![Some(Operand::Stored(Tensor { shape, ..tensor }))])
        }
        operand => {
            let x = call.value_of(operand)?;
            one(call.graph.view(x, View::Reshape(resolve_shape(call.graph.shape(x), target)?))?)
        }
    }
}

/// A 0 copies the input's size, and a -1 takes what is left.
fn resolve_shape(from: &[Dim], mut target: Vec<Dim>) -> Result<Vec<Dim>> {
    target.iter_mut().zip(from).filter(|(size, _)| size.is(0)).for_each(|(size, own)| *size = own.clone());
    let rest = Dim::product(from).checked_div(&Dim::product(target.iter().filter(|size| !size.is(-1))));
    if let (Some(open), Some(rest)) = (target.iter_mut().find(|size| size.is(-1)), rest) {
        *open = rest;
    }
    ensure!(Dim::product(&target) == Dim::product(from), InvalidModel, "cannot reshape {from:?} to {target:?}");
    Ok(target)
}

pub fn squeeze(call: &mut Call) -> Outputs {
    let x = call.value(0)?;
    let shape = call.graph.shape(x).to_vec();
    let axes = call.list(1, "axes")?.map(|axes| resolve_axes(&axes, shape.len())).transpose()?;
    let dropped = |index: usize| axes.as_ref().map_or(shape[index].is(1), |axes| axes.contains(&index));
    let kept = (0..shape.len()).filter(|&index| !dropped(index)).map(|index| shape[index].clone());
    one(call.graph.view(x, View::Reshape(kept.collect()))?)
}

pub fn unsqueeze(call: &mut Call) -> Outputs {
    let (x, axes) = (call.value(0)?, call.list(1, "axes")?.unwrap_or_default());
    let mut sizes = call.graph.shape(x).iter().cloned();
    let rank = sizes.len() + axes.len();
    let axes = resolve_axes(&axes, rank)?;
    let shape =
        (0..rank).filter_map(|index| if axes.contains(&index) { Some(Dim::int(1)) } else { sizes.next() }).collect();
    one(call.graph.view(x, View::Reshape(shape))?)
}

fn resolve_axes(axes: &[Dim], rank: usize) -> Result<Vec<usize>> {
    axes.iter().map(|index| axis(index, rank)).collect()
}

pub fn transpose(call: &mut Call) -> Outputs {
    let x = call.value(0)?;
    let rank = call.graph.shape(x).len();
    let order = match call.ints("perm")? {
        Some(order) => order.iter().map(|&index| axis(Dim::int(index), rank)).collect::<Result<_>>()?,
        None => (0..rank).rev().collect(),
    };
    one(call.graph.view(x, View::Transpose(order))?)
}

pub fn concat(call: &mut Call) -> Outputs {
    let mut parts = vec![call.value(0)?];
    for input in 1..call.input_count() {
        parts.push(call.value(input)?);
    }
    let axis = axis(Dim::int(call.int("axis")?.unwrap_or(0)), call.graph.shape(parts[0]).len())?;
    one(call.graph.add(Op::Concat { axis }, &parts)?)
}

pub fn slice(call: &mut Call) -> Outputs {
    let mut x = call.value(0)?;
    let (starts, ends) = (call.list(1, "starts")?.unwrap_or_default(), call.list(2, "ends")?.unwrap_or_default());
    let axes = call.list(3, "axes")?.unwrap_or_else(|| (0..starts.len()).map(Dim::from).collect());
    ensure!(
        starts.len() == ends.len() && starts.len() == axes.len(),
        InvalidModel,
        "its starts, ends and axes differ in length"
    );
    ensure!(
        !call.has(4) || call.dims(4)?.iter().all(|step| step.is(1)),
        UnsupportedOp,
        "steps other than 1 are not supported"
    );
    for ((start, end), axis) in starts.iter().zip(&ends).zip(resolve_axes(&axes, call.graph.shape(x).len())?) {
        let size = &call.graph.shape(x)[axis];
        let (start, end) = (clamp(start, size)?, clamp(end, size)?);
        let length = if end.at_most(&start) { Dim::ZERO } else { end - &start };
        x = call.graph.slice(x, axis, start, length)?;
    }
    one(x)
}

/// A bound of a slice as a position from 0 to `size`.
fn clamp(bound: &Dim, size: &Dim) -> Result<Dim> {
    // Exports write the extremes of an integer type for "all the way".
    let position = match bound.as_int() {
        Some(bound) if bound >= i32::MAX.into() => size.clone(),
        Some(bound) if bound <= (-i32::MAX).into() => Dim::ZERO,
        _ if bound.at_most(&Dim::int(-1)) => size + bound,
        _ => bound.clone(),
    };
    match position {
        position if size.at_most(&position) => Ok(size.clone()),
        position if position.at_most(&Dim::ZERO) => Ok(Dim::ZERO),
        position if Dim::ZERO.at_most(&position) && position.at_most(size) => Ok(position),
        _ => Err(error!(UnsupportedOp, "whether the bound {bound:?} lies within {size:?} depends on the step")),
    }
}

pub fn gather(call: &mut Call) -> Outputs {
    let (data, indices) = (call.value(0)?, call.value(1)?);
    let axis = axis(Dim::int(call.int("axis")?.unwrap_or(0)), call.graph.shape(data).len())?;
    match call.graph.literal(indices).map(|known| known.iter().cloned().collect::<Vec<_>>()) {
        Some(known) => one(gather_known(call, data, axis, &known, call.graph.shape(indices).to_vec())?),
        None if axis == 0 => one(call.graph.add(Op::Gather, &[data, indices])?),
        None => bail!(UnsupportedOp, "computed indices are supported on axis 0 only"),
    }
}

fn gather_known(call: &mut Call, data: Value, axis: usize, indices: &[Dim], index_shape: Vec<Dim>) -> Result<Value> {
    let mut shape = call.graph.shape(data).to_vec();
    let from_start = |index: &Dim| if index.at_most(&Dim::int(-1)) { index + &shape[axis] } else { index.clone() };
    let slices =
        indices.iter().map(|index| call.graph.slice(data, axis, from_start(index), 1)).collect::<Result<Vec<_>>>()?;
    let joined = call.graph.add(Op::Concat { axis }, &slices)?;
    shape.splice(axis..=axis, index_shape);
    call.graph.view(joined, View::Reshape(shape))
}
