//! Fusions of the blocks that a transformer layer is made of.

use super::Sweep;
use crate::graph::{Math, Op, Value};
use crate::weight::Weight;

/// `x * sigmoid(x)`
pub fn silu(sweep: &mut Sweep, product: Value) -> Option<()> {
    let matches = |&[x, factor]: &[Value; 2]| {
        sweep.is_private(factor) && sweep.map_operands(factor, |[x]| x.sigmoid()) == Some([x])
    };
    let [x, _] = sweep.factors(product)?.into_iter().find(matches)?;
    sweep.replace([product], |graph| Ok([graph.map(x.silu())?]))
}

/// `silu(gate) * up`
pub fn swiglu(sweep: &mut Sweep, product: Value) -> Option<()> {
    let [gate, up] = sweep.factors(product)?.into_iter().find_map(|[activated, up]| {
        let [gate] = sweep.map_operands(activated, |[x]| x.silu())?;
        sweep.is_private(activated).then_some([gate, up])
    })?;
    sweep.replace([product], |graph| Ok([graph.map(gate.silu() * up)?]))
}

/// `swiglu(x * gate, x * up)` as one product over both weights' rows in turn.
pub fn gate_up(sweep: &mut Sweep, output: Value) -> Option<()> {
    let products: [Value; 2] = sweep.map_operands(output, |[gate, up]| gate.silu() * up)?;
    let [(x, gate), (same_x, up)] = [projection(sweep, products[0])?, projection(sweep, products[1])?];
    let private = products.iter().all(|&product| sweep.is_private(product));
    (private && x == same_x && gate.is_like(&up) && gate.rows == up.rows).then_some(())?;
    sweep.replace([output], |graph| {
        let weight = graph.matrix(gate.interleave(&up), graph.ty(x).dtype)?;
        Ok([graph.add(Op::MatMul { gated: true }, &[x, weight])?])
    })
}

/// Three projections of `x` as slices of one wider product. If their formats differ, as in
/// Q4_K_M files, those that share one are still joined.
pub fn qkv(sweep: &mut Sweep, first: Value) -> Option<()> {
    let (x, like) = projection(sweep, first)?;
    let mut siblings: Vec<_> = sweep.users(x).filter_map(|user| Some((user, projection(sweep, user)?.1))).collect();
    (siblings.len() >= 3).then_some(())?;
    siblings.retain(|(_, weight)| weight.is_like(&like));
    (siblings.len() >= 2).then_some(())?;

    let stacked = Weight::stack(siblings.iter().map(|(_, weight)| weight.clone()).collect());
    let mut start = 0;
    for (product, weight) in siblings {
        sweep.replace([product], |graph| {
            let wide = graph.project(x, stacked.clone())?;
            Ok([graph.slice(wide, graph.shape(x).len() - 1, start, weight.rows)?])
        });
        start += weight.rows;
    }
    Some(())
}

/// `norm(a + b)`, with the sum as a second output for the residual stream.
pub fn skip_norm(sweep: &mut Sweep, normed: Value) -> Option<()> {
    let &Op::Norm(form) = sweep.graph.op(normed) else { return None };
    let (sum, affine) = (sweep.graph.inputs(normed)[0], sweep.graph.inputs(normed)[1..].to_vec());
    let [a, b] = sweep.map_operands(sum, |[a, b]| a + b)?;
    // A gain that was computed could depend on the sum.
    let fits = sweep.graph.ty(a) == sweep.graph.ty(b) && affine.iter().all(|&x| sweep.graph.inputs(x).is_empty());
    (fits && !sweep.is_replaced(sum)).then_some(())?;
    sweep.replace([normed, sum], |graph| {
        let fused = graph.add(Op::AddNorm(form), &[&[a, b], &affine[..]].concat())?;
        Ok([fused, fused.port(1)])
    })
}

/// The input and weight of a plain product. A weight that others use would be stored twice.
fn projection(sweep: &Sweep, product: Value) -> Option<(Value, Weight)> {
    let [x, weight] = sweep.operands(product, |op| *op == Op::MatMul { gated: false })?;
    Some((x, sweep.graph.weight(weight).filter(|_| sweep.is_private(weight))?.clone()))
}
