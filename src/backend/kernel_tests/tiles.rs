use lanecast_ir::Symbol::New;
use lanecast_ir::{Bindings, Conv, DType, Dim, Graph, Op, dims};
use lanecast_plan::{Capabilities, Plan};
use lanecast_testing::TestGraph;

use super::{Adapter, KernelTest};

#[test]
fn matmuls_of_tensors_in_any_layout() {
    for dtype in [DType::F32, DType::I8] {
        let mut graph = Graph::default();
        let a = graph.test_input(dtype, dims![2, 3, New, 37]);
        let b = graph.test_input(dtype, dims![3, 37, 70]);
        let spread = graph.expand(b, &dims![2, 3, 37, 70]).unwrap();
        let [turned_a, turned_b] = [a, spread].map(|x| graph.transpose(x, &[0, 1, 3, 2]).unwrap());
        let factors = [[a, spread], [turned_b, turned_a], [a, turned_a]];
        graph.outputs = factors.map(|factors| graph.add(Op::BatchMatMul, &factors).unwrap()).into();
        KernelTest {
            integers: -128..128,
            ..KernelTest::new(graph, &[(2, 0), (9, 0), (131, 0)], &["reduce", "batch_matmul"])
        }
        .check();
    }
}

#[test]
fn deep_matmuls_on_small_tiles() {
    for (dtype, rows) in [(DType::F32, 37), (DType::I8, 290)] {
        let mut graph = Graph::default();
        let [a, b] = [dims![2, rows, 301], dims![2, 301, 70]].map(|shape| graph.test_input(dtype, shape));
        let [turned_a, turned_b] = [a, b].map(|x| graph.transpose(x, &[0, 2, 1]).unwrap());
        graph.outputs =
            [[a, b], [turned_b, turned_a]].map(|factors| graph.add(Op::BatchMatMul, &factors).unwrap()).into();
        let adapters = vec![Adapter::Trusting, Adapter::Baseline];
        KernelTest { integers: -128..128, adapters, ..KernelTest::new(graph, &[(1, 0)], &["batch_matmul"]) }.check();
    }
}

#[test]
fn convolutions_tiled_and_direct() {
    // Input, kernel and output on each axis.
    let geometries =
        [[[1, 1, 90], [1, 1, 5], [1, 1, 43]], [[1, 13, 11], [1, 3, 2], [1, 14, 7]], [[5, 6, 7], [2, 3, 2], [4, 5, 6]]];
    let widths = [(2, 6, 140, "conv"), (5, 5, 10, "conv_direct")];
    for (index, [input, taps, output]) in geometries.into_iter().enumerate() {
        for (transposed, (groups, channels, filters, kernel)) in
            [false, true].into_iter().flat_map(|t| widths.map(|w| (t, w)))
        {
            let mut graph = Graph::default();
            let dtype = if index == 1 { DType::U8 } else { DType::F32 };
            let x = graph.test_input(dtype, [dims![New, channels], input.map(Dim::from).into()].concat());
            let weight =
                graph.test_input(dtype, [dims![filters, channels / groups], taps.map(Dim::from).into()].concat());
            let bias = graph.test_input(dtype.widened(), dims![filters]);
            let padding = taps.map(|taps: usize| Dim::from(taps / 2));
            let attrs = Conv {
                groups,
                strides: [1, 1, 2],
                dilations: [1, 2, 1],
                padding,
                output: output.map(Dim::from),
                transposed,
            };
            graph.outputs =
                vec![graph.add(Op::Conv(attrs.into()), &[x, weight, bias][..if transposed { 2 } else { 3 }]).unwrap()];
            KernelTest { integers: 0..256, ..KernelTest::new(graph, &[(2, 0)], &[kernel]) }.check();
        }
    }
}

#[test]
fn matmuls_on_the_largest_tiles() {
    let mut graph = Graph::default();
    let [a, b] = [dims![2, 250, 35], dims![2, 35, 4090]].map(|shape| graph.floats(shape));
    graph.outputs = vec![graph.add(Op::BatchMatMul, &[a, b]).unwrap()];
    assert_eq!(load(&graph).0, 2 * 2 * 32);
    KernelTest { adapters: vec![Adapter::Trusting], ..KernelTest::new(graph, &[(1, 0)], &["batch_matmul"]) }.check();
}

/// The workgroups of the first dispatch, and the multiplications of each.
fn load(graph: &Graph) -> (u32, u64) {
    let plan = Plan::new(graph, Capabilities::plain(1 << 31), Bindings::step(1, 0)).unwrap();
    let load = plan.programs[0].dispatches[0].parameters.load(&[Bindings::step(1, 0)]);
    (load.groups, load.each)
}

/// All in one graph, since they differ only in parameters.
#[test]
fn transposed_convolutions_in_every_relation_of_stride_and_dilation() {
    // Stride, dilation, taps and padding. Some phases have no taps, and some no outputs.
    let windows: [(usize, usize, usize, i64); _] =
        [(1, 2, 3, 1), (2, 1, 4, 1), (3, 2, 5, 4), (4, 2, 3, -3), (6, 4, 7, 9), (5, 1, 2, 0), (13, 3, 6, 2)];
    let mut graph = Graph::default();
    for (filters, (index, along)) in
        [3usize, 9].into_iter().flat_map(|it| windows.iter().enumerate().map(move |w| (it, w)))
    {
        let axes = [(1, 1, 1, 0), windows[(index + 2) % windows.len()], *along];
        let x = graph.floats(dims![2, 6, 1, 4, 5]);
        let weight = graph.floats(dims![2 * filters, 3, 1, axes[1].2, axes[2].2]);
        let attrs = Conv {
            groups: 2,
            strides: axes.map(|axis| axis.0),
            dilations: axes.map(|axis| axis.1),
            padding: axes.map(|axis| Dim::int(axis.3)),
            output: [1, 11, 23].map(Dim::int),
            transposed: true,
        };
        let y = graph.add(Op::Conv(attrs.into()), &[x, weight]).unwrap();
        graph.outputs.push(y);
    }
    KernelTest { adapters: vec![Adapter::Trusting], ..KernelTest::new(graph, &[(1, 0)], &["conv", "conv_direct"]) }
        .check();
}
