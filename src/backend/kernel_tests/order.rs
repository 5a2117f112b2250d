use lanecast_ir::Symbol::New;
use lanecast_ir::{DType, Dim, Expr, Graph, Math, Op, Reducer, dims};
use lanecast_testing::TestGraph;

use super::KernelTest;

#[test]
fn sorting_keeps_equals_in_order_and_puts_nan_above_all() {
    for (width, descending) in [(1, false), (2, true), (37, false), (1025, true)] {
        let mut graph = Graph::default();
        let x = graph.floats(dims![New, width]);
        let ints = graph.test_input(DType::U64, dims![New, width]);
        let coarse = graph.map_to(DType::F32, x.less(-1.8).select(f32::NAN, (x * 4.0).floor())).unwrap();
        graph.outputs = [coarse, ints].map(|x| graph.add(Op::Sort { descending }, &[x]).unwrap()).into();
        KernelTest { integers: -50..50, ..KernelTest::new(graph, &[(3, 0)], &["map", "sort"]) }.check();
    }
}

#[test]
fn sorting_tells_close_floats_apart_and_takes_the_zeros_as_equal() {
    for descending in [false, true] {
        let mut graph = Graph::default();
        let x = graph.floats(dims![New, 1025]);
        let extremes = x.less(-1.8).select(f32::NEG_INFINITY, x.greater(1.8).select(f32::INFINITY, x));
        let zeros = x.less(0.0).select(-0.0, 0.0);
        let mixed = graph.map_to(DType::F32, x.abs().less(0.2).select(zeros, extremes)).unwrap();
        graph.outputs = vec![graph.add(Op::Sort { descending }, &[mixed]).unwrap()];
        KernelTest::new(graph, &[(3, 0)], &["map", "sort"]).check();
    }
}

#[test]
fn scatters_skip_stray_indices_and_reduce_in_order() {
    let mut graph = Graph::default();
    // More updates than one dispatch takes.
    let indices = graph.test_input(DType::I32, dims![20_000]);
    let distinct = graph.tabulate(DType::I32, &dims![20_000], Expr::index(0) * 3 - 7).unwrap();
    for (dtype, reducer) in [(DType::F32, Some(Reducer::Sum)), (DType::I64, Some(Reducer::Product)), (DType::U8, None)]
    {
        let [data, updates] = [dims![30, 30], dims![20_000]].map(|shape| graph.test_input(dtype, shape));
        let y = graph.add(Op::Scatter(reducer), &[data, if reducer.is_some() { indices } else { distinct }, updates]);
        graph.outputs.push(y.unwrap());
    }
    KernelTest {
        integers: -20..1000,
        tolerance: 0.0,
        ..KernelTest::new(graph, &[(1, 0)], &["map", "scatter", "scatter_reduce"])
    }
    .check();
}

/// A row of boxes for each count, with sides of up to `side`.
pub fn suppression(boxes: usize, counts: &[usize], limit: usize, side: f32) -> KernelTest {
    let mut graph = Graph::default();
    let shape = dims![counts.len(), boxes, 4];
    let x = graph.floats(shape.clone());
    let at = Expr::position(3);
    let corner = x.at([&at[0], &at[1], &(&at[2] % 2)]) + at[2].less(2).select(0, x.abs() * (side / 2.0));
    let inputs = [
        graph.tabulate(DType::F32, &shape, corner),
        graph.numbers(DType::I32, &[counts.len()], counts.iter().map(|&count| Dim::from(count))),
        graph.numbers(DType::I32, &[], [Dim::from(limit)]),
        graph.numbers(DType::F32, &[], [0.2]),
    ];
    graph.outputs = vec![graph.add(Op::Suppress, &inputs.map(Result::unwrap)).unwrap()];
    KernelTest::new(graph, &[(1, 0)], &["map", "suppress"])
}

#[test]
fn suppression_stops_at_its_count_and_its_limit() {
    suppression(300, &[0, 20, 300, 299], 60, 2.0).check();
}
