//! Inputs too long for one thread's loop.

use lanecast_io::encoding::Encoding;
use lanecast_ir::session::TensorMap;
use lanecast_ir::{
    Bindings, Conv, DType, Dim, Float, Graph, LinearAttention, Math, Norm, NormKind, Op, Reducer, Symbol, dims,
};
use lanecast_passes::{PassSettings, optimize};
use lanecast_plan::{Capabilities, Plan};
use lanecast_testing::{TestGraph, uniform, weight};

use super::order::suppression;
use super::{Adapter, KernelTest, linear, run_step};
use crate::Data;

/// None of these kernels has a variant for subgroups.
fn check(case: KernelTest) {
    KernelTest { adapters: vec![Adapter::Baseline], ..case }.check();
}

/// Of a graph with one input and one output. The interpreter is too slow for these, and sums in f32.
fn result(graph: Graph, input: Data) -> Data {
    let mut session = KernelTest::new(graph, &[(1, 0)], &[]).on_gpu(Adapter::Baseline);
    run_step(&mut *session, Bindings::step(1, 0), &TensorMap::from_iter([("0", input)]), 1).remove(0)
}

fn of_one_row(op: Op, dtype: DType, width: usize, input: Data) -> Data {
    let mut graph = Graph::default();
    let x = graph.test_input(dtype, dims![1, width]);
    graph.outputs = vec![graph.add(op, &[x]).unwrap()];
    result(graph, input)
}

/// Noise on a slope, so that no part of it stands for the whole.
fn ramp(count: usize) -> Vec<f32> {
    let rng = &mut fastrand::Rng::with_seed(1);
    (0..count).map(|index| uniform(rng) + 4.0 * index as f32 / count as f32).collect()
}

fn assert_close(got: &Data, want: impl Iterator<Item = f64>) {
    let mut difference = 0.0;
    let mut size = 0.0;
    for (got, want) in got.values::<f32>().into_iter().zip(want) {
        difference += (f64::from(got) - want).powi(2);
        size += want * want;
    }
    let error = (difference / size).sqrt();
    assert!(error < 1e-5, "off by {error}");
}

#[test]
fn a_norm_of_a_whole_picture() {
    let x = ramp(2160 * 3840);
    let attrs = Norm { epsilon: Float(0.5), kind: NormKind::Layer };
    let got = of_one_row(Op::Norm(attrs), DType::F32, x.len(), Data::of(&x));
    let exact = || x.iter().copied().map(f64::from);
    let mean = exact().sum::<f64>() / x.len() as f64;
    let variance = exact().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64;
    assert_close(&got, exact().map(|x| (x - mean) / (variance + 0.5).sqrt()));
}

#[test]
fn a_softmax_of_millions() {
    let x = ramp(6_000_000);
    let got = of_one_row(Op::Softmax { log: false }, DType::F32, x.len(), Data::of(&x));
    let weights: Vec<_> = x.iter().map(|&x| f64::from(x).exp()).collect();
    let mass: f64 = weights.iter().sum();
    assert_close(&got, weights.iter().map(|weight| weight / mass));
}

#[test]
fn running_totals_of_millions() {
    let x: Vec<i32> = (0..10_000_001).map(|index| index % 101).collect();
    let got = of_one_row(Op::Cumulate(Reducer::Sum), DType::I32, x.len(), Data::of(&x)).values::<i32>();
    assert_eq!(got[0], x[0]);
    assert_eq!((1..x.len()).find(|&index| got[index] - got[index - 1] != x[index]), None);
}

#[test]
fn every_form_of_a_long_row() {
    const WIDTH: usize = (1 << 18) + 3;
    let mut graph = Graph::default();
    let [x, skip] = [(); 2].map(|()| graph.floats(dims![2, WIDTH]));
    let norm_weight = graph.norm_weight(WIDTH);
    let bias = graph.floats(dims![WIDTH]);
    let centered = Norm { epsilon: Float(0.5), kind: NormKind::Layer };
    let fused = graph.add(Op::AddNorm(centered), &[x, skip, norm_weight, bias]).unwrap();
    let normed = graph.norm(x, norm_weight, 1e-5).unwrap();
    graph.outputs = vec![
        fused,
        fused.port(1),
        graph.map(normed.sigmoid() + bias).unwrap(),
        graph.add(Op::Norm(Norm { kind: NormKind::L2, ..centered }), &[x]).unwrap(),
        graph.add(Op::Softmax { log: true }, &[x]).unwrap(),
        graph.add(Op::Cumulate(Reducer::Max), &[x]).unwrap(),
    ];
    let graph = optimize(&graph, PassSettings::default()).unwrap().graph;
    assert!(graph.nodes().iter().any(|node| matches!(*node.op, Op::WithEpilogue(_))));
    check(KernelTest { tolerance: 1e-4, ..KernelTest::new(graph, &[(1, 0)], &["map", "reduce", "cumulate"]) });
}

#[test]
fn suppression_among_thousands_of_boxes() {
    check(suppression(5000, &[5000], 5000, 0.2));
    // The limit is reached in the second block, and a count ends in each.
    check(suppression(2500, &[2500, 1200, 3], 1000, 0.2));
}

#[test]
fn a_very_deep_matmul() {
    const DEPTH: usize = 800_001;
    let x: Vec<i32> = (0..DEPTH as i32).map(|index| index % 37).collect();
    let mut graph = Graph::default();
    let row = graph.test_input(DType::I32, dims![1, DEPTH]);
    let a = graph.expand(row, &dims![9, DEPTH]).unwrap();
    let b = graph.transpose(a, &[1, 0]).unwrap();
    graph.outputs = vec![graph.add(Op::BatchMatMul, &[a, b]).unwrap()];
    assert_eq!(result(graph, Data::of(&x)).values::<i32>(), [x.iter().map(|x| x * x).sum::<i32>(); 81]);
}

#[test]
fn a_deep_convolution_gets_its_bias_and_its_epilogue_once() {
    for transposed in [false, true] {
        let mut graph = Graph::default();
        let shapes = [dims![2, 4800, 1, 1, 9], dims![3, 4800, 1, 1, 7], dims![3]];
        let inputs = shapes.map(|shape| graph.floats(shape));
        let padding = [0, 0, 1].map(Dim::int);
        let output = [1, 1, 3].map(Dim::int);
        let attrs = Conv { groups: 1, strides: [1, 1, 2], dilations: [1; 3], padding, output, transposed };
        let y = graph.add(Op::Conv(attrs.into()), &inputs).unwrap();
        graph.outputs = vec![graph.map(y.abs() + 1.0).unwrap()];
        let graph = optimize(&graph, PassSettings::default()).unwrap().graph;
        check(KernelTest::new(graph, &[(1, 0)], &["conv", "reduce.then"]));
    }
}

#[test]
fn linear_attention_over_thousands_of_tokens() {
    let graph = linear::graph(linear::FULL, [1; 3], [128, 2, 1]);
    check(KernelTest::new(graph, &[(2501, 0), (17, 2501)], &["map", "linear_prepare", "linear_chunked"]));
    let graph = linear::graph(LinearAttention { has_trail: true, ..linear::FULL }, [1; 3], [3, 2, 1]);
    check(KernelTest::new(graph, &[(2501, 0)], &["map", "linear_recurrent"]));
}

#[test]
fn a_reducing_scatter_of_any_size() {
    let mut graph = Graph::default();
    let data = graph.floats(dims![50]);
    let updates = graph.floats(dims![Symbol::New]);
    let indices = graph.test_input(DType::I32, dims![Symbol::New]);
    graph.outputs = vec![graph.add(Op::Scatter(Some(Reducer::Sum)), &[data, indices, updates]).unwrap()];
    let case = KernelTest::new(graph, &[(70_001, 0), (9, 0)], &["map", "scatter_reduce"]);
    check(KernelTest { integers: 0..50, tolerance: 0.0, ..case });
}

#[test]
fn experts_for_more_choices_than_one_dispatch_lists() {
    let mut graph = Graph::default();
    let [x, scores] = [dims![Symbol::New, 1, 1], dims![Symbol::New, 5]].map(|shape| graph.floats(shape));
    let route = graph.add(Op::Route { chosen: 4, normalized: true }, &[scores]).unwrap();
    graph.outputs = vec![graph.experts(x, route, weight(Encoding::F32, 5, 1, 1), false, None).unwrap()];
    check(KernelTest::new(graph, &[(16_385, 0)], &["route", "group", "matmul.experts.f32"]));
}

/// A plan for pictures of 513 by 513 also serves those of 4,096 by 4,096.
#[test]
fn a_sum_is_split_for_the_largest_size_that_its_plan_serves() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![64, Symbol::Free(0), Symbol::Free(1)]);
    graph.outputs = vec![graph.over(x, &[1, 2], Reducer::Sum, Math::abs).unwrap()];
    let example = Bindings { free: [513; _], ..Bindings::step(1, 0) };
    let plan = Plan::new(&graph, Capabilities::plain(1 << 31), example).unwrap();
    let workgroups = plan.programs[0].dispatches[0].parameters.load(&[example]).groups;
    assert_eq!(64 * 4096 * 4096 / (256 * workgroups), 512);
}
