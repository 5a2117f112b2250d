use lanecast_ir::Symbol::Past;
use lanecast_ir::{AttentionForm, Expr, Extras, Float, LinearAttention, Rope, Storage, TOKEN_AXIS};

use super::*;

fn like(graph: &mut Graph, x: Value) -> Value {
    graph.test_input(graph.dtype(x), graph.sizes(x))
}

fn tables(graph: &mut Graph, x: Value, shape: Vec<Dim>) -> [Value; 2] {
    [(); 2].map(|()| graph.test_input(graph.dtype(x), shape.clone()))
}

fn the_attention(graph: &Graph) -> AttentionForm {
    graph
        .nodes()
        .iter()
        .find_map(|node| if let Op::Attention(attrs) = &*node.op { Some(attrs.clone()) } else { None })
        .unwrap()
}

#[test]
fn rope_in_halves_or_interleaved_and_in_either_layout() {
    for (index, (mut graph, x, swap)) in variants().enumerate() {
        let heads = graph.split_heads(x, 2).unwrap();
        let interleaved = index % 2 == 1;
        let width = graph.ty(heads).width().unwrap();
        let (x, shape) = if index < 2 {
            (heads, dims![New, width])
        } else {
            (graph.move_axis(heads, 1, 2).unwrap(), dims![1, New, 1, width])
        };
        let [turned, backwards] = [false, true].map(|backwards| graph.turned(x, interleaved, backwards));
        let angles = tables(&mut graph, x, shape);
        graph.outputs = vec![graph.spelled_rope(x, turned, angles, swap)];
        assert_eq!(ops(&fires("rope", &graph, 1)), "Rope");
        declines_if_shared("rope", &graph, turned);
        graph.outputs = vec![graph.spelled_rope(x, backwards, angles, swap)];
        declines("rope", &graph, "swapped");
        let per_head = [like(&mut graph, x), like(&mut graph, x)];
        graph.outputs = vec![graph.spelled_rope(x, turned, per_head, swap)];
        declines("rope", &graph, "every head");
    }
}

#[test]
fn rope_by_halves_of_a_part_of_each_head() {
    for (mut graph, x, swap) in variants() {
        let heads = graph.split_heads(x, 2).unwrap();
        let rest = graph.slice(heads, 3, 12, &graph.shape(heads)[3] - 12).unwrap();
        let front = graph.slice(heads, 3, 0, 12).unwrap();
        let [cos, sin] = tables(&mut graph, x, dims![New, 6]);
        let [a, b] = [0, 6].map(|start| graph.slice(front, 3, start, 6).unwrap());
        let halves =
            [graph.node(a * cos - b * sin), graph.node(if swap { sin * a + cos * b } else { b * cos + a * sin })];
        let rotated = graph.concat(&halves, 3).unwrap();
        graph.outputs = vec![graph.concat(&[rotated, rest], 3).unwrap()];
        assert_eq!(ops(&fires("rope", &graph, 2)), "Rope");
        graph.outputs = vec![graph.concat(&[rest, rotated], 3).unwrap()];
        assert_eq!(ops(&fires("rope", &graph, 1)), "Rope Concat");
        graph.outputs = vec![graph.concat(&[halves[1], halves[0]], 3).unwrap()];
        declines("rope", &graph, "");
    }
}

#[test]
fn attention_with_scales_a_cap_and_masks() {
    for (index, (mut graph, x, swap)) in variants().enumerate() {
        let q = if index == 1 { x } else { graph.split_heads(x, 4).unwrap() };
        let k = like(&mut graph, q);
        let v = like(&mut graph, q);
        let bias = graph.test_input(graph.dtype(x), dims![New, New]);
        // The first query sees no key.
        let q = graph.scaled(q, 0.5, swap);
        let seen = graph.by_positions([New.into(), Dim::ZERO], |key, query| key.less(query));
        let mut attend = |fill: f32| {
            graph.spelled_attention([q, k, v], |graph, products| {
                let divisor = graph.number(4.0, x);
                let fill = graph.number(fill, x);
                let scaled = graph.node(products / divisor);
                let squashed = graph.node(scaled.tanh());
                let capped = graph.scaled(squashed, 3.0, swap);
                let biased = graph.plus(capped, bias, swap);
                graph.map_to(graph.dtype(x), seen.select(biased, fill)).unwrap()
            })
        };
        let [y, weights] = attend(-60_000.0);
        let [mild, _] = attend(-3.0);
        graph.outputs = vec![y];
        assert_eq!(ops(&fires("attention", &graph, 1)), "Map Map Attention");
        declines_if_shared("attention", &graph, weights);
        for y in [mild, graph.spelled_attention([q, k, v], |graph, products| graph.node(products.sin()))[0]] {
            graph.outputs = vec![y];
            declines("attention", &graph, "more than a matmul");
        }
    }
}

#[test]
fn attention_with_heads_too_wide_for_the_kernels_stays_spelled_out() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![1, New, 513]);
    graph.outputs = vec![graph.spelled_attention([x; 3], |_, products| products)[0]];
    declines("attention", &graph, "too wide");
}

#[test]
fn heads_that_are_repeated_alike_are_shared() {
    for (kv_heads, (mut graph, x, _)) in [1, 2, 4, 2].into_iter().zip(variants()) {
        let q = graph.split_heads(x, 8).unwrap();
        let few = graph.slice(q, 1, 0, kv_heads).unwrap();
        let [k, v] = [like(&mut graph, few), like(&mut graph, few)].map(|x| graph.repeated(x, 8 / kv_heads));
        let attend = |graph: &mut Graph, k, v| {
            graph.outputs = vec![graph.attention(AttentionForm::full(0.3), [q, k, v], Extras::NONE).unwrap()]
        };
        attend(&mut graph, k, v);
        let shared = fires("repeat-kv", &graph, 1);
        assert!(shared.shape(shared.inputs(shared.outputs[0])[1])[1].is(kv_heads as i64));
        attend(&mut graph, k, q);
        declines("repeat-kv", &graph, "alike");

        // Here head `h` is the `h % kv_heads`-th, and not the `h / times`-th.
        let apart = graph.unsqueeze(few, 1).unwrap();
        let wide = graph.expand(apart, &[&dims![1, 8 / kv_heads], &graph.shape(few)[1..]].concat()).unwrap();
        let tiled = graph.reshape(wide, &graph.sizes(q)).unwrap();
        attend(&mut graph, tiled, tiled);
        declines("repeat-kv", &graph, "");
    }
}

#[test]
fn a_mask_of_positions_becomes_a_reach() {
    type Sees = fn(Value, Value) -> Expr;
    let cases: [(Sees, f32, _); 9] = [
        (|key, query| key.less_or_equal(query), f32::NEG_INFINITY, Some((None, Some(0)))),
        (|key, query| !(key - query).greater(0), f32::MIN, Some((None, Some(0)))),
        (|key, query| key.greater(query - 4) & (query + 1).greater(key), -65_504.0, Some((Some(3), Some(0)))),
        (|key, _| key.greater_or_equal(0), f32::MIN, Some((None, None))),
        (|key, query| key.less_or_equal(query), -5.0, None),
        (|key, query| key.less(query), f32::MIN, None),
        (|key, query| key.greater_or_equal(query), f32::MIN, None),
        (|key, query| key.less_or_equal(query) & key.greater(0), f32::MIN, None),
        (|key, query| key.less_or_equal(query) & !(key.less(query - 1) & key.greater(query - 4)), f32::MIN, None),
    ];
    for ((sees, fill, reach), (mut graph, x, _)) in
        cases.into_iter().zip(variants().chain(variants()).chain(variants()))
    {
        let q = graph.split_heads(x, 2).unwrap();
        let kv = graph.test_input(graph.dtype(x), dims![1, 2, Dim::total(), &graph.shape(q)[3]]);
        let flags = graph.by_positions([New.into(), Past.into()], sees);
        let one = graph.numbers(DType::Bool, &[], [Dim::ONE]).unwrap();
        let all_valid = graph.expand(one, &[Dim::total()]).unwrap();
        let fed = graph.test_input(DType::Bool, vec![Dim::total()]);
        for valid in [all_valid, fed] {
            let mask = graph.map_to(DType::F32, (flags & valid).select(0.0, fill)).ok();
            graph.outputs = [0.3, 0.4]
                .map(|scale| {
                    graph.attention(AttentionForm::full(scale), [q, kv, kv], Extras { mask, ..Extras::NONE }).unwrap()
                })
                .into();
            if reach.is_none() || valid == fed {
                declines("causal-mask", &graph, "no band");
                continue;
            }
            let optimized = fires("causal-mask", &graph, 1);
            let attrs = the_attention(&optimized);
            assert_eq!((&ops(&optimized)[..], Some((attrs.before, attrs.after))), ("Attention Attention", reach));
        }
    }
}

#[test]
fn the_cache_is_written_in_place_with_the_norms_and_the_rotations() {
    for (mut graph, x, normed) in variants() {
        let v = graph.split_heads(x, 2).unwrap();
        let [cos, sin] = graph.angles(8);
        let other = like(&mut graph, v);
        let [q, k] = [v, other].map(|mut x| {
            if normed {
                let by_token = graph.move_axis(x, 1, 2).unwrap();
                let norm_weight = graph.row_for(x);
                let y = graph.norm(by_token, norm_weight, if x == v { 0.1 } else { 0.5 }).unwrap();
                x = graph.move_axis(y, 2, 1).unwrap();
            }
            graph.add(Op::Rope(Rope::by_pairs(normed)), &[x, cos, sin]).unwrap()
        });
        for (index, x) in [k, v].into_iter().enumerate() {
            let state = graph.state_for(x, index, Storage::F32).unwrap();
            let all = graph.concat(&[state, x], TOKEN_AXIS).unwrap();
            graph.updates.push(all);
        }
        graph.outputs = vec![graph.attend([q, graph.updates[0], graph.updates[1]], 0.2)];
        let appending = fires("kv-cache", &graph, 2);
        assert_eq!(ops(&fires("rope-cache", &appending, 1)), "RopeAppend Attention");
        let mut shared = graph.clone();
        shared.outputs.push(k);
        declines("rope-cache", &after("kv-cache", &shared).0, "another reader");
        let turned_back = graph.add(Op::Rope(Rope::by_pairs(normed)), &[v, sin, cos]).unwrap();
        graph.outputs = vec![graph.attend([turned_back, graph.updates[0], graph.updates[1]], 0.2)];
        declines("rope-cache", &after("kv-cache", &graph).0, "different tables");
        graph.updates.swap(0, 1);
        declines("kv-cache", &graph, "next step's cache");
        graph.updates[0] = k;
        assert!(optimize(&graph, PassSettings::default()).err().unwrap().message.contains("state 0 must become"));
    }
}

#[test]
fn gates_go_into_their_linear_attention() {
    for (index, (mut graph, x, swap)) in variants().enumerate() {
        let v = graph.split_heads(x, 4).unwrap();
        let dtype = graph.dtype(x);
        let k = graph.scaled(v, 0.2, false);
        let width = graph.ty(v).width().unwrap();
        let [a, b] = tables(&mut graph, x, dims![1, New, 4]);
        let [log, bias] = [(); 2].map(|()| graph.weights(dtype, &[4]));
        let beta = graph.node(b.sigmoid());
        let rate = graph.node(log.exp());
        let sum = graph.plus(a, bias, swap);
        let soft = graph.node(sum.softplus());
        let negative = graph.node(-rate);
        let unsigned = graph.times(rate, soft, swap);
        let decay = if index == 0 { graph.node(-unsigned) } else { graph.times(negative, soft, swap) };
        let state = graph.test_input(dtype, dims![1, 4, width, width]);
        let attrs = LinearAttention {
            scale: Float(0.5),
            has_decay: true,
            has_beta: true,
            has_gates: false,
            squashes_beta: false,
            has_trail: false,
        };
        let attend = |graph: &mut Graph, gates: [Value; 2]| {
            let [decay, beta] = gates.map(|gate| graph.split_heads(gate, 4).unwrap());
            let y = graph.add(Op::LinearAttention(attrs), &[v, k, v, state, decay, beta]).unwrap();
            graph.outputs = vec![y, y.port(1)];
        };
        attend(&mut graph, [decay, beta]);
        assert_eq!(ops(&fires("linear-attention-gates", &graph, 1)).matches("Map").count(), 3 + usize::from(index > 0));
        let precomputed = after("fold-weights", &graph).0;
        assert_eq!(ops(&fires("linear-attention-gates", &precomputed, 1)), "Map LinearAttention");

        attend(&mut graph, [decay, b]);
        declines_if_shared("linear-attention-gates", &graph, soft);
        attend(&mut graph, [a, beta]);
        declines_if_shared("linear-attention-gates", &graph, beta);
        let per_token = graph.times(soft, b, swap);
        attend(&mut graph, [per_token, b]);
        declines("linear-attention-gates", &graph, "each head");
    }
}
