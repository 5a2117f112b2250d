//! That each pass fires, and declines its near misses. `tests/` checks that results stay the same.

use super::*;
use crate::encoding::{Conversion, Encoding};
use crate::graph::{DType, Dim, Expr, Formula, Math, Number, Op, Storage, Symbol::New, TOKEN_AXIS, Term, View, dims};
use crate::testing::weight;

/// The ops that compute, in order, after only the named pass.
fn after(name: &str, graph: &Graph) -> String {
    let others: Vec<String> = PASSES.iter().map(|(other, _)| other.to_string()).filter(|other| other != name).collect();
    let once = optimize(graph, &others).unwrap();
    assert_eq!(ops(&optimize(&once, &others).unwrap()), ops(&once), "{name} is not idempotent");
    ops(&once)
}

fn ops(graph: &Graph) -> String {
    let swiglu = Formula::of([DType::F32; 2], DType::F32, |[gate, up]| gate.silu() * up).unwrap();
    let name = |op: &Op| match op {
        Op::Input { .. } | Op::State { .. } | Op::Constant { .. } | Op::Literal { .. } | Op::View(_) => None,
        Op::Map { formula, .. } if *formula == swiglu => Some("SwiGlu".into()),
        Op::Map { formula, .. } => match formula.steps().last()?.term {
            Term::Unary(op, _) => Some(format!("{op:?}")),
            Term::Binary(op, ..) => Some(format!("{op:?}")),
            _ => Some("Map".into()),
        },
        Op::MatMul { gated: true } => Some("Gated".into()),
        other => format!("{other:?}").split([' ', '(']).next().map(String::from),
    };
    graph.nodes().iter().filter_map(|node| name(&node.op)).collect::<Vec<_>>().join(" ")
}

fn with_input() -> (Graph, Value) {
    let mut graph = Graph::default();
    let x = graph.floats(dims![1, New, 32]);
    (graph, x)
}

fn projections<const N: usize>(graph: &mut Graph, x: Value, encodings: [Encoding; N]) -> [Value; N] {
    encodings.map(|encoding| graph.project(x, weight(encoding, 32, 32, 0)).unwrap())
}

#[test]
fn silu_and_swiglu_in_either_order() {
    for swap in [false, true] {
        let (mut graph, x) = with_input();
        let up = graph.floats(dims![32]);
        let multiply = |graph: &mut Graph, a: Value, b: Value| {
            if swap { graph.map(b * a) } else { graph.map(a * b) }
        };
        let sigmoid = graph.map(x.sigmoid()).unwrap();
        let silu = multiply(&mut graph, x, sigmoid).unwrap();
        graph.outputs = vec![multiply(&mut graph, silu, up).unwrap()];
        assert_eq!(after("silu", &graph), "Silu Mul");
        assert_eq!(ops(&optimize(&graph, &[]).unwrap()), "SwiGlu");

        graph.outputs.push(silu);
        assert_eq!(ops(&optimize(&graph, &[]).unwrap()), "Silu Mul");
        graph.outputs = vec![silu, sigmoid];
        assert_eq!(after("silu", &graph), "Sigmoid Mul");
        graph.outputs = vec![multiply(&mut graph, up, sigmoid).unwrap()];
        assert_eq!(after("silu", &graph), "Sigmoid Mul");
    }
}

#[test]
fn gate_up_needs_one_format_and_no_other_reader() {
    let (mut graph, x) = with_input();
    let [gate, up, other] = projections(&mut graph, x, [Encoding::Q4_0, Encoding::Q4_0, Encoding::Q8_0]);
    graph.outputs = vec![graph.map(gate.silu() * up).unwrap()];
    assert_eq!(after("gate-up", &graph), "Gated");
    graph.outputs.push(up);
    assert_eq!(after("gate-up", &graph), "MatMul MatMul SwiGlu");
    graph.outputs = vec![graph.map(gate.silu() * other).unwrap()];
    assert_eq!(after("gate-up", &graph), "MatMul MatMul SwiGlu");
}

#[test]
fn qkv_joins_the_projections_that_share_a_format() {
    use Encoding::{F16, Q4_0, Q8_0};
    for (encodings, products) in
        [([F16, F16, F16], 1), ([Q4_0, Q8_0, Q4_0], 2), ([Q8_0, Q4_0, Q4_0], 2), ([F16, Q4_0, Q8_0], 3)]
    {
        let (mut graph, x) = with_input();
        graph.outputs = projections(&mut graph, x, encodings).into();
        assert_eq!(after("qkv", &graph), vec!["MatMul"; products].join(" "));
    }
}

#[test]
fn skip_norm_keeps_the_sum_and_declines_a_broadcast() {
    let (mut graph, x) = with_input();
    let (skip, gain) = (graph.floats(dims![1, New, 32]), graph.gain(32));
    for (addend, expected) in [(skip, "AddNorm"), (gain, "Add Norm")] {
        let sum = graph.map(x + addend).unwrap();
        graph.outputs = vec![graph.norm(sum, gain, 1e-5).unwrap(), sum];
        assert_eq!(after("skip-norm", &graph), expected);
    }
}

#[test]
fn the_last_position_is_taken_as_early_as_nothing_else_needs_the_rest() {
    let (mut graph, x) = with_input();
    let gain = graph.gain(32);
    let biased = graph.map(gain + x).unwrap();
    let normed = graph.norm(biased, gain, 1e-5).unwrap();
    let [logits] = projections(&mut graph, normed, [Encoding::F32]);
    let last = graph.slice(logits, 1, Dim::from(New) - 1, 1).unwrap();
    let rows = |graph: &Graph| {
        let nodes = optimize(graph, &[]).unwrap().nodes().to_vec();
        let computing =
            nodes.into_iter().filter(|node| matches!(node.op, Op::Map { .. } | Op::Norm { .. } | Op::MatMul { .. }));
        computing.map(|node| node.outputs[0].shape[1].clone()).collect::<Vec<_>>()
    };
    graph.outputs = vec![last];
    assert_eq!(rows(&graph), dims![1, 1, 1]);
    graph.outputs.push(normed);
    assert_eq!(rows(&graph), dims![New, New, 1]);
}

#[test]
fn a_slice_stays_after_a_map_that_reads_its_position() {
    let (mut graph, x) = with_input();
    let numbered = graph.map(x + Expr::index(1)).unwrap();
    graph.outputs = vec![graph.slice(numbered, 1, Dim::from(New) - 1, 1).unwrap()];
    let optimized = optimize(&graph, &[]).unwrap();
    assert!(matches!(optimized.op(optimized.outputs[0]), Op::View(View::Slice { .. })));
}

#[test]
fn the_cache_is_written_in_place_and_with_the_rotations() {
    let (mut graph, x) = with_input();
    let v = graph.split_heads(x, 2).unwrap();
    let ([cos, sin], other) = (graph.angles(8), graph.floats(dims![1, 2, New, 16]));
    let [q, k] = [v, other].map(|x| graph.add(Op::Rope { interleaved: false }, &[x, cos, sin]).unwrap());
    for (index, x) in [k, v].into_iter().enumerate() {
        let state = graph.state_for(x, index, Storage::F16).unwrap();
        let all = graph.add(Op::Concat { axis: TOKEN_AXIS }, &[state, x]).unwrap();
        graph.updates.push(all);
    }
    graph.outputs = vec![graph.attend([q, graph.updates[0], graph.updates[1]], 1.0).unwrap()];
    assert_eq!(after("kv-cache", &graph), "Rope Rope Append Append Attention");
    assert_eq!(ops(&optimize(&graph, &[]).unwrap()), "RopeAppend Attention");
    graph.outputs.push(k);
    assert_eq!(ops(&optimize(&graph, &[]).unwrap()), "Rope Rope Append Append Attention");
    graph.updates.swap(0, 1);
    assert_eq!(after("kv-cache", &graph), "Rope Rope Concat Concat Attention");
    graph.updates[0] = k;
    assert!(optimize(&graph, &[]).err().unwrap().message.contains("state 0 must grow"));
}

#[test]
fn shapes_fold_and_dead_code_goes() {
    let (mut graph, x) = with_input();
    let sizes = graph.numbers(DType::I64, &[2], dims![New, 32]).unwrap();
    let [tokens, width] = [0, 1].map(|index| graph.slice(sizes, 0, index, 1).unwrap());
    let count = graph.map(tokens * width).unwrap();
    assert_eq!(graph.literal(count).unwrap().as_slice().unwrap(), [Number::Int(Dim::from(New) * 32)]);
    assert_eq!(graph.view(x, View::Reshape(dims![1, New, 32])).unwrap(), x);

    graph.map(x.sigmoid()).unwrap();
    graph.outputs = vec![graph.map(x.silu()).unwrap()];
    assert_eq!(optimize(&graph, &["all".into()]).unwrap().nodes().len(), 2);
}

#[test]
fn a_rewrite_that_breaks_the_graph_is_caught() {
    let (mut graph, x) = with_input();
    let y = graph.map(x.silu()).unwrap();
    graph.outputs = vec![y];
    let changes_type: Rule = |sweep, value| sweep.replace([value], |graph| Ok([graph.slice(value, 2, 0, 1)?]));
    let makes_cycle: Rule = |sweep, value| sweep.replace([value], |graph| Ok([graph.map(value.sigmoid())?]));
    assert!(apply(graph.clone(), changes_type).err().unwrap().message.contains("changed the type"));
    assert!(apply(graph, makes_cycle).err().unwrap().message.contains("cyclic"));
}

#[test]
fn only_float_matrices_of_whole_blocks_are_quantized() {
    let (mut graph, x) = with_input();
    let gain = graph.gain(32);
    let normed = graph.norm(x, gain, 1e-5).unwrap();
    let [quantized] = projections(&mut graph, normed, [Encoding::Q8_0]);
    let odd = graph.project(quantized, weight(Encoding::BF16, 33, 32, 0)).unwrap();
    graph.outputs = vec![graph.project(odd, weight(Encoding::F32, 4, 33, 0)).unwrap()];
    let nodes = quantize(graph, Conversion::Q4_0).unwrap().nodes().to_vec();
    let encodings = nodes
        .iter()
        .filter_map(|node| if let Op::Constant { weight, .. } = &node.op { Some(weight.encoding) } else { None });
    assert_eq!(encodings.collect::<Vec<_>>(), [Encoding::F16, Encoding::Q8_0, Encoding::Q4_0, Encoding::F32]);
}
