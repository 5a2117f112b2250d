use lanecast_io::encoding::{Encoding, FORMATS};
use lanecast_ir::Symbol::New;
use lanecast_ir::{AttentionForm, DType, Dim, Extras, Float, GradientOp, Graph, Math, Op, Value, dims};
use lanecast_testing::{TestGraph, format, weight};

use super::{Adapter, KernelTest};

fn transposed(name: &str, [rows, cols]: [usize; 2], steps: &[(usize, usize)]) -> KernelTest {
    let mut graph = Graph::default();
    let encoding = match name {
        "F16" => Encoding::F16,
        "BF16" => Encoding::BF16,
        name => format(name),
    };
    let dy = graph.floats(dims![New, rows]);
    let matrix = graph.matrix(weight(encoding, rows, cols, 1), DType::F32).unwrap();
    graph.outputs = vec![graph.add(Op::Gradient(GradientOp::MatMul { experts: 1 }), &[dy, matrix]).unwrap()];
    KernelTest::new(graph, steps, &[&format!("transposed.{}", name.to_lowercase())])
}

#[test]
fn a_transposed_product_with_each_encoding() {
    for name in FORMATS.map(|format| format.name).into_iter().chain(["BF16"]) {
        let case = transposed(name, [67, 256], &[(2, 0), (70, 0)]);
        KernelTest { adapters: vec![Adapter::Baseline], ..case }.check();
    }
}

#[test]
fn a_transposed_product_of_odd_sizes() {
    for sizes in [[1, 1], [5, 77], [131, 54]] {
        transposed("F16", sizes, &[(1, 0), (33, 0), (129, 0)]).check();
    }
}

#[test]
fn a_tall_weight_is_shared_among_workgroups_and_bindings() {
    for binding_limit in [None, Some(100_000)] {
        let mut case = transposed("Q8_0", [4133, 96], &[(5, 0)]);
        case.kernels.push("reduce".into());
        KernelTest { binding_limit, ..case }.check();
    }
}

#[test]
#[ignore = "needs matrix units"]
fn a_transposed_product_on_matrix_units() {
    for (name, sizes) in [("Q4_K", [131, 256]), ("F16", [2100, 77]), ("Q4_0", [64, 96])] {
        let mut case = transposed(name, sizes, &[(32, 0), (150, 0)]);
        case.graph.may_round = true;
        case.kernels = vec![case.kernels[0].replace("transposed", "transposed_matrix"), "round_matrix".into()];
        case.kernels.extend((sizes[0] > 2048).then(|| "reduce".into()));
        KernelTest { adapters: vec![Adapter::MatrixUnits], tolerance: 2e-3, ..case }.check();
    }
}

#[test]
fn a_transposed_product_with_experts() {
    for (count, binding_limit) in [(2, None), (300, None), (5, Some(40_000))] {
        let mut graph = Graph::default();
        let [dy, scores] = [dims![New, 2, 37], dims![New, count]].map(|shape| graph.floats(shape));
        let route = graph.add(Op::Route { chosen: 2, normalized: true }, &[scores]).unwrap();
        let stack = graph.matrix(weight(Encoding::F32, count * 37, 72, 1), DType::F32).unwrap();
        graph.outputs =
            vec![graph.add(Op::Gradient(GradientOp::MatMul { experts: count }), &[dy, stack, route]).unwrap()];
        let mut case = KernelTest::new(
            graph,
            &[(2, 0), (if binding_limit.is_some() { 9 } else { 70 }, 0)],
            &["route", "group", "transposed.experts.f32"],
        );
        case.kernels.extend(binding_limit.map(|_| "reduce".into()));
        KernelTest { binding_limit, ..case }.check();
    }
}

fn attention(
    [q_heads, kv_heads, k_width, v_width]: [usize; 4],
    form: AttentionForm,
    extras: impl FnOnce(&mut Graph) -> Extras<Value>,
    steps: &[(usize, usize)],
) -> KernelTest {
    let mut graph = Graph::default();
    let [q, k, v, dy] =
        [(q_heads, k_width), (kv_heads, k_width), (kv_heads, v_width), (q_heads, v_width)].map(|(count, width)| {
            let x = graph.floats(dims![1, New, count * width]);
            graph.split_heads(x, count).unwrap()
        });
    let extras = extras(&mut graph);
    let y = graph.attention(AttentionForm { offset: Dim::ZERO, ..form }, [q, k, v], extras).unwrap();
    let Op::Attention(form) = graph.op(y).clone() else { unreachable!() };
    let inputs = [&[q, k, v, y, dy], &graph.inputs(y)[3..]].concat();
    let all = graph.add(Op::Gradient(GradientOp::Attention(form.into())), &inputs).unwrap();
    graph.outputs = (0..3).map(|port| all.port(port)).collect();
    let mut case = KernelTest::new(graph, steps, &["attention_tile"]);
    case.kernels.extend(["totals", "queries", "keys", "values"].map(|pass| format!("attention_gradient.{pass}")));
    // The results have their tokens outermost, so as outputs they are copied.
    case.kernels.extend((q_heads > 1).then(|| "map".into()));
    case
}

#[test]
fn attentions_gradients_with_head_ratios_and_sizes() {
    for shape in [[2, 2, 16, 16], [4, 2, 40, 72], [3, 1, 6, 7], [1, 1, 256, 200]] {
        attention(shape, AttentionForm::causal(0.2), |_| Extras::NONE, &[(33, 0), (131, 0)]).check();
    }
}

#[test]
fn attentions_gradients_with_a_window_a_cap_a_mask_and_sinks() {
    let form = AttentionForm { before: Some(37), softcap: Some(Float(2.5)), ..AttentionForm::causal(0.5) };
    let extras = |graph: &mut Graph| {
        let bias = graph.floats(dims![1, 1, New, New]);
        let mask = Some(graph.map_to(DType::F32, bias.less(-0.5).select(f32::NEG_INFINITY, bias)).unwrap());
        Extras { mask, sinks: Some(graph.floats(dims![4])), ..Extras::NONE }
    };
    attention([4, 2, 24, 24], form, extras, &[(200, 0)]).check();
}

#[test]
fn attentions_gradients_over_more_keys_than_one_dispatch_takes() {
    let case = attention([1, 1, 8, 8], AttentionForm::causal(0.5), |_| Extras::NONE, &[(2100, 0)]);
    let session = case.on_gpu(Adapter::Baseline);
    assert_eq!(session.kernels(2100).iter().filter(|name| name.starts_with("attention_gradient")).count(), 8);
    KernelTest { adapters: vec![Adapter::Trusting], ..case }.check();
}

#[test]
fn long_gradients_are_cut_into_submissions() {
    let of_attention = attention([4, 2, 40, 72], AttentionForm::causal(0.2), |_| Extras::NONE, &[(131, 0)]);
    for case in [of_attention, transposed("F16", [131, 300], &[(129, 0)])] {
        KernelTest { work_limit: Some(300_000), ..case }.check();
    }
}
