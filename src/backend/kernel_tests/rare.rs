//! The lightning indexer, sparse attention and Sinkhorn's iteration, each also against its decomposition.

use lanecast_ir::Symbol::{New, Past};
use lanecast_ir::{DType, Dim, Expr, Float, Graph, Math, Op, RareOp, Reducer, Storage, Value, dims};
use lanecast_testing::{Spelled, TestGraph};

use super::attention::{STORAGES, cached, tolerance};
use super::{Adapter, KernelTest, load};
use crate::Device;

/// `build` gets whether to use the fused op.
fn check(build: impl Fn(bool) -> Graph, case: impl Fn(Graph) -> KernelTest) {
    let [fused, spelled] = [true, false].map(|is_fused| case(build(is_fused)));
    let interpreter = |case: &KernelTest| load(Device::interpreter(), &case.graph, case.bounds());
    let expected = spelled.run(&mut *interpreter(&spelled));
    fused.compare(&mut *interpreter(&fused), &expected, 1e-5, "the decomposition");
    fused.check();
}

fn position() -> Expr {
    Expr::index(2) + Dim::from(Past)
}

/// Heads that lie between other columns.
fn strided(graph: &mut Graph, x: Value, count: usize, width: usize) -> Value {
    let heads = graph.split_heads(x, count).unwrap();
    graph.slice(heads, 3, 4, width).unwrap()
}

/// Small integers, so that every cache holds them exactly and many scores are equal.
fn indexer(graph: &mut Graph, [heads, width, chosen]: [usize; 3], storage: Storage, is_fused: bool) -> Value {
    const STRIDE: usize = 4;
    let shapes = [dims![1, New, heads * (width + 8)], dims![1, 1, New, width], dims![1, New, heads]];
    let [q, k, weights] = shapes.map(|shape| graph.floats(shape));
    let [q, weights] = [q, weights].map(|x| graph.node((x * 0.4).round()));
    let q = strided(graph, q, heads, width);
    let extreme = if storage == Storage::Codes(8) { 127.0 } else { -8.0 };
    let k = graph.node((Expr::index(3) % 32).equals(0).select(extreme, (k * 0.5).round()));
    let k = cached(graph, k, storage, Op::Append);
    if is_fused {
        return graph.add(Op::Rare(RareOp::Indexer { stride: STRIDE, chosen }), &[q, k, weights]).unwrap();
    }

    let mut sum =
        |shape: &[Dim], over: Dim, term: Expr| graph.reduce(Reducer::Sum, DType::F32, [shape, &[over]], term).unwrap();
    let [zero, head, query, key, other] = &std::array::from_fn(Expr::index);
    let by_key = dims![1, 1, New, Dim::total()];
    let term = q.at([zero, head, query, other]) * k.at([zero, zero, key, other]);
    let products = sum(&dims![1, heads, New, Dim::total()], width.into(), term);
    let term = products.at([zero, other, query, key]).maximum(0.0) * weights.at([zero, query, other]);
    let scores = sum(&by_key, heads.into(), term);
    let is_candidate = |key: &Expr| (key % STRIDE as i32).equals(STRIDE as i32 - 1) & key.less_or_equal(position());
    let [own, rival] = [key, other].map(|key| scores.at([zero, zero, query, key]));
    let is_better = other.less(key).select(rival.greater_or_equal(&own), rival.greater(&own));
    let ranks = sum(&by_key, Dim::total(), (is_candidate(other) & is_better).select(1.0, 0.0));
    let is_chosen = is_candidate(other) & ranks.at([zero, zero, query, other]).less(chosen as f32);
    let places = sum(&by_key, Dim::total(), (&is_chosen & other.less(key)).select(1.0, 0.0));
    let is_here = is_chosen & places.at([zero, zero, query, other]).equals(key.cast(DType::F32));
    let found = sum(&dims![1, 1, New, chosen], Dim::total(), is_here.select(other.cast(DType::F32) + 1.0, 0.0));
    graph.map_to(DType::I32, (found - 1.0).cast(DType::I32)).unwrap()
}

const INDEXER_KERNELS: [&str; 4] = ["map", "append", "indexer_scores", "indexer_select"];

#[test]
fn the_indexer_with_32_and_64_heads_on_each_cache() {
    for (storage, heads) in STORAGES.into_iter().zip([32, 64].into_iter().cycle()) {
        let build = |is_fused| {
            let mut graph = Graph::default();
            graph.outputs = vec![indexer(&mut graph, [heads, 128, 5], storage, is_fused)];
            graph
        };
        let steps = [(2, 0), (35, 2), (1, 37), (3, 38)];
        check(build, |graph| KernelTest { tolerance: 0.0, ..KernelTest::new(graph, &steps, &INDEXER_KERNELS) });
    }
}

/// The last workgroup of the scores has one key, and each thread of the selection has several.
#[test]
fn the_indexer_on_many_keys() {
    let mut graph = Graph::default();
    graph.outputs = vec![indexer(&mut graph, [3, 10, 300], Storage::F16, true)];
    let steps = [(510, 0), (510, 510), (510, 1020), (510, 1530), (11, 2040), (1, 2051)];
    let case = KernelTest::new(graph, &steps, &INDEXER_KERNELS);
    KernelTest { tolerance: 0.0, adapters: vec![Adapter::Subgroups], ..case }.check();
}

/// A query's positions are every third token before it, less its KV head's number, so some are negative.
fn sparse_attention(
    graph: &mut Graph,
    [heads, kv_heads, width, count, window]: [usize; 5],
    storage: Storage,
    is_fused: bool,
) -> Value {
    let q = graph.floats(dims![1, New, heads * (width + 8)]);
    let q = strided(graph, q, heads, width);
    let [k, other] = [(); 2].map(|()| {
        let x = graph.floats(dims![1, kv_heads, New, width]);
        cached(graph, x, storage, Op::Append)
    });
    let v = if window > 0 { k } else { other };
    let sinks = graph.floats(dims![heads]);
    let scale = (width as f32).sqrt().recip();
    if is_fused {
        let positions = position() - Expr::index(3) * 3 - Expr::index(1);
        let positions = graph.tabulate(DType::I32, &dims![1, kv_heads, New, count], positions).unwrap();
        let inputs = [q, k, v, positions, other, sinks];
        let op = Op::Rare(RareOp::SparseAttention { scale: Float(scale), window });
        return graph.add(op, &inputs[..if window > 0 { 6 } else { 4 }]).unwrap();
    }

    // The keys are one of zeros for the sink, the first cache and the second.
    let zeros = graph.tabulate(DType::F32, &dims![1, kv_heads, 1, width], 0.0).unwrap();
    let [k, v] = [k, v].map(|far| {
        let all = graph.concat(&[zeros, far, other], 2).unwrap();
        graph.repeated(all, heads / kv_heads)
    });
    let [head, key] = [1, 3].map(Expr::index);
    let back = position() - &head / (heads / kv_heads) as i32 - (&key - 1);
    let is_chosen = back.within(3 * count as i32) & (&back % 3).equals(0);
    let is_near = (position() - (&key - 1 - Dim::total())).within(window as i32) & key.greater(Dim::total());
    let is_seen = key.greater(Dim::total()).select(is_near, is_chosen);
    let sink = if window > 0 { sinks.at([&head]) } else { Expr::from(-1e20) };
    let adjust = |graph: &mut Graph, scores: Value| {
        graph.node(key.equals(0).select(sink, is_seen.select(scores * scale, -1e30)))
    };
    graph.spelled_attention([q, k, v], adjust)[0]
}

#[test]
fn sparse_attention_with_a_window_and_without() {
    let shapes = [[6, 1, 512, 7, 9], [4, 2, 40, 5, 0], [2, 1, 32, 140, 20], [8, 2, 64, 3, 0], [5, 1, 64, 4, 1]];
    for (shape, storage) in shapes.into_iter().zip([1, 0, 2, 3, 4].map(|index| STORAGES[index])) {
        let build = |is_fused| {
            let mut graph = Graph::default();
            graph.outputs = vec![sparse_attention(&mut graph, shape, storage, is_fused)];
            graph
        };
        // The window's cache is a ring by the last steps.
        let steps = [(3, 0), (70, 3), (1, 73), (70, 74), (70, 144), (30, 214), (1, 244)];
        let steps = &steps[..if shape[2] > 64 { 3 } else { 7 }];
        let kernels = ["map", "append", "attention_vector.sparse", "attention_merge"];
        check(build, |graph| KernelTest { tolerance: tolerance(storage), ..KernelTest::new(graph, steps, &kernels) });
    }
}

#[test]
fn sinkhorn() {
    const EPSILON: f32 = 1e-3;
    for (side, rounds) in [(4, 20), (3, 1), (8, 2)] {
        let build = |is_fused| {
            let mut graph = Graph::default();
            let x = graph.floats(dims![New, side, side + 2]);
            let x = graph.slice(x, 2, 1, side).unwrap();
            if is_fused {
                graph.outputs =
                    vec![graph.add(Op::Rare(RareOp::Sinkhorn { rounds, epsilon: Float(EPSILON) }), &[x]).unwrap()];
                return graph;
            }
            let x = graph.add(Op::Softmax { log: false }, &[x]).unwrap();
            let mut x = graph.node(x + EPSILON);
            for axis in [1, 2].into_iter().cycle().take(2 * rounds - 1) {
                let mut shape = graph.shape(x).to_vec();
                let mut at = Expr::position(3);
                (shape[axis], at[axis]) = (Dim::ONE, Expr::index(3));
                let sums = graph.reduce(Reducer::Sum, DType::F32, [&shape, &dims![side]], x.at(at)).unwrap();
                x = graph.node(x / (sums + EPSILON));
            }
            graph.outputs = vec![x];
            graph
        };
        check(build, |graph| KernelTest::new(graph, &[(1, 0), (33, 0), (70, 0)], &["sinkhorn"]));
    }
}
