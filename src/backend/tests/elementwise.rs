use super::{Case, on_gpu, run_step};
use crate::graph::{Binary, Bindings, Expr, Float, Graph, Op, Symbol::New, Unary, View, dims};

#[test]
fn expressions_broadcast() {
    let mut graph = Graph::default();
    let (a, b, row) = (graph.floats(dims![2, New, 37]), graph.floats(dims![New, 1]), graph.gain(37));
    let scalar = graph.floats(dims![]);
    graph.outputs = vec![
        graph.binary(Binary::Add, a, b).unwrap(),
        graph.binary(Binary::Sub, row, a).unwrap(),
        graph.binary(Binary::Mul, scalar, scalar).unwrap(),
        graph.unary(Unary::Sigmoid, a).unwrap(),
        graph.map(Expr::swiglu(), &[a, scalar]).unwrap(),
    ];
    Case::new(graph, &[(1, 0), (5, 0)], &["map"]).check();
}

#[test]
fn views_and_joins() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![3, New, 10]);
    let turned = graph.view(x, View::Transpose(vec![2, 0, 1])).unwrap();
    let part = graph.slice(x, 2, 3, 1).unwrap();
    let spread = graph.view(part, View::Expand(dims![3, New, 4])).unwrap();
    graph.outputs = vec![
        graph.view(turned, View::Reshape(dims![2, 5, 3, New])).unwrap(),
        graph.view(turned, View::Reshape(dims![New, 30])).unwrap(),
        graph.add(Op::Concat { axis: 2 }, &[spread, x, part]).unwrap(),
        graph.slice(x, 0, 2, 1).unwrap(),
    ];
    Case { tolerance: 0.0, ..Case::new(graph, &[(1, 0), (7, 0)], &["map"]) }.check();
}

#[test]
fn casts_round_to_nearest_even() {
    let step = |bits: i32| 2f32.powi(-bits);
    let to_f16 = [
        (1.0 + step(11), 1.0),
        (1.0 + 3.0 * step(11), 1.0 + step(9)),
        (-65519.0, -65504.0),
        (65520.0, f32::INFINITY),
        (3.0 * step(25), step(23)),
    ];
    let to_bf16 = [(1.0 + step(8), 1.0), (-1.0 - 3.0 * step(8), -1.0 - step(6))];
    for (op, pairs) in [(Unary::RoundToF16, &to_f16[..]), (Unary::RoundToBF16, &to_bf16)] {
        let (given, rounded): (Vec<f32>, Vec<f32>) = pairs.iter().copied().unzip();
        let mut graph = Graph::default();
        let x = graph.floats(dims![given.len()]);
        graph.outputs = vec![graph.unary(op, x).unwrap()];
        let at = Bindings { new: 1, past: 0 };
        assert_eq!(run_step(&mut *on_gpu(&graph, at, true, None), at, &[(0, given)], 1), [rounded]);
    }
}

#[test]
fn norms() {
    for width in [3, 577, 2050] {
        let mut graph = Graph::default();
        let (x, skip, gain) =
            (graph.floats(dims![1, New, width]), graph.floats(dims![1, New, width]), graph.gain(width));
        let fused = graph.add(Op::AddNorm { epsilon: Float(0.5) }, &[x, skip, gain]).unwrap();
        graph.outputs = vec![graph.norm(x, gain, 1e-5).unwrap(), fused, fused.port(1)];
        Case::new(graph, &[(1, 0), (5, 0)], &["norm", "add_norm"]).check();
    }
}
