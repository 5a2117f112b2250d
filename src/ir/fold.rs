//! Constant and shape folding. It happens as a node is added, because the shapes of later nodes
//! depend on its results.

use lanecast_io::weight::Weight;
use ndarray::{ArrayD, ArrayViewD, Axis, Dimension, Slice};

use super::{Binary, DType, Dim, Formula, Graph, Number, Op, Reducer, Scalar, Term, Type, Unary, Value, View};

/// Larger tensors are data, not shapes.
const MAX_FOLDED: usize = 64;

/// Repeated squaring would double the length of a polynomial each time.
const MAX_DEGREE: usize = 4;

pub enum Folded {
    /// The op changes nothing.
    Same(Value),
    /// Its result is this constant or literal.
    Known(Op),
    /// It is a view of a view, and this one does for both.
    Viewed(Value, View),
}

pub fn fold(graph: &Graph, op: &Op, inputs: &[Value], result: &Type) -> Option<Folded> {
    let unchanged = match op {
        Op::View(View::Transpose(order)) => order.is_sorted(),
        Op::Concat { .. } => inputs.len() == 1,
        Op::View(_) => graph.ty(inputs[0]) == result,
        Op::Map { formula, .. } => formula.is_copy() && graph.ty(inputs[0]) == result,
        _ => false,
    };
    match unchanged {
        true => Some(Folded::Same(inputs[0])),
        false => (inputs.first().and_then(|&first| fold_weight(graph.op(first), op, result)))
            .or_else(|| fold_literals(graph, op, inputs, result))
            .map(Folded::Known)
            .or_else(|| fold_views(graph, op, *inputs.first()?)),
    }
}

fn fold_weight(input: &Op, op: &Op, result: &Type) -> Option<Op> {
    let (Op::Constant { weight, ty }, Op::View(View::Reshape(_))) = (input, op) else { return None };
    (result.width() == ty.width()).then(|| Op::Constant { weight: weight.clone(), ty: result.clone() })
}

fn fold_views(graph: &Graph, op: &Op, input: Value) -> Option<Folded> {
    let (Op::View(first), Op::View(second), &[x]) = (graph.op(input), op, graph.inputs(input)) else { return None };
    match (first, second) {
        (View::Reshape(_), View::Reshape(_)) => Some(Folded::Viewed(x, second.clone())),
        // Those of a weight of floats are left to `fold-transpose`.
        (View::Transpose(first), View::Transpose(second)) if graph.weight(x).and_then(Weight::transpose).is_none() => {
            Some(Folded::Viewed(x, View::Transpose(second.iter().map(|&axis| first[axis]).collect())))
        }
        _ => None,
    }
}

fn small(shape: &[Dim]) -> Option<Vec<usize>> {
    let sizes: Vec<usize> = shape.iter().map(Dim::fixed).collect::<Option<_>>()?;
    (sizes.iter().fold(1, |count, &size| size.max(1).saturating_mul(count)) <= MAX_FOLDED).then_some(sizes)
}

fn fold_literals(graph: &Graph, op: &Op, inputs: &[Value], result: &Type) -> Option<Op> {
    let literals: Vec<_> = inputs.iter().map(|&input| Some(graph.literal(input)?.view())).collect::<Option<_>>()?;
    let shape = small(&result.shape)?;
    let values = match op {
        Op::View(view) => view.apply(literals[0].view(), &shape, Dim::fixed)?,
        Op::Concat { axis } => concatenate(*axis, &literals)?,
        Op::Map { formula, .. } => {
            ArrayD::from_shape_vec(&shape[..], tabulate(graph, formula, &literals, &shape)?).ok()?
        }
        Op::Reduce { formula, reducer, over, .. } if *reducer != Reducer::Mean => {
            let terms = tabulate(graph, formula, &literals, &small(&[&result.shape[..], over].concat())?)?;
            let combine = reducer.combine(result.dtype).ok()?;
            let join = |a: Number, b: &Number| {
                evaluate(graph, &combine, |term, _| Some(if *term == Term::Element(0) { &a } else { b }.clone()))
            };
            let count = Dim::product(over).fixed().filter(|&count| count > 0)?;
            let totals = terms.chunks(count).map(|terms| terms[1..].iter().try_fold(terms[0].clone(), join));
            ArrayD::from_shape_vec(shape, totals.collect::<Option<_>>()?).ok()?
        }
        _ => return None,
    };
    Some(Op::Literal { values: values.into(), dtype: result.dtype })
}

/// The formula at each position of `shape`.
fn tabulate(graph: &Graph, formula: &Formula, inputs: &[ArrayViewD<Number>], shape: &[usize]) -> Option<Vec<Number>> {
    let results = ndarray::indices(shape).into_iter().map(|at| {
        evaluate(graph, formula, |term, results| match term {
            Term::Element(input) => Some(inputs[*input].broadcast(shape)?[&at].clone()),
            Term::Load(input, coordinates) => {
                let clamped = coordinates.iter().zip(inputs[*input].shape()).map(|(&coordinate, &size)| {
                    Some((results[coordinate].scalar()?.int().max(0) as usize).min(size.checked_sub(1)?))
                });
                Some(inputs[*input][&clamped.collect::<Option<Vec<_>>>()?[..]].clone())
            }
            Term::Index(axis) => Some(Number::Int(at.slice()[*axis].into())),
            Term::Size(dim) => Some(dim.as_int().map_or(dim.clone(), |size| Dim::int(DType::I32.wrap(size))).into()),
            _ => None,
        })
    });
    results.collect()
}

/// A formula on numbers that may be symbolic; `None` where the result is no polynomial.
fn evaluate(
    graph: &Graph,
    formula: &Formula,
    leaf: impl Fn(&Term<usize, usize>, &[Number]) -> Option<Number>,
) -> Option<Number> {
    let mut results: Vec<Number> = Vec::new();
    for step in formula.steps() {
        let symbolic = |operand: usize| results[operand].scalar().is_none();
        let dim = |operand: usize| results[operand].dim().filter(|_| formula.steps()[operand].dtype.is_signed());
        let result = match step.term {
            Term::Select(condition, a, b) => {
                results[if results[condition].scalar()?.int() != 0 { a } else { b }].clone()
            }
            Term::Binary(op, a, b) if symbolic(a) || symbolic(b) => on_sizes(graph, op, dim(a)?, dim(b)?)?.into(),
            Term::Unary(Unary::Neg, x) if symbolic(x) => (Dim::ZERO - dim(x)?).into(),
            Term::Cast(DType::I32 | DType::I64, x) if symbolic(x) => results[x].clone(),
            Term::Unary(_, x) | Term::Cast(_, x) if symbolic(x) => return None,
            _ => match formula.compute(&step.term, |operand| results[operand].scalar().unwrap_or(Scalar::Int(0))) {
                Some(value) => value.into(),
                None => leaf(&step.term, &results)?,
            },
        };
        results.push(result);
    }
    results.pop()
}

fn on_sizes(graph: &Graph, op: Binary, a: &Dim, b: &Dim) -> Option<Dim> {
    let flag = |holds: bool| Dim::int(holds.into());
    Some(match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul if a.degree() + b.degree() <= MAX_DEGREE => a * b,
        Binary::Div => a.checked_div(b)?,
        Binary::Rem => a.checked_div(b).map(|_| Dim::ZERO)?,
        Binary::Min => if graph.at_most(a, b)? { a } else { b }.clone(),
        Binary::Max => if graph.at_most(a, b)? { b } else { a }.clone(),
        Binary::Equal => flag(graph.equal(a, b)?),
        Binary::Less => flag(!graph.at_most(b, a)?),
        Binary::LessOrEqual => flag(graph.at_most(a, b)?),
        _ => return None,
    })
}

/// In row-major order. ndarray's own is not, and is several times the code.
pub fn concatenate<T: Clone>(axis: usize, parts: &[ArrayViewD<T>]) -> Option<ArrayD<T>> {
    let mut shape = parts.first()?.shape().to_vec();
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    let parts: Vec<_> = parts.iter().filter(|part| !part.is_empty()).map(|part| part.as_standard_layout()).collect();
    let runs = parts.iter().map(|part| Some(part.as_slice()?.chunks(part.shape()[axis..].iter().product())));
    let mut runs: Vec<_> = runs.collect::<Option<_>>()?;
    let count = shape.iter().product();
    let mut all = Vec::with_capacity(count);
    while all.len() < count && !runs.is_empty() {
        for part in &mut runs {
            all.extend_from_slice(part.next()?);
        }
    }
    ArrayD::from_shape_vec(shape, all).ok()
}

impl View {
    /// Applies the view on the host. `shape` is that of the result.
    pub fn apply<T: Clone>(
        &self,
        x: ArrayViewD<T>,
        shape: &[usize],
        size: impl Fn(&Dim) -> Option<usize>,
    ) -> Option<ArrayD<T>> {
        let standard = |view: ArrayViewD<T>| {
            // ndarray's own copy works out each element's place from all of its coordinates.
            let mut all = Vec::with_capacity(view.len());
            for row in view.rows() {
                match row.as_slice() {
                    Some(row) => all.extend_from_slice(row),
                    None => row.iter().for_each(|element| all.push(element.clone())),
                }
            }
            ArrayD::from_shape_vec(view.shape(), all).ok()
        };
        match self {
            Self::Reshape(_) => standard(x)?.into_shape_with_order(shape).ok(),
            Self::Transpose(order) => standard(x.permuted_axes(&order[..])),
            Self::Expand(_) | Self::Widen => standard(x.broadcast(shape)?),
            Self::Slice { axis, start, .. } => {
                let range = size(start)?..size(start)? + shape[*axis];
                (range.end <= x.shape()[*axis]).then(|| standard(x.slice_axis(Axis(*axis), Slice::from(range))))?
            }
        }
    }
}
