use super::{Adapter, Case};
use crate::backend::Device;
use crate::backend::cpu::Products;
use crate::encoding::Conversion::{BF16, F16, F32};
use crate::encoding::{Encoding, FORMATS, NBits, Zeros};
use crate::graph::{DType, Float, Gate, Graph, Op, Product, Symbol::New, dims};
use crate::kernels::{Shape, Shapes};
use crate::testing::{error, format, load, weight};
use crate::weight::Weight;

/// A product on each path, and a lookup.
fn case(weight: Weight, name: &str, gated: bool) -> Case {
    let (mut graph, rows) = (Graph::default(), weight.rows as i64);
    let (x, indices) = (graph.floats(dims![1, New, weight.cols]), graph.test_input(DType::I32, dims![New]));
    let matrix = graph.matrix(weight, DType::F32).unwrap();
    graph.outputs = vec![
        graph
            .add(Op::MatMul(Product { gate: gated.then_some(Gate::Silu), ..Product::default() }), &[x, matrix])
            .unwrap(),
        graph.add(Op::Gather, &[matrix, indices]).unwrap(),
    ];
    let variant = if gated { ".gated" } else { "" };
    let mut kernels = ["matvec", "matbatch", "matmul"].map(|path| format!("{path}{variant}.{name}")).to_vec();
    kernels.push(format!("gather.{name}"));
    Case { integers: -rows..rows, kernels, ..Case::new(graph, &[(1, 0), (2, 0), (8, 0), (9, 0), (67, 0)], &[]) }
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
        let (gated, adapter) = (index % 3 == 0, [Adapter::Subgroups, Adapter::Baseline][index % 2]);
        let weight = weight(Encoding::Blocks(format), 67 + usize::from(gated), 3 * format.weights, 3);
        Case { adapters: vec![adapter], ..case(weight, &format.name.to_lowercase(), gated) }.check();
    }
}

/// The widths leave a ragged end for each shape and each side of a tile.
#[test]
fn every_shape_of_a_vector_and_every_side_of_a_tile() {
    for (rows, units, cols, tokens) in [(2, 1, 2080, 20), (4, 2, 300, 300), (8, 2, 290, 1030)] {
        let mut graph = Graph::default();
        let (x, matrix) = (graph.floats(dims![New, cols]), weight(Encoding::F16, 134, cols, 3));
        let inputs = [x, graph.matrix(matrix, DType::F32).unwrap(), graph.gain(134), graph.gain(cols)];
        let form = Product { gate: (rows == 8).then_some(Gate::TanhGelu), biased: true, norm: Some(Float(0.3)) };
        graph.outputs = vec![graph.add(Op::MatMul(form), &inputs).unwrap()];
        let variant = if form.gate.is_some() { "normed.gelu_gated.biased.f16" } else { "normed.biased.f16" };
        let kernels = ["matvec", "matmul"].map(|name| format!("{name}.{variant}")).to_vec();
        let shapes = Shapes { small: Shape { rows, units }, ..Shapes::default() };
        let adapters = vec![Adapter::Trusting, Adapter::Baseline];
        Case { kernels, shapes, adapters, ..Case::new(graph, &[(1, 0), (tokens, 0)], &[]) }.check();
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
fn weights_of_several_formats_in_one_product() {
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
        let case = Case { binding_limit: Some(67 * 544 + 64), steps: vec![(1, 0), (3, 0), (13, 0)], ..case };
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

/// Halves could hold neither the first input nor the second.
#[test]
#[ignore = "needs matrix units"]
fn products_on_matrix_units() {
    let both = Product { gate: Some(Gate::Silu), biased: true, norm: Some(Float(1e-20)) };
    for (scale, form, variant) in [(1e7, Product::default(), ""), (1e-8, both, ".normed.gated.biased")] {
        let mut graph = Graph::default();
        let x = graph.test_input(DType::F16, dims![New, 256]);
        let [a, b] = [format("IQ3_S"), Encoding::BF16].map(|encoding| weight(encoding, 67, 256, 3));
        let mut inputs = vec![graph.node(x * scale), graph.matrix(a.interleave(&b), DType::F16).unwrap()];
        inputs.extend([134, 256].map(|width| graph.gain(width)).into_iter().filter(|_| form.biased));
        graph.outputs = vec![graph.add(Op::MatMul(form), &inputs).unwrap()];
        let case =
            Case::new(graph, &[(32, 0), (67, 0)], &["map", "reduce", &format!("matmul_matrix{variant}.iq3_s+bf16")]);
        Case { adapters: vec![Adapter::MatrixUnits], tolerance: 1e-3, ..case }.check();
    }
}

#[test]
fn a_norm_before_and_a_bias_after() {
    for (cols, gated, binding_limit) in [(37, false, None), (4128, true, None), (256, true, Some(70 << 10))] {
        let mut graph = Graph::default();
        let (x, matrix) =
            (graph.floats(dims![New, cols]), graph.matrix(weight(Encoding::F32, 134, cols, 3), DType::F32).unwrap());
        let inputs = [x, matrix, graph.gain(134), graph.gain(cols)];
        graph.outputs = vec![
            graph
                .add(
                    Op::MatMul(Product { gate: gated.then_some(Gate::Silu), biased: true, norm: Some(Float(0.3)) }),
                    &inputs,
                )
                .unwrap(),
        ];
        let kernels = ["matvec", "matbatch", "matmul"]
            .map(|name| format!("{name}.normed{}.biased.f32", if gated { ".gated" } else { "" }));
        Case { binding_limit, ..Case::new(graph, &[(1, 0), (8, 0), (67, 0)], &kernels.each_ref().map(String::as_str)) }
            .check();
    }
}

#[test]
fn a_grid_of_more_than_65535_workgroups_is_folded() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![New, 4]);
    graph.outputs = vec![graph.project(x, weight(Encoding::F16, 2 * 66_001, 4, 5)).unwrap()];
    Case::new(graph, &[(3, 0)], &["matbatch.f16"]).check();
}

#[test]
fn the_input_may_be_an_unaligned_view() {
    let mut graph = Graph::default();
    let wide = graph.floats(dims![New, 70]);
    let x = graph.slice(wide, 1, 3, 64).unwrap();
    graph.outputs = vec![graph.project(x, weight(Encoding::Q4_0, 5, 64, 5)).unwrap()];
    Case::new(graph, &[(2, 0), (11, 0)], &["matbatch.q4_0", "matmul.q4_0"]).check();
}

#[test]
fn the_cpu_backend_multiplies_as_the_interpreter_does() {
    let nibbles = [(32, F32, Zeros::Constant(8)), (64, F16, Zeros::Packed), (128, BF16, Zeros::Floats(F16))]
        .map(|(block, scales, zeros)| NBits { bits: 4, block, padded: true, signed: false, scales, zeros });
    let floats = [Encoding::F32, Encoding::F16, Encoding::BF16].into_iter().flat_map(|it| [(it, 37), (it, 512)]);
    let blocks = FORMATS.into_iter().map(Encoding::Blocks).chain(nibbles.map(Encoding::NBits));
    for (index, (encoding, cols)) in floats.chain(blocks.map(|it| (it, 512))).enumerate() {
        // Over two panels of rows, and enough for threads.
        let case = case(weight(encoding, 202, cols, 3), "", index % 2 == 0);
        let run =
            |products| case.run(&mut *load(Device::Cpu(products, Default::default()), &case.graph, case.bounds()));
        let want = run(Products::Plain);
        for (products, bound) in [(Products::Fast, 1e-5), (Products::Rounding, 1e-4)] {
            for (got, want) in run(products).iter().zip(&want) {
                assert!(error(got, want) <= bound, "{encoding:?} is off by {}", error(got, want));
            }
        }
    }
}
