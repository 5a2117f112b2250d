use lanecast_io::encoding::Conversion::{BF16, F16, F32};
use lanecast_io::encoding::{Encoding, FORMATS, NBits, Zeros};
use lanecast_io::weight::Weight;
use lanecast_ir::Symbol::New;
use lanecast_ir::{DType, Expr, Float, Gate, Graph, MatMul, Math, Op, Storage, Value, dims};
use lanecast_kernels::{MatVecShape, MatVecShapes};
use lanecast_testing::{Spelled, TestGraph, format, weight};

use super::attention::cached;
use super::{Adapter, KernelTest};

/// A matmul on each path, and a lookup.
fn case(weight: Weight, name: &str, gated: bool) -> KernelTest {
    let mut graph = Graph::default();
    let rows = weight.rows as i64;
    let x = graph.floats(dims![1, New, weight.cols]);
    let indices = graph.test_input(DType::I32, dims![New]);
    let matrix = graph.matrix(weight, DType::F32).unwrap();
    graph.outputs = vec![
        graph.add(Op::MatMul(MatMul { gate: gated.then_some(Gate::Silu), ..MatMul::default() }), &[x, matrix]).unwrap(),
        graph.add(Op::Gather, &[matrix, indices]).unwrap(),
    ];
    let variant = if gated { ".gated" } else { "" };
    let mut kernels = ["matvec", "matbatch", "matmul"].map(|path| format!("{path}{variant}.{name}")).to_vec();
    kernels.push(format!("gather.{name}"));
    KernelTest {
        integers: -rows..rows,
        kernels,
        ..KernelTest::new(graph, &[(1, 0), (2, 0), (8, 0), (9, 0), (67, 0)], &[])
    }
}

#[test]
fn float_weights() {
    for (encoding, name, cols) in
        [(Encoding::F32, "f32", [37, 64]), (Encoding::F16, "f16", [100, 1]), (Encoding::BF16, "bf16", [4128, 35])]
    {
        case(weight(encoding, 67, cols[0], 3), name, false).check();
        case(weight(encoding, 70, cols[1], 3), name, true).check();
    }
}

#[test]
fn every_block_format() {
    for (index, format) in FORMATS.into_iter().enumerate() {
        let gated = index % 3 == 0;
        let adapter = [Adapter::Subgroups, Adapter::Baseline][index % 2];
        let weight = weight(Encoding::Blocks(format), 67 + usize::from(gated), 3 * format.weights, 3);
        KernelTest { adapters: vec![adapter], ..case(weight, &format.name.to_lowercase(), gated) }.check();
    }
}

/// The widths leave a ragged end for each shape and each side of a tile.
#[test]
fn every_shape_of_a_vector_and_every_side_of_a_tile() {
    for (groups, units, cols, tokens) in [(1, 1, 2080, 20), (2, 2, 300, 300), (4, 4, 1290, 1030)] {
        let mut graph = Graph::default();
        let x = graph.floats(dims![New, cols]);
        let matrix = weight(Encoding::F16, 134, cols, 3);
        let inputs = [x, graph.matrix(matrix, DType::F32).unwrap(), graph.norm_weight(134), graph.norm_weight(cols)];
        let attrs = MatMul { gate: (groups == 4).then_some(Gate::TanhGelu), biased: true, norm: Some(Float(0.3)) };
        graph.outputs = vec![graph.add(Op::MatMul(attrs), &inputs).unwrap()];
        let variant = if attrs.gate.is_some() { "gelu_gated.biased.f16" } else { "biased.f16" };
        let kernels = vec![format!("matvec.normed.{variant}"), "norm".into(), format!("matmul.{variant}")];
        let shapes = MatVecShapes { small: MatVecShape { groups, units }, ..MatVecShapes::default() };
        let adapters = vec![Adapter::Trusting, Adapter::Baseline];
        KernelTest { kernels, shapes, adapters, ..KernelTest::new(graph, &[(1, 0), (tokens, 0)], &[]) }.check();
    }
}

#[test]
fn onnx_blocks() {
    let layouts = [
        (4, 16, F16, Zeros::Packed, 75),
        (4, 32, F32, Zeros::Constant(0), 96),
        (2, 16, BF16, Zeros::Packed, 80),
        (8, 128, F32, Zeros::Floats(F16), 300),
    ];
    for (index, (bits, block, scales, zeros, cols)) in layouts.into_iter().enumerate() {
        let layout = NBits { bits, block, padded: index % 2 == 1, signed: index < 2, scales, zeros };
        case(weight(Encoding::NBits(layout), 10, cols, 3), &format!("{bits}-bit"), index % 2 == 1).check();
    }
}

#[test]
fn weights_of_several_formats_in_one_matmul() {
    let [a, b, c] = [(format("IQ2_S"), 35), (Encoding::F16, 35), (format("Q6_K"), 9)]
        .map(|(encoding, rows)| weight(encoding, rows, 256, 3));
    case(a.interleave(&b), "iq2_s+f16", true).check();
    case(Weight::stack(vec![a, b, c]), "iq2_s+f16+q6_k", false).check();
}

#[test]
fn a_weight_larger_than_a_binding_is_split_by_rows() {
    let [a, b] = [(Encoding::Q8_0, 75), (Encoding::Q4_0, 75)].map(|(encoding, rows)| weight(encoding, rows, 512, 3));
    let mut stacked = case(Weight::stack(vec![a.clone(), b.clone()]), "q8_0+q4_0", false);
    stacked.kernels =
        ["q8_0", "q8_0+q4_0", "q4_0"].iter().flat_map(|name| case(a.clone(), name, false).kernels).collect();
    for case in [stacked, case(a.interleave(&b), "q8_0+q4_0", true)] {
        // 67 of the wider rows would fit, but a gate must stay with its up.
        let case = KernelTest { binding_limit: Some(67 * 544 + 64), steps: vec![(1, 0), (3, 0), (13, 0)], ..case };
        assert_eq!(case.on_gpu(Adapter::Baseline).kernels(1).len(), 2 * 3);
        case.check();
    }
}

#[test]
fn a_weight_grows_by_at_most_a_twentieth() {
    for encoding in FORMATS.map(Encoding::Blocks).into_iter().chain([Encoding::F32, Encoding::F16, Encoding::BF16]) {
        let cols = encoding.row_multiple().max(72).next_multiple_of(encoding.row_multiple());
        let bytes = weight(encoding, 64, cols, 0).packing(0..64).bytes;
        assert!(bytes as f64 <= 1.05 * (64 * encoding.row_bytes(cols)) as f64, "{encoding:?}");
    }
}

/// A matmul in a graph with an f16 cache, which lets it round its activations.
fn rounded(
    weight: Weight,
    change: impl Fn(Value) -> Expr,
    attrs: MatMul,
    steps: &[(usize, usize)],
    kernels: &[&str],
) -> KernelTest {
    let mut graph = Graph::default();
    let widths = [weight.rows, weight.cols];
    let x = graph.floats(dims![New, weight.cols]);
    let key = graph.floats(dims![1, 1, New, 2]);
    cached(&mut graph, key, Storage::F16, Op::Append);
    let mut inputs = vec![graph.node(change(x)), graph.matrix(weight, DType::F32).unwrap()];
    inputs.extend(widths.map(|width| graph.norm_weight(width)).into_iter().filter(|_| attrs.biased));
    graph.outputs = vec![graph.add(Op::MatMul(attrs), &inputs).unwrap()];
    KernelTest::new(graph, steps, &[kernels, &["append", "map"]].concat())
}

const WITH_ALL: MatMul = MatMul { gate: Some(Gate::Silu), biased: true, norm: Some(Float(1e-20)) };

/// Halves could hold neither the first input nor the second.
#[test]
#[ignore = "needs matrix units"]
fn matmuls_on_matrix_units() {
    let variants = [
        (1e7, MatMul::default(), ["round_matrix", "matmul_matrix.iq3_s+bf16"]),
        (1e-8, WITH_ALL, ["round_matrix.normed", "matmul_matrix.gated.biased.iq3_s+bf16"]),
    ];
    for (size, attrs, kernels) in variants {
        let [a, b] = [format("IQ3_S"), Encoding::BF16].map(|encoding| weight(encoding, 67, 256, 3));
        let case = rounded(a.interleave(&b), |x| x * size, attrs, &[(32, 0), (131, 0)], &kernels);
        KernelTest { adapters: vec![Adapter::MatrixUnits], tolerance: 1e-3, ..case }.check();
    }
    let case = rounded(
        weight(Encoding::Q4_0, 9, 96, 3),
        |x| x * 0.5,
        MatMul::default(),
        &[(32, 0)],
        &["round_matrix", "matmul_matrix.q4_0"],
    );
    KernelTest { adapters: vec![Adapter::MatrixUnits], tolerance: 1e-3, ..case }.check();
}

/// Only a wide matmul of many tokens has them.
#[test]
#[ignore = "needs matrix units"]
fn tiles_of_128_on_matrix_units() {
    let kernels = ["round_matrix", "matmul_matrix.q4_0"];
    let case = rounded(weight(Encoding::Q4_0, 3075, 32, 3), |x| x * 0.5, MatMul::default(), &[(259, 0)], &kernels);
    KernelTest { adapters: vec![Adapter::MatrixUnits], tolerance: 1e-3, ..case }.check();
}

/// Rounding would cost these as much as their own format does.
#[test]
#[ignore = "needs matrix units"]
fn weights_in_f16_and_f32_lose_nothing_to_matrix_units() {
    for (encoding, kernels) in
        [(Encoding::F16, &["round_matrix", "matmul_matrix.f16"][..]), (Encoding::F32, &["matmul.f32"])]
    {
        let case = rounded(weight(encoding, 67, 75, 3), |x| x * 1e3, MatMul::default(), &[(67, 0)], kernels);
        KernelTest { adapters: vec![Adapter::MatrixUnits], ..case }.check();
    }
}

/// Whole numbers with a peak of 127 in each unit, which lose nothing in int8.
fn whole(x: Value) -> Expr {
    (Expr::index(1) % 32).equals(5).select(127.0, (x * 63.0).floor())
}

#[test]
fn matmuls_in_integers() {
    let nibbles = [(16, Zeros::Packed), (64, Zeros::Constant(8))].map(|(block, zeros)| {
        Encoding::NBits(NBits { bits: 4, block, padded: true, signed: false, scales: F16, zeros })
    });
    let formats = FORMATS.into_iter().map(Encoding::Blocks).chain(nibbles).filter(|format| format.bears_int8());
    let steps = [(3, 0), (13, 0), (67, 0)];
    for format in formats {
        let name = format!("{format:?}").to_lowercase();
        let [batch, tile] = ["matbatch", "matmul"].map(|kernel| format!("{kernel}.int8.{name}"));
        let weight = weight(format, 70, 75usize.next_multiple_of(format.row_multiple()), 3);
        let case = rounded(weight, whole, MatMul::default(), &steps, &["round.int8", &batch, &tile]);
        KernelTest { adapters: vec![Adapter::Integers], ..case }.check();
    }
    let kernels = ["round.int8.normed", "matbatch.int8.gated.biased.q4_0", "matmul.int8.gated.biased.q4_0"];
    let case = rounded(weight(Encoding::Q4_0, 70, 96, 3), |x| x * 1e-8, WITH_ALL, &steps, &kernels);
    KernelTest { adapters: vec![Adapter::Integers], tolerance: 2e-2, ..case }.check();
}

/// Halves could hold neither input.
#[test]
fn matmuls_in_f16() {
    let variants = [
        (1e7, MatMul::default(), ["round.halves", "matmul.halves.q6_k"]),
        (1e-8, WITH_ALL, ["round.halves.normed", "matmul.halves.gated.biased.q6_k"]),
    ];
    for (size, attrs, kernels) in variants {
        let case = rounded(weight(format("Q6_K"), 70, 256, 3), |x| x * size, attrs, &[(67, 0)], &kernels);
        KernelTest { adapters: vec![Adapter::Halves], tolerance: 2e-3, ..case }.check();
    }
}

#[test]
fn fine_formats_and_single_tokens_keep_their_activations() {
    for (format, steps, kernel) in [(format("Q6_K"), (67, 0), "matmul.q6_k"), (Encoding::Q4_0, (1, 0), "matvec.q4_0")] {
        let case = rounded(weight(format, 70, 256, 3), |x| x * 0.5, MatMul::default(), &[steps], &[kernel]);
        KernelTest { adapters: vec![Adapter::Integers], ..case }.check();
    }
}

/// At these widths every row starts a `vec4u` in every plane, which the kernels use.
#[test]
fn rows_that_are_aligned_in_every_plane() {
    for (name, cols) in [("Q4_0", 256), ("Q4_K", 1024), ("Q6_K", 2048)] {
        let case = case(weight(format(name), 6, cols, 3), &name.to_lowercase(), false);
        KernelTest { adapters: vec![Adapter::Trusting], ..case }.check();
    }
}

/// In tiles, lavapipe would end the loop over such a row early.
#[test]
fn a_row_of_300_000_weights() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![New, 300_000]);
    graph.outputs = vec![graph.project(x, weight(Encoding::F16, 3, 300_000, 3)).unwrap()];
    KernelTest {
        adapters: vec![Adapter::Baseline],
        tolerance: 1e-4,
        ..KernelTest::new(graph, &[(9, 0)], &["matbatch.f16"])
    }
    .check();
}

#[test]
fn a_norm_before_and_a_bias_after() {
    for (cols, gated, binding_limit) in [(37, false, None), (4128, true, None), (256, true, Some(70 << 10))] {
        let mut graph = Graph::default();
        let x = graph.floats(dims![New, cols]);
        let matrix = graph.matrix(weight(Encoding::F32, 134, cols, 3), DType::F32).unwrap();
        let inputs = [x, matrix, graph.norm_weight(134), graph.norm_weight(cols)];
        graph.outputs = vec![
            graph
                .add(
                    Op::MatMul(MatMul { gate: gated.then_some(Gate::Silu), biased: true, norm: Some(Float(0.3)) }),
                    &inputs,
                )
                .unwrap(),
        ];
        let variant = if gated { "gated.biased.f32" } else { "biased.f32" };
        let mut kernels =
            ["matvec.normed", "matbatch.normed", "matmul"].map(|name| format!("{name}.{variant}")).to_vec();
        kernels.push("norm".into());
        KernelTest { binding_limit, kernels, ..KernelTest::new(graph, &[(1, 0), (8, 0), (67, 0)], &[]) }.check();
    }
}

#[test]
fn a_grid_of_more_than_65535_workgroups_is_folded() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![New, 4]);
    graph.outputs = vec![graph.project(x, weight(Encoding::F16, 16 * 33_001, 4, 5)).unwrap()];
    KernelTest::new(graph, &[(5, 0)], &["matbatch.f16"]).check();
}

#[test]
fn the_input_may_be_an_unaligned_view() {
    let mut graph = Graph::default();
    let wide = graph.floats(dims![New, 70]);
    let x = graph.slice(wide, 1, 3, 64).unwrap();
    graph.outputs = vec![graph.project(x, weight(Encoding::Q4_0, 5, 64, 5)).unwrap()];
    KernelTest::new(graph, &[(2, 0), (11, 0)], &["matbatch.q4_0", "matmul.q4_0"]).check();
}
