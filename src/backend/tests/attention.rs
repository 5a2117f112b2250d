use super::{Case, on_gpu};
use crate::graph::{
    Attention, Bindings, DType, Dim, Expr, Extras, Float, Graph, Math, Op, Rope, Storage, Symbol::New, TOKEN_AXIS,
    Value, dims,
};

const BOTH_PATHS: [&str; 3] = ["attention_vector", "attention_merge", "attention_tile"];

/// A device may round to f16 towards zero where the interpreter rounds to nearest.
fn tolerance(storage: Storage) -> f32 {
    if storage == Storage::F16 { 2e-3 } else { 1e-5 }
}

fn heads(graph: &mut Graph, count: usize, width: usize) -> Value {
    let x = graph.floats(dims![1, New, count * width]);
    graph.split_heads(x, count).unwrap()
}

fn cached(graph: &mut Graph, x: Value, storage: Storage, op: Op) -> Value {
    let state = graph.state_for(x, graph.updates.len(), storage).unwrap();
    let all = graph.add(op, &[state, x]).unwrap();
    graph.updates.push(all);
    all
}

fn causal([q_heads, kv_heads, k_width, v_width]: [usize; 4], storage: Storage, steps: &[(usize, usize)]) -> Case {
    let mut graph = Graph::default();
    let q = heads(&mut graph, q_heads, k_width);
    let [k, v] = [k_width, v_width].map(|width| {
        let x = heads(&mut graph, kv_heads, width);
        cached(&mut graph, x, storage, Op::Append)
    });
    graph.outputs = vec![graph.attend([q, k, v], 1.0 / (k_width as f32).sqrt()).unwrap()];
    Case { tolerance: tolerance(storage), ..Case::new(graph, steps, &[&BOTH_PATHS[..], &["append"]].concat()) }
}

#[test]
fn head_ratios_and_sizes() {
    let shapes = [[2, 2, 16, 16], [4, 2, 40, 72], [9, 3, 64, 64], [6, 1, 80, 80], [8, 1, 6, 7], [1, 1, 512, 512]];
    for (shape, storage) in shapes.into_iter().zip([Storage::F32, Storage::F16].into_iter().cycle()) {
        causal(shape, storage, &[(1, 0), (35, 1), (1, 36), (8, 37), (33, 45), (3, 78)]).check();
    }
}

#[test]
fn thirty_three_queries_on_513_keys() {
    for storage in [Storage::F32, Storage::F16] {
        causal([2, 1, 32, 32], storage, &[(480, 0), (33, 480), (1, 513)]).check();
    }
}

/// It doubles twice, has more key tiles than splits, and is then cut back.
#[test]
fn a_cache_that_grows_over_many_turns() {
    let mut steps: Vec<_> = (0..6).map(|turn| (400, turn * 400)).collect();
    steps.extend([(1, 2400), (2, 2401), (1, 70), (12, 71)]);
    causal([2, 1, 8, 8], Storage::F32, &steps).check();
}

#[test]
fn no_mask_means_every_query_sees_every_key() {
    for width in [64, 80] {
        let mut graph = Graph::default();
        let inputs = [2, 1, 1].map(|count| graph.floats(dims![2, count, New, width]));
        // The scale makes scores large enough to overflow a softmax that did not subtract their maximum.
        graph.outputs = vec![graph.attention(Attention::full(3.0), inputs, Extras::NONE).unwrap()];
        let kernels = [&BOTH_PATHS[..], &["map"]].concat();
        Case { tolerance: 1e-4, ..Case::new(graph, &[(5, 0), (247, 0), (256, 0)], &kernels) }.check();
    }
}

/// Each row of the batch has its own offset and length, some queries see no key, and some keys are masked out.
#[test]
fn windows_masks_caps_and_sinks() {
    for (before, after, with_sinks) in [(Some(40), Some(0), false), (Some(0), Some(3), true), (None, None, false)] {
        let mut graph = Graph::default();
        let [q, k, v] =
            [dims![3, 4, New, 24], dims![3, 2, 150, 24], dims![3, 2, 150, 12]].map(|shape| graph.floats(shape));
        let (bias, sinks, row) = (graph.floats(dims![3, 1, New, 150]), graph.floats(dims![4]), Expr::index(0));
        let mask =
            graph.map_to(DType::F32, (bias.less(-1.0) | Expr::index(2).equals(1)).select(f32::NEG_INFINITY, bias));
        let rows = graph.tabulate(DType::I32, &dims![3, 2], Expr::index(1).select(&row * 70 + 2, &row * 60 - 3));
        let extras = Extras { rows: rows.ok(), mask: mask.ok(), sinks: with_sinks.then_some(sinks) };
        let form = Attention { before, after, softcap: with_sinks.then_some(Float(1.5)), ..Attention::full(0.3) };
        let shifted = Attention { offset: Dim::int(145) - New, ..form.clone() };
        graph.outputs = vec![
            graph.attention(form, [q, k, v], extras).unwrap(),
            graph.attention(shifted, [q, k, v], Extras::NONE).unwrap(),
        ];
        Case::new(graph, &[(3, 0), (70, 0)], &[&BOTH_PATHS[..], &["map"]].concat()).check();
    }
}

#[test]
fn rotations_alone_and_into_a_cache() {
    let forms = [
        (false, 64, 32, Storage::F16),
        (true, 64, 32, Storage::F32),
        (false, 10, 3, Storage::F32),
        (true, 22, 5, Storage::F16),
    ];
    for ((interleaved, width, pairs, storage), per_column) in forms.into_iter().zip([false, true, true, false]) {
        let (mut graph, rope) = (Graph::default(), Rope { interleaved, per_column });
        let [q, k, v] = [3, 2, 2].map(|count| heads(&mut graph, count, width));
        let [cos, sin] = graph.angles(if per_column { 2 * pairs } else { pairs });
        let [keys, values] = [0, 1].map(|index| graph.state_for(k, index, storage).unwrap());
        let fused = graph.add(Op::RopeAppend { rope, epsilons: None }, &[q, k, v, cos, sin, keys, values]).unwrap();
        graph.updates = vec![fused.port(1), fused.port(2)];
        graph.outputs = vec![graph.add(Op::Rope(rope), &[k, cos, sin]).unwrap(), fused, fused.port(1), fused.port(2)];
        Case {
            tolerance: tolerance(storage),
            ..Case::new(graph, &[(5, 0), (1, 5), (2, 6)], &["rope", "rope_append", "map"])
        }
        .check();
    }
}

/// With three buffers to read, the gains would be one binding too many.
#[test]
fn norms_of_the_heads_before_their_rotation() {
    for (width, is_packed) in [(160, true), (6, true), (16, false)] {
        let mut graph = Graph::default();
        let (packed, own) = (heads(&mut graph, 5, width), heads(&mut graph, 2, width));
        let (q, k) = (
            graph.slice(packed, 1, 0, 3).unwrap(),
            if is_packed { graph.slice(packed, 1, 3, 2).unwrap() } else { own },
        );
        let (v, [cos, sin], gains) =
            (heads(&mut graph, 2, width), graph.angles(width / 2), graph.floats(dims![2, width]));
        let [keys, values] = [0, 1].map(|index| graph.state_for(k, index, Storage::F32).unwrap());
        let op = Op::RopeAppend { rope: Rope::by_pairs(false), epsilons: Some([Float(0.1), Float(0.7)]) };
        let fused = graph.add(op, &[q, k, v, cos, sin, keys, values, gains]).unwrap();
        (graph.outputs, graph.updates) = (vec![fused, fused.port(1)], vec![fused.port(1), fused.port(2)]);
        let kernels: &[_] = if is_packed { &["rope_append.normed", "map"] } else { &["norm", "rope_append", "map"] };
        Case::new(graph, &[(5, 0), (1, 5)], kernels).check();
    }
}

#[test]
fn a_state_that_is_not_written_in_place_is_copied() {
    for storage in [Storage::F32, Storage::F16] {
        let mut graph = Graph::default();
        let x = heads(&mut graph, 3, 6);
        graph.outputs = vec![cached(&mut graph, x, storage, Op::Concat { axis: TOKEN_AXIS })];
        Case { tolerance: tolerance(storage), ..Case::new(graph, &[(4, 0), (1, 4), (3, 2)], &["map", "append"]) }
            .check();
    }
}

#[test]
fn steps_and_context_shrink_to_fit_a_binding() {
    // A token takes 1 KiB of queries and 128 bytes of cache.
    let graph = causal([4, 1, 64, 64], Storage::F16, &[]).graph;
    let session = on_gpu(&graph, Bindings::step(512, 10_000), true, Some(300 << 10));
    assert_eq!(session.bounds(), Bindings::step(256, 2400 - 256));
}
