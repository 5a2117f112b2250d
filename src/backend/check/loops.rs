//! The graphs of recurrent layers and of a loop.

use lanecast_base::Result;
use lanecast_ir::Symbol::New;
use lanecast_ir::{Cell, DType, Dim, Expr, Graph, Math, Op, Recurrence, Value, dims};

use super::case::floats;

/// In both directions, on a whole sequence and on a shorter one.
pub fn recurrence(graph: &mut Graph, cell: Cell, hidden: usize) -> Result<Vec<Value>> {
    let [gates, states] = if cell == Cell::Lstm { [4 * hidden, 2] } else { [3 * hidden, 1] };
    let weights = floats(graph, dims![2, hidden, gates])?;
    let inputs = [
        floats(graph, dims![New, 2, 2, gates])?,
        graph.map(weights * (hidden as f32).sqrt().recip())?,
        floats(graph, dims![2, gates])?,
        floats(graph, dims![states, 2, 2, hidden])?,
        graph.tabulate(DType::I32, &dims![2], Expr::index(0) * -3 + Dim::from(New))?,
    ];
    let y = graph.add(Op::Recurrence(Recurrence { cell, is_reversed: false }), &inputs)?;
    Ok(vec![y, y.port(1)])
}

/// It reads a row in each trip, and collects what it carries.
pub fn repeat(graph: &mut Graph) -> Result<Vec<Value>> {
    let [initial, rows] = [floats(graph, dims![77])?, floats(graph, dims![New, 77])?];
    let own = graph.begin_loop(&[initial])?;
    let sum = own.carried()[0] + rows.at([own.trip().into(), Expr::index(0)]);
    let next = graph.tabulate(DType::F32, &dims![77], sum.tanh())?;
    graph.end_loop(own, New.into(), &[next], &[next])
}
