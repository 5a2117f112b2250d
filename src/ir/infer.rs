//! The output types of each op, and the check that its inputs suit it.

use lanecast_base::{Result, bail, ensure, error, parts};

use super::{
    AttentionForm, Conv, DType, Dim, Formula, Graph, LinearAttention, MatMul, Norm, Op, Penalties, Recurrence, Reducer,
    Rope, Sampling, TOKEN_AXIS, Term, Type, Value, View, dims,
};

const MAX_RANK: usize = 12;

/// A token's scores are ranked in workgroup memory.
const MAX_EXPERTS: usize = 1024;

/// Kernels count elements with an I32.
const MAX_ELEMENTS: i64 = i32::MAX as i64;

pub fn outputs(graph: &Graph, op: &Op, inputs: &[Value]) -> Result<Vec<Type>> {
    let types: Vec<&Type> = inputs.iter().map(|&input| graph.ty(input)).collect();
    let is_state = |input: usize| matches!(graph.op(inputs[input]), Op::State { .. });
    let on_floats = matches!(
        op,
        Op::MatMul(_)
            | Op::Softmax { .. }
            | Op::Norm(_)
            | Op::AddNorm(_)
            | Op::Rope(_)
            | Op::Append
            | Op::LinearAttention(_)
            | Op::View(View::Widen)
    );
    ensure!(!on_floats || types.iter().all(|ty| ty.dtype.is_float()), InvalidModel, "it needs floats, not {types:?}");
    let takes_doubles = op.formula().is_some()
        || matches!(
            op,
            Op::Cumulate(_) | Op::Scatter(_) | Op::Sort { .. } | Op::View(_) | Op::Concat { .. } | Op::BatchMatMul
        );
    ensure!(takes_doubles || types.iter().all(|ty| ty.dtype != DType::F64), UnsupportedOp, "it does not take float64");
    let outputs = match (op, &types[..]) {
        // A weight can be larger than a tensor: it is read by rows.
        (Op::Constant { ty, .. }, []) if ty.shape.len() == 2 => return Ok(vec![ty.clone()]),
        (Op::Input { ty, .. } | Op::State { ty, .. } | Op::Recurrent { ty, .. } | Op::Constant { ty, .. }, []) => {
            vec![ty.clone()]
        }
        (Op::Literal { values, dtype }, []) => {
            vec![Type { dtype: *dtype, shape: values.shape().iter().map(|&size| size.into()).collect() }]
        }
        (Op::Map { formula, ty }, _) => {
            reads(graph, formula, &types, &ty.shape)?;
            vec![ty.clone()]
        }
        (Op::Reduce { formula, ty, over, reducer }, _) => {
            reads(graph, formula, &types, &[&ty.shape[..], over].concat())?;
            countable(over)?;
            vec![reducible(ty, *reducer)?]
        }
        (Op::Cumulate(reducer), [x]) if !x.shape.is_empty() => vec![reducible(x, *reducer)?],
        (Op::Scatter(_), [data, indices, updates]) if indices.dtype == DType::I32 && indices.shape == updates.shape => {
            ensure!(data.dtype == updates.dtype, InvalidModel, "cannot scatter {updates:?} into {data:?}");
            vec![(*data).clone()]
        }
        (Op::Sort { .. }, [x]) if x.shape.last().is_some_and(|size| size.fixed().is_some()) => {
            vec![Type { dtype: DType::I32, shape: x.shape.clone() }]
        }
        (Op::Suppress, [boxes, _, _, _]) if boxes.shape.len() == 3 && boxes.width() == Some(4) => {
            vec![Type { dtype: DType::Bool, shape: boxes.shape[..2].to_vec() }]
        }
        (Op::View(View::Widen), [x]) => vec![Type { dtype: DType::F32, shape: x.shape.clone() }],
        (Op::View(view), [x]) => vec![x.with(viewed(graph, &x.shape, view)?)],
        (Op::Concat { axis }, [_, ..]) => vec![concat(&types, *axis)?],
        (Op::Gather, [table, indices]) => {
            let [_, cols] = matrix(table)?;
            ensure!(!indices.dtype.is_float(), InvalidModel, "indices must be integers, not {indices:?}");
            vec![table.with([&indices.shape[..], &[cols.into()]].concat())]
        }
        (Op::MatMul(attrs), [x, weight, vectors @ ..]) => vec![matmul(attrs, x, weight, vectors)?],
        (Op::Route { chosen, .. }, [scores]) => route(scores, *chosen)?,
        (Op::Experts { attrs, count }, [x, stack, choices, bias @ ..]) => {
            vec![experts(matmul(attrs, x, stack, bias)?, *count, choices)?]
        }
        (Op::BatchMatMul, [a, b]) => vec![batch_matmul(a, b)?],
        (Op::Conv(conv), [x, weight, bias @ ..]) if bias.len() <= 1 => vec![convolution(conv, x, weight, bias)?],
        (Op::Softmax { .. }, [x]) if !x.shape.is_empty() => vec![(*x).clone()],
        (Op::Norm(attrs), [x, affine @ ..]) => vec![norm(attrs, x, affine)?],
        (Op::AddNorm(attrs), [a, b, affine @ ..]) if a == b => vec![norm(attrs, a, affine)?; 2],
        (Op::WithEpilogue(fused), _) if fused.op.takes_epilogue() => {
            let result = outputs(graph, &fused.op, &inputs[..fused.operands])?.swap_remove(0);
            let result = result.with(viewed(graph, &result.shape, &View::Reshape(fused.ty.shape.clone()))?);
            reads(graph, &fused.formula, &fused.arguments(&types[fused.operands..], &result), &fused.ty.shape)?;
            vec![fused.ty.clone()]
        }
        (Op::Rope(attrs), [x, cos, sin]) => vec![rope(*attrs, x, cos, sin)?],
        (Op::Append, [state, x]) if is_state(0) => vec![concat(&[state, x], TOKEN_AXIS)?],
        (Op::RopeAppend { rope: attrs, epsilons }, [q, k, v, cos, sin, keys, values, norm_weights @ ..])
            if is_state(5) && is_state(6) && k == v && norm_weights.len() == epsilons.iter().len() =>
        {
            let q = rope(*attrs, q, cos, sin)?;
            let k = rope(*attrs, k, cos, sin)?;
            ensure!(
                norm_weights.iter().all(|norm_weights| norm_weights.shape == dims![2, &k.shape[3]]),
                Internal,
                "{norm_weights:?} do not fit {k:?}"
            );
            vec![q, concat(&[keys, &k], TOKEN_AXIS)?, concat(&[values, v], TOKEN_AXIS)?]
        }
        (Op::Attention(attrs), [q, k, v, extras @ ..]) => vec![attention(attrs, [q, k, v], extras)?],
        (Op::LinearAttention(attrs), [_, _, _, _, ..]) => linear_attention(attrs, &types)?,
        (Op::Recurrence(attrs), &[x, weights, bias, states, lengths]) => {
            recurrence(*attrs, [x, weights, bias, states, lengths])?
        }
        (Op::Rare(op), _) => vec![parts::more_decoders::fetched(|| op.output(&types))?],
        (Op::Gradient(op), _) => parts::training::fetched(|| op.outputs(&types))?,
        (Op::Carried { .. }, [initial]) => vec![(*initial).clone()],
        (Op::Repeat { trips, carried }, _)
            if graph.is_size(trips) && types[..*carried] == types[*carried..2 * carried] =>
        {
            let stacks = types[2 * carried..].iter().map(|ty| ty.with([&dims![trips], &ty.shape[..]].concat()));
            types[..*carried].iter().map(|&ty| ty.clone()).chain(stacks).collect()
        }
        (Op::Sample { .. }, [logits, settings, others @ ..])
            if inputs.get(2).is_none_or(|&tokens| matches!(graph.op(tokens), Op::Input { .. })) =>
        {
            let length = Sampling::LENGTH + if others.len() > 1 { Penalties::LENGTH } else { 0 };
            let rows = logits.width().and(logits.shape.split_last()).filter(|_| settings.shape == dims![length]);
            let Some((_, rows)) = rows else { bail!(Internal, "cannot sample from {logits:?}") };
            vec![Type { dtype: DType::I32, shape: dims![Dim::product(rows)] }]
        }
        _ => bail!(InvalidModel, "{op:?} does not take {types:?}"),
    };
    outputs.iter().try_for_each(|ty| countable(&ty.shape))?;
    Ok(outputs)
}

fn countable(shape: &[Dim]) -> Result<()> {
    ensure!(shape.len() <= MAX_RANK, UnsupportedOp, "{shape:?} has over {MAX_RANK} axes");
    let elements = shape.iter().flat_map(Dim::as_int).fold(1, |count, size| size.max(1).saturating_mul(count));
    ensure!(elements <= MAX_ELEMENTS, OutOfMemory, "a tensor of {shape:?} has over {MAX_ELEMENTS} elements");
    Ok(())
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

fn matrix(ty: &Type) -> Result<[usize; 2]> {
    let sizes = if let [rows, _] = &ty.shape[..] { rows.fixed().zip(ty.width()) } else { None };
    sizes
        .map(Into::into)
        .ok_or_else(|| error!(UnsupportedOp, "its weight must be a matrix of a fixed size, not {ty:?}"))
}

fn matmul(attrs: &MatMul, x: &Type, weight: &Type, vectors: &[&Type]) -> Result<Type> {
    let [rows, cols] = matrix(weight)?;
    ensure!(x.width() == Some(cols), InvalidModel, "cannot multiply {x:?} by the transpose of {weight:?}");
    let lengths = [attrs.biased.then_some(rows), attrs.norm.map(|_| cols)].into_iter().flatten();
    let fits = vectors.iter().map(|ty| ty.shape.clone()).eq(lengths.map(|length| dims![length]));
    ensure!(
        fits && (attrs.gate.is_none() || rows % 2 == 0),
        Internal,
        "{attrs:?} does not take {weight:?} and {vectors:?}"
    );
    let outputs = if attrs.gate.is_some() { rows / 2 } else { rows };
    Ok(x.with([&x.shape[..x.shape.len() - 1], &[outputs.into()]].concat()))
}

fn route(scores: &Type, chosen: usize) -> Result<Vec<Type>> {
    let ([tokens, _], Some(count), true) = (&scores.shape[..], scores.width(), scores.dtype.is_float()) else {
        bail!(InvalidModel, "the router's scores must be floats of [tokens, experts], not {scores:?}");
    };
    ensure!((1..=count).contains(&chosen), InvalidModel, "cannot choose {chosen} of {count} experts");
    ensure!(count <= MAX_EXPERTS, UnsupportedOp, "{count} experts are more than the supported {MAX_EXPERTS}");
    Ok([DType::I32, DType::F32].map(|dtype| Type { dtype, shape: dims![tokens, chosen] }).into())
}

/// `all` is the matmul with the whole stack.
fn experts(all: Type, count: usize, choices: &Type) -> Result<Type> {
    let shape = match (&all.shape[..], &choices.shape[..]) {
        ([tokens, rows, outputs], [same_tokens, chosen]) if tokens == same_tokens && (rows.is(1) || rows == chosen) => {
            outputs.checked_div(&count.into()).map(|own| dims![tokens, chosen, own])
        }
        _ => None,
    };
    Ok(all.with(shape.ok_or_else(|| error!(InvalidModel, "{choices:?} cannot choose among {count} parts of {all:?}"))?))
}

impl Graph {
    fn is_size(&self, size: &Dim) -> bool {
        self.at_most(&Dim::ZERO, size) == Some(true)
    }
}

/// The shape that all of these broadcast to.
pub fn broadcast(shapes: &[&[Dim]]) -> Result<Vec<Dim>> {
    let mut joint = vec![Dim::ONE; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in shapes {
        for (size, own) in joint.iter_mut().rev().zip(shape.iter().rev()) {
            if size.is(1) {
                *size = own.clone();
            }
            ensure!(own.is(1) || own == size, InvalidModel, "the shapes {shapes:?} do not broadcast together");
        }
    }
    Ok(joint)
}

fn broadcasts(from: &[Dim], to: &[Dim]) -> bool {
    from.len() <= to.len() && from.iter().rev().zip(to.iter().rev()).all(|(from, to)| from.is(1) || from == to)
}

/// Checks that a formula can read its inputs at each position of `space`.
fn reads(graph: &Graph, formula: &Formula, inputs: &[&Type], space: &[Dim]) -> Result<()> {
    ensure!(space.iter().all(|size| graph.is_size(size)), InvalidModel, "the shape {space:?} has a negative size");
    for step in formula.steps() {
        match &step.term {
            Term::Element(input) => {
                let ty = inputs[*input];
                ensure!(broadcasts(&ty.shape, space), InvalidModel, "{ty:?} does not broadcast to {space:?}");
            }
            Term::Load(input, coordinates) => {
                let ty = inputs[*input];
                let rank = coordinates.len();
                ensure!(ty.shape.len() == rank, InvalidModel, "it needs a tensor of {rank} axes, not {ty:?}");
            }
            Term::Index(axis) => ensure!(*axis < space.len(), Internal, "{space:?} has no axis {axis}"),
            _ => {}
        }
    }
    Ok(())
}

fn reducible(ty: &Type, reducer: Reducer) -> Result<Type> {
    let on_floats = matches!(reducer, Reducer::Mean | Reducer::LogSumExp);
    ensure!(!on_floats || ty.dtype.is_float(), InvalidModel, "{reducer:?} needs floats, not {ty:?}");
    Ok(ty.clone())
}

fn viewed(graph: &Graph, shape: &[Dim], view: &View) -> Result<Vec<Dim>> {
    let is_size = |size: &Dim| graph.is_size(size);
    let result = match view {
        View::Reshape(to) => (to.iter().all(is_size) && Dim::product(to) == Dim::product(shape)).then(|| to.clone()),
        View::Transpose(order) => (order.len() == shape.len() && (0..shape.len()).all(|axis| order.contains(&axis)))
            .then(|| order.iter().map(|&axis| shape[axis].clone()).collect()),
        View::Slice { axis, start, length } => {
            // A table indexed by position is in bounds because of `Graph::positions`.
            let within = |size: &Dim| {
                graph.at_most(&(start + length), size) == Some(true)
                    || (size.fixed().is_some() && start + length == Dim::total())
            };
            (is_size(start) && is_size(length) && shape.get(*axis).is_some_and(within)).then(|| {
                let mut shape = shape.to_vec();
                shape[*axis] = length.clone();
                shape
            })
        }
        View::Expand(to) => (to.iter().all(is_size) && broadcasts(shape, to)).then(|| to.clone()),
        View::Widen => Some(shape.to_vec()),
    };
    result.ok_or_else(|| error!(InvalidModel, "cannot apply {view:?} to {shape:?}"))
}

fn concat(types: &[&Type], axis: usize) -> Result<Type> {
    let without_axis = |ty: &Type| Some([ty.shape.get(..axis)?, ty.shape.get(axis + 1..)?].concat());
    let alike = types.iter().all(|ty| without_axis(ty).is_some() && without_axis(ty) == without_axis(types[0]));
    ensure!(
        alike && types.iter().all(|ty| ty.dtype == types[0].dtype),
        InvalidModel,
        "cannot join {types:?} along axis {axis}"
    );
    let mut joined = types[0].clone();
    joined.shape[axis] = types.iter().fold(Dim::ZERO, |sum, ty| sum + &ty.shape[axis]);
    Ok(joined)
}

/// The type in which products of the two are summed.
fn accumulator(a: &Type, b: &Type) -> Option<DType> {
    let dtype = if a.dtype.is_float() { a.dtype } else { a.dtype.widened() };
    (a.dtype.widened() == b.dtype.widened()).then_some(dtype)
}

fn batch_matmul(a: &Type, b: &Type) -> Result<Type> {
    match (&a.shape[..], &b.shape[..], accumulator(a, b)) {
        ([batch @ .., m, k], [same_batch @ .., same_k, n], Some(dtype)) if batch == same_batch && k == same_k => {
            Ok(Type { dtype, shape: [batch, &dims![m, n]].concat() })
        }
        _ => Err(error!(InvalidModel, "cannot multiply {a:?} by {b:?}")),
    }
}

fn convolution(conv: &Conv, x: &Type, weight: &Type, bias: &[&Type]) -> Result<Type> {
    let groups = conv.groups;
    let mismatch = || error!(InvalidModel, "cannot convolve {x:?} with {weight:?} and {bias:?} in {groups} groups");
    let ([batch, channels, ..], [outputs, per_group, ..]) = (&x.shape[..], &weight.shape[..]) else {
        return Err(mismatch());
    };
    let dtype = accumulator(x, weight).filter(|dtype| dtype.bytes() <= 4).ok_or_else(mismatch)?;
    let fits = [x, weight].iter().all(|ty| ty.shape.len() == 5)
        && *channels == per_group * groups
        && outputs.checked_div(&groups.into()).is_some()
        && bias.iter().all(|bias| bias.shape == dims![outputs] && bias.dtype.widened() == dtype.widened());
    fits.then(|| Type { dtype, shape: [&dims![batch, outputs][..], &conv.output].concat() }).ok_or_else(mismatch)
}

fn norm(attrs: &Norm, x: &Type, affine: &[&Type]) -> Result<Type> {
    let fits = x.shape.last().is_some_and(|width| affine.iter().all(|ty| ty.shape == dims![width]));
    ensure!(fits && affine.len() <= 2, InvalidModel, "cannot normalize {x:?} with a weight and bias of {affine:?}");
    let epsilon = attrs.epsilon.0;
    ensure!(epsilon.is_finite() && epsilon >= 0.0, InvalidModel, "the norm's epsilon is {epsilon}");
    Ok(x.clone())
}

fn rope(attrs: Rope, x: &Type, cos: &Type, sin: &Type) -> Result<Type> {
    let fits = match (&x.shape[..], x.width().zip(cos.width())) {
        ([batch, heads, tokens, _], Some((width, angles))) => {
            heads.fixed().is_some()
                && (1..=width / 2).contains(&attrs.pairs(angles))
                && broadcasts(&cos.shape, &dims![batch, tokens, angles])
        }
        _ => false,
    };
    ensure!(fits && cos.shape == sin.shape, InvalidModel, "cannot rotate {x:?} by tables of {cos:?} and {sin:?}");
    Ok(x.clone())
}

fn attention(attrs: &AttentionForm, [q, k, v]: [&Type; 3], extras: &[&Type]) -> Result<Type> {
    let mismatch = || error!(InvalidModel, "queries {q:?}, keys {k:?} and values {v:?} do not fit together");
    let ([batch, heads, queries, _], [k_batch, kv_heads, keys, _], [_, _, _, v_width]) =
        (&q.shape[..], &k.shape[..], &v.shape[..])
    else {
        return Err(mismatch());
    };
    let grouped = heads.fixed().zip(kv_heads.fixed()).is_some_and(|(heads, kv)| heads > 0 && heads.is_multiple_of(kv));
    let widths = q.width().is_some() && q.width() == k.width() && v.width().is_some();
    let floats = [q, k, v].iter().all(|ty| ty.dtype.is_float());
    if !(grouped && widths && floats && batch == k_batch && k.shape[..3] == v.shape[..3]) {
        return Err(mismatch());
    }
    let scale = attrs.scale.0;
    let softcap = attrs.softcap.map_or(1.0, |softcap| softcap.0);
    ensure!(scale.is_finite() && softcap.is_normal(), InvalidModel, "its scale is {scale} and its softcap {softcap}");
    let extras = attrs.extras.take(extras);
    let expected = [
        ("lengths", extras.rows, DType::I32, dims![batch, 2]),
        ("mask", extras.mask, DType::F32, dims![batch, heads, queries, keys]),
        ("sinks", extras.sinks, DType::F32, dims![heads]),
        ("slopes", extras.slopes, DType::F32, dims![heads]),
    ];
    for (name, ty, dtype, shape) in expected {
        if let Some(ty) = ty.filter(|ty| ty.dtype.widened() != dtype || !broadcasts(&ty.shape, &shape)) {
            bail!(InvalidModel, "its {name} must broadcast to {dtype}{shape:?}, and {ty:?} does not");
        }
    }
    Ok(q.with(dims![batch, heads, queries, v_width]))
}

fn recurrence(attrs: Recurrence, types @ [x, weights, bias, states, lengths]: [&Type; 5]) -> Result<Vec<Type>> {
    let gates = attrs.cell.gates();
    let outputs = match (&x.shape[..], states.width()) {
        ([steps, batch, directions, width], Some(hidden @ ..=Recurrence::MAX_HIDDEN)) => {
            let shapes = [
                dims![directions, hidden, width],
                dims![directions, width],
                dims![gates - 2, directions, batch, hidden],
            ];
            let fits = *width == Dim::from(gates * hidden)
                && [weights, bias, states]
                    .iter()
                    .zip(shapes)
                    .all(|(ty, shape)| ty.shape == shape && ty.dtype.is_float())
                && *lengths == Type { dtype: DType::I32, shape: dims![batch] };
            fits.then(|| vec![states.with(dims![steps, directions, batch, hidden]), states.clone()])
        }
        _ => None,
    };
    outputs.ok_or_else(|| error!(InvalidModel, "its inputs, weights and states do not fit together: {types:?}"))
}

fn linear_attention(attrs: &LinearAttention, types: &[&Type]) -> Result<Vec<Type>> {
    let mismatch = || error!(InvalidModel, "its queries, keys, values, state and gates do not fit together: {types:?}");
    let q = types[0];
    let k = types[1];
    let v = types[2];
    let state = types[3];
    let ([batch, q_heads, tokens, k_width], [_, k_heads, ..], [_, heads, _, v_width]) =
        (&q.shape[..], &k.shape[..], &v.shape[..])
    else {
        return Err(mismatch());
    };
    let is_multiple = |all: &Dim, part: &Dim| {
        all.fixed().zip(part.fixed()).is_some_and(|(all, part)| all > 0 && all.is_multiple_of(part))
    };
    let outputs = if is_multiple(q_heads, heads) { q_heads } else { heads };
    let is_one_of = |ty: Option<&Type>, shapes: &[Vec<Dim>]| ty.is_none_or(|ty| shapes.contains(&ty.shape));
    let [decay, beta, gates] = attrs.optional(types);
    let per_head = dims![batch, heads, tokens, 1];
    let fits = is_multiple(outputs, q_heads)
        && is_multiple(heads, k_heads)
        && q.width().and(v.width()).is_some()
        && k.shape == dims![batch, k_heads, tokens, k_width]
        && v.shape == dims![batch, heads, tokens, v_width]
        && state.shape == dims![batch, heads, k_width, v_width]
        && is_one_of(decay, &[per_head.clone(), dims![batch, heads, tokens, k_width]])
        && is_one_of(beta, &[per_head, dims![batch, 1, tokens, 1]])
        && is_one_of(gates, &[dims![2, heads]]);
    ensure!(attrs.scale.0.is_finite(), InvalidModel, "its scale is {:?}", attrs.scale);
    let trail = attrs.has_trail.then(|| state.with(dims![batch, tokens, heads, k_width, v_width]));
    let outputs = [q.with(dims![batch, outputs, tokens, v_width]), state.clone()].into_iter().chain(trail);
    fits.then(|| outputs.collect()).ok_or_else(mismatch)
}
