use super::Case;
use crate::encoding::{Encoding, NBits};
use crate::graph::{DType, Float, Graph, Op, Product, Symbol::New, dims};
use crate::testing::weight;

/// A product and a lookup, on the vector path and on the tiled one.
fn case(encoding: Encoding, name: &str, [rows, cols]: [usize; 2], gated: bool) -> Case {
    let mut graph = Graph::default();
    let (x, indices) = (graph.floats(dims![1, New, cols]), graph.test_input(DType::I32, dims![New]));
    let matrix = graph.matrix(weight(encoding, rows, cols, 3), DType::F32).unwrap();
    graph.outputs = vec![
        graph.add(Op::MatMul(Product { gated, ..Product::default() }), &[x, matrix]).unwrap(),
        graph.add(Op::Gather, &[matrix, indices]).unwrap(),
    ];
    let variant = if gated { ".gated" } else { "" };
    let kernels = [&format!("matvec{variant}.{name}"), &format!("matmul{variant}.{name}"), &format!("gather.{name}")];
    Case {
        integers: -(rows as i64)..rows as i64,
        ..Case::new(graph, &[(1, 0), (8, 0), (9, 0), (67, 0)], &kernels.map(String::as_str))
    }
}

fn check_format(encoding: Encoding, name: &str, cols: [usize; 2]) {
    case(encoding, name, [67, cols[0]], false).check();
    case(encoding, name, [70, cols[1]], true).check();
}

#[test]
fn float_weights() {
    check_format(Encoding::F32, "f32", [37, 64]);
    check_format(Encoding::F16, "f16", [100, 1]);
    check_format(Encoding::BF16, "bf16", [1120, 35]);
}

#[test]
fn weights_in_blocks_of_32() {
    check_format(Encoding::Q4_0, "q4_0", [96, 4128]);
    check_format(Encoding::Q5_0, "q5_0", [160, 64]);
    check_format(Encoding::Q8_0, "q8_0", [32, 224]);
}

#[test]
fn weights_in_blocks_of_256() {
    check_format(Encoding::Q4_K, "q4_k", [768, 256]);
    check_format(Encoding::Q6_K, "q6_k", [768, 512]);
}

#[test]
fn onnx_blocks() {
    let layouts = [(16, true, true, 75), (32, false, false, 96), (32, true, false, 160), (128, false, true, 300)];
    for (index, (block, half_scales, zero_points, cols)) in layouts.into_iter().enumerate() {
        let layout = NBits { block, half_scales, zero_points, signed: index < 2 };
        case(Encoding::NBits(layout), "nbits", [10, cols], index % 2 == 1).check();
    }
}

#[test]
fn a_weight_larger_than_a_binding_is_split_by_rows() {
    for gated in [false, true] {
        // 67 of these rows would fit, but a gate must stay with its up.
        let case = Case { binding_limit: Some(67 * 512), ..case(Encoding::Q8_0, "q8_0", [150, 512], gated) };
        let case = Case { steps: vec![(1, 0), (13, 0)], ..case };
        let session = super::on_gpu(&case.graph, case.bounds(), true, case.binding_limit);
        assert_eq!(session.kernels(1).len(), 2 * 3);
        case.check();
    }
}

#[test]
fn a_norm_before_and_a_bias_after() {
    for (cols, gated, binding_limit) in [(37, false, None), (4128, true, None), (256, true, Some(70 << 10))] {
        let mut graph = Graph::default();
        let (x, matrix) =
            (graph.floats(dims![New, cols]), graph.matrix(weight(Encoding::F32, 134, cols, 3), DType::F32).unwrap());
        let inputs = [x, matrix, graph.gain(134), graph.gain(cols)];
        graph.outputs =
            vec![graph.add(Op::MatMul(Product { gated, biased: true, norm: Some(Float(0.3)) }), &inputs).unwrap()];
        let kernels =
            ["matvec", "matmul"].map(|name| format!("{name}.normed{}.biased.f32", if gated { ".gated" } else { "" }));
        Case { binding_limit, ..Case::new(graph, &[(1, 0), (8, 0), (67, 0)], &kernels.each_ref().map(String::as_str)) }
            .check();
    }
}

#[test]
fn a_grid_of_more_than_65535_workgroups_is_folded() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![New, 32]);
    graph.outputs = vec![graph.project(x, weight(Encoding::Q4_0, 4 * 22_001, 32, 5)).unwrap()];
    Case::new(graph, &[(3, 0)], &["matvec.q4_0"]).check();
}

#[test]
fn the_input_may_be_an_unaligned_view() {
    let mut graph = Graph::default();
    let wide = graph.floats(dims![New, 70]);
    let x = graph.slice(wide, 1, 3, 64).unwrap();
    graph.outputs = vec![graph.project(x, weight(Encoding::Q4_0, 5, 64, 5)).unwrap()];
    Case::new(graph, &[(2, 0), (11, 0)], &["matvec.q4_0", "matmul.q4_0"]).check();
}
