use lanecast_io::encoding::Encoding;
use lanecast_io::weight::Weight;
use lanecast_ir::Symbol::{New, Past};
use lanecast_ir::{
    AttentionForm, Bindings, DType, Dim, Expr, Extras, Float, Graph, MatMul, Math, Op, Rope, Storage, TOKEN_AXIS,
    Value, dims,
};
use lanecast_plan::{Capabilities, Plan};
use lanecast_testing::{Spelled, TestGraph, error, weight};

use super::{Adapter, KernelTest};

const BOTH_PATHS: [&str; 3] = ["attention_vector", "attention_merge", "attention_tile"];

pub const STORAGES: [Storage; 5] = [Storage::F32, Storage::F16, Storage::BF16, Storage::Codes(8), Storage::Codes(4)];

/// A device may round to f16 towards zero where the interpreter rounds to nearest, and its division
/// may put a value that is near a tie on the next code.
pub fn tolerance(storage: Storage) -> f32 {
    if matches!(storage, Storage::F16 | Storage::Codes(_)) { 2e-3 } else { 1e-5 }
}

fn heads(graph: &mut Graph, count: usize, width: usize) -> Value {
    let x = graph.floats(dims![1, New, count * width]);
    graph.split_heads(x, count).unwrap()
}

pub fn cached(graph: &mut Graph, x: Value, storage: Storage, op: Op) -> Value {
    let state = graph.state_for(x, graph.updates.len(), storage).unwrap();
    let all = graph.add(op, &[state, x]).unwrap();
    graph.updates.push(all);
    all
}

pub fn causal(
    [q_heads, kv_heads, k_width, v_width]: [usize; 4],
    storage: Storage,
    steps: &[(usize, usize)],
) -> KernelTest {
    let mut graph = Graph::default();
    let q = heads(&mut graph, q_heads, k_width);
    let [k, v] = [k_width, v_width].map(|width| {
        let x = heads(&mut graph, kv_heads, width);
        cached(&mut graph, x, storage, Op::Append)
    });
    graph.outputs = vec![graph.attend([q, k, v], 1.0 / (k_width as f32).sqrt())];
    KernelTest {
        tolerance: tolerance(storage),
        ..KernelTest::new(graph, steps, &[&BOTH_PATHS[..], &["append"]].concat())
    }
}

/// Whether heads or tokens are outermost in the result shows only at some ratios.
#[test]
fn head_ratios_and_sizes() {
    let shapes = [[2, 2, 16, 16], [4, 2, 40, 72], [9, 3, 64, 64], [6, 1, 80, 80], [8, 1, 6, 7], [1, 1, 512, 512]];
    for (shape, storage) in shapes.into_iter().zip([Storage::F32, Storage::F16].into_iter().cycle()) {
        causal(shape, storage, &[(1, 0), (35, 1), (1, 36), (8, 37), (33, 45), (3, 78)]).check();
    }
}

#[test]
fn thirty_three_queries_on_513_keys() {
    for storage in STORAGES {
        causal([2, 1, 32, 32], storage, &[(480, 0), (33, 480), (1, 513)]).check();
    }
}

/// Multi-head latent attention: one cache of 576, whose first 512 columns are the values too.
fn latent(storage: Storage, steps: &[(usize, usize)]) -> KernelTest {
    let mut graph = Graph::default();
    let [q, k] = [5, 1].map(|count| heads(&mut graph, count, 576));
    let k = cached(&mut graph, k, storage, Op::Append);
    assert!(matches!(graph.op(graph.inputs(k)[0]), Op::State { storage: own, .. } if *own == storage));
    let v = graph.slice(k, 3, 0, 512).unwrap();
    graph.outputs = vec![graph.attend([q, k, v], 0.04)];
    KernelTest {
        tolerance: tolerance(storage),
        ..KernelTest::new(graph, steps, &[&BOTH_PATHS[..], &["append"]].concat())
    }
}

#[test]
fn keys_of_576_that_hold_their_values() {
    for storage in STORAGES {
        KernelTest { adapters: vec![Adapter::Subgroups], ..latent(storage, &[(130, 0), (1, 130), (3, 131)]) }.check();
    }
}

#[test]
#[ignore = "needs matrix units"]
fn keys_of_576_on_matrix_units() {
    let kernels = vec!["append".into(), "attention_matrix".into()];
    KernelTest { adapters: vec![Adapter::MatrixUnits], kernels, ..latent(Storage::F16, &[(70, 0), (33, 70)]) }.check();
}

#[test]
fn a_window_that_stays_in_its_chunk() {
    let mut graph = Graph::default();
    let [q, k, v] = [4, 2, 2].map(|count| heads(&mut graph, count, 16));
    let [k, v] = [k, v].map(|x| cached(&mut graph, x, Storage::F32, Op::Append));
    let attrs = AttentionForm { before: Some(149), is_chunked: true, ..AttentionForm::causal(0.3) };
    graph.outputs = vec![graph.attention(attrs, [q, k, v], Extras::NONE).unwrap()];
    let steps = [(140, 0), (1, 140), (8, 141), (3, 149), (140, 152), (70, 292), (140, 362), (1, 502)];
    KernelTest::new(graph, &steps, &[&BOTH_PATHS[..], &["append", "map"]].concat()).check();
}

/// It grows twice, has more key tiles than splits for two queries, and is then cut back.
#[test]
fn a_cache_that_grows_over_many_turns() {
    let mut steps: Vec<_> = (0..6).map(|turn| (400, turn * 400)).collect();
    steps.extend([(1, 2400), (2, 2401), (1, 70), (12, 71)]);
    let adapters = vec![Adapter::Trusting, Adapter::Baseline];
    KernelTest { adapters, ..causal([8, 8, 8, 8], Storage::F32, &steps) }.check();
}

#[test]
fn no_mask_means_every_query_sees_every_key() {
    for width in [64, 80] {
        let mut graph = Graph::default();
        let inputs = [2, 1, 1].map(|count| graph.floats(dims![2, count, New, width]));
        // The scale makes scores large enough to overflow a softmax that did not subtract their maximum.
        graph.outputs = vec![graph.attention(AttentionForm::full(3.0), inputs, Extras::NONE).unwrap()];
        let kernels = [&BOTH_PATHS[..], &["map"]].concat();
        KernelTest { tolerance: 1e-4, ..KernelTest::new(graph, &[(5, 0), (247, 0), (256, 0)], &kernels) }.check();
    }
}

/// Each row of the batch has its own offset and length, some queries see no key, and some keys are masked out.
#[test]
fn windows_masks_caps_and_sinks() {
    for (before, after, with_sinks) in [(Some(40), Some(0), false), (Some(0), Some(3), true), (None, None, false)] {
        let mut graph = Graph::default();
        let [q, k, v] =
            [dims![3, 4, New, 24], dims![3, 2, 150, 24], dims![3, 2, 150, 12]].map(|shape| graph.floats(shape));
        let bias = graph.floats(dims![3, 1, New, 150]);
        let sinks = graph.floats(dims![4]);
        let row = Expr::index(0);
        let mask =
            graph.map_to(DType::F32, (bias.less(-1.0) | Expr::index(2).equals(1)).select(f32::NEG_INFINITY, bias));
        let rows = graph.tabulate(DType::I32, &dims![3, 2], Expr::index(1).select(&row * 70 + 2, &row * 60 - 3));
        let extras = Extras { rows: rows.ok(), mask: mask.ok(), sinks: with_sinks.then_some(sinks), slopes: None };
        let attrs =
            AttentionForm { before, after, softcap: with_sinks.then_some(Float(1.5)), ..AttentionForm::full(0.3) };
        let shifted = AttentionForm { offset: Dim::int(145) - New, ..attrs.clone() };
        graph.outputs = vec![
            graph.attention(attrs, [q, k, v], extras).unwrap(),
            graph.attention(shifted, [q, k, v], Extras::NONE).unwrap(),
        ];
        KernelTest::new(graph, &[(3, 0), (70, 0)], &[&BOTH_PATHS[..], &["map"]].concat()).check();
    }
}

#[test]
fn rotations_alone_and_into_a_cache() {
    let forms = [
        (false, 64, 32, Storage::F16),
        (true, 64, 32, Storage::F32),
        (false, 10, 3, Storage::F32),
        (true, 22, 5, Storage::BF16),
        (false, 160, 80, Storage::Codes(8)),
        (true, 40, 10, Storage::Codes(4)),
    ];
    for ((interleaved, width, pairs, storage), per_column) in
        forms.into_iter().zip([false, true, true, false, false, true])
    {
        let mut graph = Graph::default();
        let rope = Rope { interleaved, per_column };
        let [q, k, v] = [3, 2, 2].map(|count| heads(&mut graph, count, width));
        let [cos, sin] = graph.angles(if per_column { 2 * pairs } else { pairs });
        let [keys, values] = [0, 1].map(|index| graph.state_for(k, index, storage).unwrap());
        let fused = graph.add(Op::RopeAppend { rope, epsilons: None }, &[q, k, v, cos, sin, keys, values]).unwrap();
        graph.updates = vec![fused.port(1), fused.port(2)];
        graph.outputs = vec![graph.add(Op::Rope(rope), &[k, cos, sin]).unwrap(), fused, fused.port(1), fused.port(2)];
        KernelTest {
            tolerance: tolerance(storage),
            ..KernelTest::new(graph, &[(5, 0), (1, 5), (2, 6)], &["rope", "rope_append", "map"])
        }
        .check();
    }
}

/// One token's matmul writes the caches itself. The second cache is a ring, which wraps around.
#[test]
fn rotations_as_a_matmul_stores_its_result() {
    let forms = [(false, 12, Storage::F16, None), (true, 4, Storage::F32, Some(3)), (false, 12, Storage::BF16, None)];
    for (index, (interleaved, pairs, storage, before)) in forms.into_iter().enumerate() {
        let mut graph = Graph::default();
        let parts = [(Encoding::Q4_0, 120), (Encoding::Q8_0, 48)].map(|(format, rows)| weight(format, rows, 64, 3));
        let x = graph.floats(dims![1, New, 64]);
        let x = graph.node(x * 0.1);
        let matrix = graph.matrix(Weight::stack(parts.into()), DType::F32).unwrap();
        let attrs = MatMul { biased: index == 1, norm: (index == 2).then_some(Float(9.0)), gate: None };
        let vectors = [(attrs.biased, 168), (attrs.norm.is_some(), 64)].into_iter().filter(|&(is_read, _)| is_read);
        let inputs: Vec<_> =
            [x, matrix].into_iter().chain(vectors.map(|(_, width)| graph.norm_weight(width))).collect();
        let product = graph.add(Op::MatMul(attrs), &inputs).unwrap();
        let packed = graph.split_heads(product, 7).unwrap();
        let [q, k, v] = [(0, 3), (3, 2), (5, 2)].map(|(first, count)| graph.slice(packed, 1, first, count).unwrap());
        let [cos, sin] = graph.angles(pairs);
        let [keys, values] = [0, 1].map(|index| graph.state_for(k, index, storage).unwrap());
        let op = Op::RopeAppend { rope: Rope::by_pairs(interleaved), epsilons: None };
        let fused = graph.add(op, &[q, k, v, cos, sin, keys, values]).unwrap();
        graph.updates = vec![fused.port(1), fused.port(2)];
        let two_heads = graph.slice(fused, 1, 1, 2).unwrap();
        let attrs = AttentionForm { before, ..AttentionForm::causal(0.2) };
        let attended = graph.attention(attrs, [two_heads, fused.port(1), fused.port(2)], Extras::NONE).unwrap();
        graph.outputs = vec![fused, attended];
        let matvec = ["matvec.q4_0+q8_0", "matvec.biased.q4_0+q8_0", "matvec.normed.q4_0+q8_0"][index];
        let kernels = [&format!("{matvec}.rotated"), "map", "attention_vector", "attention_merge"];
        let steps: Vec<_> = (0..if before.is_some() { 140 } else { 3 }).map(|past| (1, past)).collect();
        let case = KernelTest::new(graph, &steps, &kernels[..if before.is_some() { 3 } else { 4 }]);
        KernelTest { tolerance: tolerance(storage), adapters: vec![Adapter::Subgroups], ..case }.check();
    }
}

/// In one loop, lavapipe would leave out most of the keys. The batch is too large for the keys to be split.
#[test]
fn forty_thousand_keys_are_taken_in_rounds() {
    for (batch, queries, kernel) in [(1, 9, "attention_tile"), (32, 8, "attention_vector")] {
        let keys = if batch == 1 { 40_000 } else { 9000 };
        let width = if batch == 1 { 128 } else { 4 };
        let mut graph = Graph::default();
        let q = graph.floats(dims![batch, 1, queries, width]);
        let [k, v] = [(); 2].map(|()| graph.floats(dims![batch, 1, keys, width]));
        let extras = Extras { sinks: Some(graph.floats(dims![1])), ..Extras::NONE };
        graph.outputs = vec![graph.attention(AttentionForm::full(0.2), [q, k, v], extras).unwrap()];
        KernelTest {
            adapters: vec![Adapter::Subgroups],
            tolerance: 1e-4,
            ..KernelTest::new(graph, &[(1, 0)], &[kernel])
        }
        .check();
    }
}

/// With three buffers to read, the norm weights would be one binding too many.
#[test]
fn norms_of_the_heads_before_their_rotation() {
    for (width, is_packed) in [(160, true), (6, true), (16, false)] {
        let mut graph = Graph::default();
        let packed = heads(&mut graph, 5, width);
        let own = heads(&mut graph, 2, width);
        let q = graph.slice(packed, 1, 0, 3).unwrap();
        let k = if is_packed { graph.slice(packed, 1, 3, 2).unwrap() } else { own };
        let v = heads(&mut graph, 2, width);
        let [cos, sin] = graph.angles(width / 2);
        let norm_weights = graph.floats(dims![2, width]);
        let [keys, values] = [0, 1].map(|index| graph.state_for(k, index, Storage::F32).unwrap());
        let op = Op::RopeAppend { rope: Rope::by_pairs(false), epsilons: Some([Float(0.1), Float(0.7)]) };
        let fused = graph.add(op, &[q, k, v, cos, sin, keys, values, norm_weights]).unwrap();
        graph.outputs = vec![fused, fused.port(1)];
        graph.updates = vec![fused.port(1), fused.port(2)];
        let kernels: &[_] = if is_packed { &["rope_append.normed", "map"] } else { &["norm", "rope_append", "map"] };
        KernelTest::new(graph, &[(5, 0), (1, 5)], kernels).check();
    }
}

#[test]
fn a_state_that_is_not_written_in_place_is_copied() {
    for storage in STORAGES {
        let mut graph = Graph::default();
        let x = heads(&mut graph, 3, 6);
        graph.outputs = vec![cached(&mut graph, x, storage, Op::Concat { axis: TOKEN_AXIS })];
        KernelTest {
            tolerance: tolerance(storage),
            ..KernelTest::new(graph, &[(4, 0), (1, 4), (3, 2)], &["map", "append"])
        }
        .check();
    }
}

#[test]
fn steps_and_context_shrink_to_fit_a_binding() {
    // A token takes 1 KiB of queries and 128 bytes of cache.
    let case = KernelTest { binding_limit: Some(300 << 10), ..causal([4, 1, 64, 64], Storage::F16, &[(512, 10_000)]) };
    assert_eq!(case.on_gpu(Adapter::Baseline).bounds(), Bindings::step(256, 2400 - 256));
}

#[test]
fn a_cache_larger_than_a_binding_is_split_by_heads() {
    for (storage, token_bytes) in [(Storage::F32, 128), (Storage::Codes(8), 36)] {
        let mut graph = Graph::default();
        let [q, k, v] = [6, 3, 3].map(|count| heads(&mut graph, count, 32));
        let [cos, sin] = graph.angles(2);
        let [keys, values] = [0, 1].map(|index| graph.state_for(k, index, storage).unwrap());
        let op = Op::RopeAppend { rope: Rope::by_pairs(false), epsilons: None };
        let fused = graph.add(op, &[q, k, v, cos, sin, keys, values]).unwrap();
        graph.updates = vec![fused.port(1), fused.port(2)];
        let values = cached(&mut graph, v, storage, Op::Append);
        let mask = graph.floats(dims![6, 1, Dim::total()]);
        let sinks = graph.floats(dims![6]);
        let extras = Extras { mask: Some(mask), sinks: Some(sinks), ..Extras::NONE };
        graph.outputs = vec![
            graph.attend([fused, fused.port(1), fused.port(2)], 0.2),
            graph.attention(AttentionForm::causal(0.2), [q, fused.port(1), values], extras).unwrap(),
        ];
        let steps: Vec<_> = (0..30).map(|turn| (50, turn * 50)).chain([(1, 1500), (2, 1900)]).collect();
        let kernels = [&BOTH_PATHS[..], &["rope_append", "append", "map"]].concat();
        // It holds two of the three heads.
        let binding_limit = Some(2 * 1950 * token_bytes);
        let case =
            KernelTest { binding_limit, tolerance: tolerance(storage), ..KernelTest::new(graph, &steps, &kernels) };
        let session = case.on_gpu(Adapter::Baseline);
        assert_eq!(session.bounds(), case.bounds());
        assert_eq!(session.kernels(1).iter().filter(|&&name| name == "rope_append").count(), 2);
        case.check();
    }
}

/// Two windows read one cache, which is split by heads. It wraps around in prompts and at single tokens, and is
/// cut back as far as it can be.
#[test]
fn a_cache_that_only_windows_read_is_a_ring() {
    const PERIOD: usize = 70 + 50 + 128;
    for storage in STORAGES {
        let mut graph = Graph::default();
        let [q, k, v] = [3, 3, 3].map(|count| heads(&mut graph, count, 40));
        let [cos, sin] = graph.angles(2);
        let [keys, values] = [0, 1].map(|index| graph.state_for(k, index, storage).unwrap());
        let op = Op::RopeAppend { rope: Rope::by_pairs(false), epsilons: None };
        let fused = graph.add(op, &[q, k, v, cos, sin, keys, values]).unwrap();
        graph.updates = vec![fused.port(1), fused.port(2)];
        let values = cached(&mut graph, v, storage, Op::Append);
        for (before, values) in [(70, fused.port(2)), (70, values), (3, values)] {
            let attrs = AttentionForm { before: Some(before), ..AttentionForm::causal(0.2) };
            let y = graph.attention(attrs, [fused, fused.port(1), values], Extras::NONE).unwrap();
            graph.outputs.push(y);
        }
        let prompts = (0..9).map(|turn| (50, turn * 50));
        let steps: Vec<_> = prompts.chain([(45, 450), (1, 495), (1, 496), (8, 497), (50, 505 - 178), (3, 0)]).collect();
        let kernels = ["attention_vector", "attention_tile", "rope_append", "append", "map"];
        let case = KernelTest { tolerance: tolerance(storage), ..KernelTest::new(graph, &steps, &kernels) };
        let plan = Plan::new(&case.graph, Capabilities::plain(128 << 20), case.bounds()).unwrap();
        let bytes = |past| {
            plan.persistent
                .caches
                .values()
                .map(|cache| cache.buffer)
                .map(|it| plan.persistent.sizes[it].at(Bindings::step(0, past)))
                .sum::<u64>()
        };
        assert!(bytes(PERIOD - 1) < bytes(PERIOD) && bytes(PERIOD) == bytes(100_000));
        // In f32 it holds two of the three heads.
        KernelTest { binding_limit: Some(2 * 160 * PERIOD as u64), ..case }.check();
    }
}

#[test]
fn a_cache_that_anything_else_reads_keeps_all_its_tokens() {
    let is_ring = |also: fn(&mut Graph, [Value; 3]) -> Value| {
        let mut graph = Graph::default();
        let q = heads(&mut graph, 1, 8);
        let all = cached(&mut graph, q, Storage::F32, Op::Append);
        let windowed = graph.attention(
            AttentionForm { before: Some(9), ..AttentionForm::causal(1.0) },
            [q, all, all],
            Extras::NONE,
        );
        graph.outputs = vec![windowed.unwrap(), also(&mut graph, [q, all, all])];
        let plan = Plan::new(&graph, Capabilities::plain(128 << 20), Bindings::step(8, 4096)).unwrap();
        plan.persistent.rings.shortest_past(4096) > 0
    };
    assert!(is_ring(|_, [q, ..]| q));
    assert!(!is_ring(|_, [_, all, _]| all));
    assert!(!is_ring(|graph, [_, all, _]| graph.map(all * 2.0).unwrap()));
    assert!(!is_ring(|graph, [_, all, _]| graph.inputs(all)[0]));
    assert!(!is_ring(|graph, qkv| graph.attend(qkv, 1.0)));
    // This window stays at the first tokens.
    assert!(!is_ring(|graph, qkv| {
        graph.attention(AttentionForm { before: Some(9), ..AttentionForm::full(1.0) }, qkv, Extras::NONE).unwrap()
    }));
}

#[test]
fn a_cache_filled_over_turns_equals_a_fresh_one() {
    for storage in [Storage::F16, Storage::Codes(4)] {
        let mut graph = Graph::default();
        let position = Expr::index(2) + Dim::from(Past);
        let [q, k, v] = [(4, 0.7), (2, 1.3), (2, 2.9)].map(|(count, pitch)| {
            let wave = ((&position + Expr::index(1) * 7.0) * pitch * (Expr::index(3) + 1.0)).sin();
            graph.tabulate(DType::F32, &dims![1, count, New, 40], wave).unwrap()
        });
        let [k, v] = [k, v].map(|x| cached(&mut graph, x, storage, Op::Append));
        graph.outputs = vec![graph.attend([q, k, v], 0.3)];
        let [fresh, turns] =
            [&[(1100, 0)][..], &[(500, 0), (1, 500), (560, 501), (5, 1061), (34, 1066)]].map(|steps| {
                let case = KernelTest::new(graph.clone(), steps, &[]);
                case.run(&mut *case.on_gpu(Adapter::Subgroups)).concat()
            });
        assert!(error(&turns, &fresh) < 1e-5);
    }
}

#[test]
fn a_row_that_is_all_masked_gives_zeros() {
    let mut graph = Graph::default();
    let inputs = [2, 1, 1].map(|count| graph.floats(dims![1, count, New, 16]));
    let mask = graph.numbers(DType::F32, &[1], [f32::NEG_INFINITY]).ok();
    graph.outputs = vec![graph.attention(AttentionForm::full(0.3), inputs, Extras { mask, ..Extras::NONE }).unwrap()];
    let case = KernelTest::new(graph, &[(3, 0), (40, 0)], &[]);
    assert!(case.run(&mut *case.on_gpu(Adapter::Baseline)).concat().iter().all(|value| value.float() == 0.0));
}

#[test]
fn a_long_dispatch_is_cut_into_submissions() {
    KernelTest { work_limit: Some(300_000), ..causal([4, 2, 32, 32], Storage::F32, &[(200, 0), (8, 200), (1, 208)]) }
        .check();
}

/// It is also more workgroups than an axis of the grid takes.
#[test]
fn a_large_batch_needs_no_scratch() {
    let mut graph = Graph::default();
    let inputs = [1, 3, 3].map(|tokens| graph.floats(dims![66_000, 1, tokens, 4]));
    graph.outputs = vec![graph.attention(AttentionForm::full(0.5), inputs, Extras::NONE).unwrap()];
    KernelTest { adapters: vec![Adapter::Subgroups], ..KernelTest::new(graph, &[(1, 0)], &["attention_vector"]) }
        .check();
}

#[test]
fn scratch_does_not_grow_with_the_context() {
    let graph = causal([4, 2, 64, 64], Storage::F16, &[]).graph;
    let [short, long] = [4096, 32_768].map(|past| {
        let plan = Plan::new(&graph, Capabilities::plain(128 << 20), Bindings::step(512, past)).unwrap();
        plan.sizes(plan.bounds).skip(plan.persistent.sizes.len()).sum::<u64>()
    });
    assert_eq!(short, long);
}

#[test]
#[ignore = "needs matrix units"]
fn thirty_three_queries_on_513_keys_on_matrix_units() {
    for storage in [Storage::F16, Storage::Codes(8), Storage::Codes(4)] {
        let case = causal([2, 1, 80, 40], storage, &[(480, 0), (33, 480)]);
        let kernels = vec!["append".into(), "attention_matrix".into()];
        KernelTest { adapters: vec![Adapter::MatrixUnits], kernels, ..case }.check();
    }
}
