//! The ops that serve every type, one element at a time.

use std::cmp::Ordering;

use lanecast_base::sort;
use lanecast_ir::{Bindings, DType, Formula, Reducer, Scalar};

use super::Array;

/// The formula at each position of `shape`, in order.
pub fn tabulate<'a>(
    formula: &'a Formula,
    inputs: &'a [Array],
    shape: &'a [usize],
    bindings: Bindings,
) -> impl Iterator<Item = Scalar> + 'a {
    formula.tabulate(shape, 0..shape.iter().product(), bindings, inputs.iter().map(Array::operand).collect())
}

/// Reduces each `count` of the terms.
pub fn reduce(
    reducer: Reducer,
    dtype: DType,
    shape: &[usize],
    count: usize,
    mut terms: impl Iterator<Item = Scalar>,
) -> Option<Array> {
    let combine = reducer.combine(dtype).ok()?;
    let mut results = Vec::new();
    let totals = std::iter::repeat_with(|| {
        let terms = terms.by_ref().take(count);
        // In f32, a long sum taken in order would stop growing.
        let sum = |terms: &mut dyn Iterator<Item = Scalar>| terms.fold(0.0, |sum, term| sum + term.double());
        match reducer {
            Reducer::Sum if dtype.is_float() => Scalar::of_double(sum(&mut { terms })),
            Reducer::Mean => Scalar::of_double(sum(&mut { terms }) / count as f64),
            _ => terms.fold(reducer.identity(dtype), |total, term| combine.apply(&mut results, total, term)),
        }
    });
    Array::collect(dtype, shape, totals)
}

pub fn cumulate(reducer: Reducer, dtype: DType, x: &Array) -> Option<Array> {
    let combine = reducer.combine(dtype).ok()?;
    let mut results = Vec::new();
    let width = *x.shape().last()?;
    let totals = x.scalars().enumerate().scan(Scalar::Int(0), |total, (index, element)| {
        let before = if index % width == 0 { reducer.identity(dtype) } else { *total };
        *total = combine.apply(&mut results, before, element);
        Some(*total)
    });
    Array::collect(dtype, x.shape(), totals)
}

pub fn scatter(reducer: Option<Reducer>, dtype: DType, [data, indices, updates]: [&Array; 3]) -> Option<Array> {
    let combine = reducer.map(|reducer| reducer.combine(dtype)).transpose().ok()?;
    let mut results = Vec::new();
    let mut elements: Vec<Scalar> = data.scalars().collect();
    for (index, update) in indices.scalars().zip(updates.scalars()) {
        if let Some(element) = usize::try_from(index.int()).ok().and_then(|index| elements.get_mut(index)) {
            *element = combine.as_ref().map_or(update, |combine| combine.apply(&mut results, *element, update));
        }
    }
    Array::collect(dtype, data.shape(), elements)
}

pub fn sort(descending: bool, dtype: DType, x: &Array) -> Option<Array> {
    let ascending = |a: Scalar, b: Scalar| match (a.double(), b.double()) {
        (a, b) if dtype.is_float() => a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan())),
        _ if dtype == DType::U64 => a.int().cast_unsigned().cmp(&b.int().cast_unsigned()),
        _ => a.int().cmp(&b.int()),
    };
    let direction = if descending { Ordering::reverse } else { |order| order };
    let elements: Vec<_> = x.scalars().collect();
    let width = *x.shape().last()?;
    let order = |row: &[Scalar]| sort::indices(width, &|a, b| direction(ascending(row[a], row[b])));
    let orders = elements.chunks(width.max(1)).flat_map(order);
    Array::collect(DType::I32, x.shape(), orders.map(|index| Scalar::Int(index as i64)))
}

pub fn suppress([boxes, counts, limit, threshold]: [&Array; 4]) -> Option<Array> {
    let limit = limit.operand().get(0).int();
    let threshold = threshold.operand().get(0).float();
    let area = |[top, left, bottom, right]: [f32; 4]| (bottom - top).max(0.0) * (right - left).max(0.0);
    let overlaps = |a: [f32; 4], b: [f32; 4]| {
        let common = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
        common > 0.0 && common / (area(a) + area(b) - common) > threshold
    };
    let mut flags = Vec::new();
    for (row, count) in boxes.floats()?.outer_iter().zip(counts.scalars()) {
        let mut kept = Vec::new();
        for (index, &corners) in (0..).zip(row.as_slice()?.as_chunks::<4>().0) {
            let keeps = index < count.int()
                && (kept.len() as i64) < limit
                && !kept.iter().any(|&other| overlaps(other, corners));
            kept.extend(keeps.then_some(corners));
            flags.push(Scalar::Int(keeps.into()));
        }
    }
    Array::collect(DType::Bool, &boxes.shape()[..2], flags)
}
