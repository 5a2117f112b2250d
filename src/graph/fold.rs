//! Constant and shape folding. It happens as a node is added, because the shapes of later nodes
//! depend on its results.

use ndarray::{ArrayD, ArrayViewD, Axis, Slice};

use super::{DType, Dim, Expr, Graph, Op, Type, Value, View};

/// Larger integer tensors are data, not shapes.
const MAX_LITERAL: usize = 1024;

pub enum Folded {
    /// The op changes nothing.
    Same(Value),
    /// Its result is this constant or literal.
    Known(Op),
}

pub fn fold(graph: &Graph, op: &Op, inputs: &[Value], result: &Type) -> Option<Folded> {
    let first = *inputs.first()?;
    let unchanged = match op {
        Op::View(View::Transpose(order)) => order.is_sorted(),
        Op::Concat { .. } => inputs.len() == 1,
        Op::View(_) | Op::Map { expr: Expr::Arg(0), .. } => graph.ty(first) == result,
        _ => false,
    };
    match unchanged {
        true => Some(Folded::Same(first)),
        false => fold_weight(graph.op(first), op, result)
            .or_else(|| fold_literals(graph, op, inputs, result))
            .map(Folded::Known),
    }
}

fn fold_weight(input: &Op, op: &Op, result: &Type) -> Option<Op> {
    let Op::Constant { weight, ty } = input else { return None };
    let weight = match op {
        Op::View(View::Transpose(order)) if order.len() == 2 && weight.encoding.is_float() => weight.transpose(),
        Op::View(View::Reshape(_)) if result.width() == ty.width() => weight.clone(),
        Op::Map { expr: Expr::Arg(0), dtype: DType::F32 } => weight.clone(),
        _ => return None,
    };
    Some(Op::Constant { weight, ty: result.clone() })
}

fn fold_literals(graph: &Graph, op: &Op, inputs: &[Value], result: &Type) -> Option<Op> {
    let inputs: Vec<_> = inputs.iter().map(|&input| Some(graph.literal(input)?.view())).collect::<Option<_>>()?;
    let shape: Vec<usize> = result.shape.iter().map(Dim::fixed).collect::<Option<_>>()?;
    (!result.dtype.is_float() && Dim::product(&result.shape).fixed()? <= MAX_LITERAL).then_some(())?;
    let values = match op {
        Op::View(view) => view.apply(inputs[0].view(), &shape, Dim::fixed)?,
        Op::Concat { axis } => ndarray::concatenate(Axis(*axis), &inputs).ok()?,
        Op::Map { expr, .. } => {
            let args: Vec<_> = inputs.iter().map(|input| input.broadcast(&shape[..])).collect::<Option<_>>()?;
            let values =
                ndarray::indices(&shape[..]).into_iter().map(|at| expr.evaluate_dims(&|arg| args[arg][&at].clone()));
            ArrayD::from_shape_vec(&shape[..], values.collect::<Option<_>>()?).ok()?
        }
        _ => return None,
    };
    Some(Op::Literal { values, dtype: result.dtype })
}

impl View {
    /// Applies the view on the host. `shape` is that of the result.
    pub fn apply<T: Clone>(
        &self,
        x: ArrayViewD<T>,
        shape: &[usize],
        size: impl Fn(&Dim) -> Option<usize>,
    ) -> Option<ArrayD<T>> {
        let standard = |view: ArrayViewD<T>| view.as_standard_layout().into_owned();
        match self {
            Self::Reshape(_) => standard(x).into_shape_with_order(shape).ok(),
            Self::Transpose(order) => Some(standard(x.permuted_axes(&order[..]))),
            Self::Expand(_) => x.broadcast(shape).map(standard),
            Self::Slice { axis, start, .. } => {
                let range = size(start)?..size(start)? + shape[*axis];
                (range.end <= x.shape()[*axis]).then(|| standard(x.slice_axis(Axis(*axis), Slice::from(range))))
            }
        }
    }
}
