//! The output types of each op, and the check that its inputs suit it.

use super::{DType, Dim, Graph, Op, Sampling, TOKEN_AXIS, Type, Value, View, dims};
use crate::error::{Result, bail, ensure, error};

const MAX_RANK: usize = 8;

pub fn outputs(graph: &Graph, op: &Op, inputs: &[Value]) -> Result<Vec<Type>> {
    let types: Vec<&Type> = inputs.iter().map(|&input| graph.ty(input)).collect();
    let is_state = |input: usize| matches!(graph.op(inputs[input]), Op::State { .. });
    let outputs = match (op, &types[..]) {
        (Op::Input { ty, .. } | Op::State { ty, .. } | Op::Constant { ty, .. }, []) => vec![ty.clone()],
        (Op::Literal { values, dtype }, []) => {
            vec![Type { dtype: *dtype, shape: values.shape().iter().map(|&size| size.into()).collect() }]
        }
        (Op::Map { dtype, .. }, [_, ..]) => vec![Type { dtype: *dtype, shape: broadcast(&types)? }],
        (Op::View(view), [x]) => vec![x.with(viewed(&x.shape, view)?)],
        (Op::Concat { axis }, [_, ..]) => vec![concat(&types, *axis)?],
        (Op::Gather, [table, indices]) => {
            let [_, cols] = matrix(graph, inputs[0])?;
            ensure!(!indices.dtype.is_float(), InvalidModel, "indices must be integers, not {indices:?}");
            vec![table.with([&indices.shape[..], &[cols.into()]].concat())]
        }
        (Op::MatMul { gated }, [x, weight]) => {
            let [rows, cols] = matrix(graph, inputs[1])?;
            ensure!(x.width() == Some(cols), InvalidModel, "cannot multiply {x:?} by the transpose of {weight:?}");
            ensure!(!gated || rows % 2 == 0, Internal, "a gated product has an odd number of rows");
            let outputs = if *gated { rows / 2 } else { rows };
            vec![x.with([&x.shape[..x.shape.len() - 1], &[outputs.into()]].concat())]
        }
        (Op::Norm { epsilon }, [x, gain]) => vec![norm(x, gain, epsilon.0)?],
        (Op::AddNorm { epsilon }, [a, b, gain]) if a == b => vec![norm(a, gain, epsilon.0)?; 2],
        (Op::Rope { .. }, [x, cos, sin]) => vec![rope(x, cos, sin)?],
        (Op::Append, [state, x]) if is_state(0) => vec![concat(&[state, x], TOKEN_AXIS)?],
        (Op::RopeAppend { .. }, [q, k, v, cos, sin, keys, values]) if is_state(5) && is_state(6) && k == v => {
            let rotated = rope(k, cos, sin)?;
            vec![rope(q, cos, sin)?, concat(&[keys, &rotated], TOKEN_AXIS)?, concat(&[values, v], TOKEN_AXIS)?]
        }
        (Op::Attention { scale, .. }, [q, k, v]) => vec![attention(q, k, v, scale.0)?],
        (Op::Sample { .. }, [logits, settings, _]) if matches!(graph.op(inputs[2]), Op::Input { .. }) => {
            let one_row = logits.width().is_some_and(|width| Dim::product(&logits.shape) == width.into());
            ensure!(one_row && settings.shape == dims![Sampling::LENGTH], Internal, "cannot sample from {logits:?}");
            vec![Type { dtype: DType::I32, shape: dims![1] }]
        }
        _ => bail!(InvalidModel, "{op:?} does not take {types:?}"),
    };
    ensure!(outputs.iter().all(|ty| ty.shape.len() <= MAX_RANK), UnsupportedOp, "{outputs:?} has over {MAX_RANK} axes");
    Ok(outputs)
}

impl Type {
    fn with(&self, shape: Vec<Dim>) -> Self {
        Self { dtype: self.dtype, shape }
    }

    /// The size of the last axis, if it is fixed and not empty.
    pub fn width(&self) -> Option<usize> {
        self.shape.last()?.fixed().filter(|&width| width > 0)
    }
}

fn matrix(graph: &Graph, value: Value) -> Result<[usize; 2]> {
    match graph.op(value) {
        Op::Constant { weight, ty } if ty.shape.len() == 2 => Ok([weight.rows, weight.cols]),
        _ => Err(error!(UnsupportedOp, "its weight must be a constant matrix, not {:?}", graph.ty(value))),
    }
}

fn broadcast(types: &[&Type]) -> Result<Vec<Dim>> {
    let mut shape = vec![Dim::int(1); types.iter().map(|ty| ty.shape.len()).max().unwrap_or(0)];
    for ty in types {
        for (size, own) in shape.iter_mut().rev().zip(ty.shape.iter().rev()) {
            if size.is(1) {
                *size = own.clone();
            }
            ensure!(own.is(1) || own == size, InvalidModel, "{types:?} do not broadcast together");
        }
    }
    Ok(shape)
}

fn viewed(shape: &[Dim], view: &View) -> Result<Vec<Dim>> {
    let is_size = |size: &Dim| Dim::ZERO.at_most(size);
    let result = match view {
        View::Reshape(to) => (to.iter().all(is_size) && Dim::product(to) == Dim::product(shape)).then(|| to.clone()),
        View::Transpose(order) => (order.len() == shape.len() && (0..shape.len()).all(|axis| order.contains(&axis)))
            .then(|| order.iter().map(|&axis| shape[axis].clone()).collect()),
        View::Slice { axis, start, length } => {
            // A table indexed by position is in bounds because of `Graph::positions`.
            let within = |size: &Dim| {
                (start + length).at_most(size) || (size.fixed().is_some() && start + length == Dim::total())
            };
            (is_size(start) && is_size(length) && shape.get(*axis).is_some_and(within)).then(|| {
                let mut shape = shape.to_vec();
                shape[*axis] = length.clone();
                shape
            })
        }
        View::Expand(to) => {
            let fits = shape.iter().rev().zip(to.iter().rev()).all(|(from, to)| from.is(1) || from == to);
            (fits && shape.len() <= to.len()).then(|| to.clone())
        }
    };
    result.ok_or_else(|| error!(InvalidModel, "cannot apply {view:?} to {shape:?}"))
}

fn concat(types: &[&Type], axis: usize) -> Result<Type> {
    let without_axis = |ty: &Type| Some([ty.shape.get(..axis)?, ty.shape.get(axis + 1..)?].concat());
    let alike = types.iter().all(|ty| without_axis(ty).is_some() && without_axis(ty) == without_axis(types[0]));
    ensure!(alike, InvalidModel, "cannot join {types:?} along axis {axis}");
    let mut joined = types[0].clone();
    joined.shape[axis] = types.iter().fold(Dim::ZERO, |sum, ty| sum + &ty.shape[axis]);
    Ok(joined)
}

fn norm(x: &Type, gain: &Type, epsilon: f32) -> Result<Type> {
    ensure!(
        x.width().is_some_and(|width| gain.shape == dims![width]),
        InvalidModel,
        "cannot normalize {x:?} with a gain of {gain:?}"
    );
    ensure!(epsilon.is_finite() && epsilon >= 0.0, InvalidModel, "the norm's epsilon is {epsilon}");
    Ok(x.clone())
}

fn rope(x: &Type, cos: &Type, sin: &Type) -> Result<Type> {
    let fits = matches!((&x.shape[..], &cos.shape[..]), ([_, _, tokens, _], [rows, _]) if tokens == rows)
        && x.width().zip(cos.width()).is_some_and(|(width, pairs)| width % 2 == 0 && pairs <= width / 2);
    ensure!(fits && cos.shape == sin.shape, InvalidModel, "cannot rotate {x:?} by tables of {cos:?} and {sin:?}");
    Ok(x.clone())
}

fn attention(q: &Type, k: &Type, v: &Type, scale: f32) -> Result<Type> {
    let mismatch = || error!(InvalidModel, "queries {q:?}, keys {k:?} and values {v:?} do not fit together");
    let ([batch, heads, queries, _], [k_batch, kv_heads, _, _], [.., v_width]) =
        (&q.shape[..], &k.shape[..], &v.shape[..])
    else {
        return Err(mismatch());
    };
    let grouped = heads.fixed().zip(kv_heads.fixed()).is_some_and(|(heads, kv)| heads > 0 && heads.is_multiple_of(kv));
    let widths = q.width().is_some() && q.width() == k.width() && v.width().is_some();
    if !(grouped && widths && batch == k_batch && k.shape[..3] == v.shape[..v.shape.len() - 1]) {
        return Err(mismatch());
    }
    ensure!(scale.is_finite(), InvalidModel, "the attention's scale is {scale}");
    Ok(q.with(dims![batch, heads, queries, v_width]))
}
