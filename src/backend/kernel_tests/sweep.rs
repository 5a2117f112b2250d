//! Attention with everything drawn at random. A case is one step, of a cache that earlier ones have filled.

use fastrand::Rng;
use lanecast_ir::Symbol::New;
use lanecast_ir::{AttentionForm, DType, Dim, Expr, Extras, Float, Graph, Math, Op, Storage, dims};
use lanecast_kernels::VECTOR_TOKENS;
use lanecast_testing::{Spelled, TestGraph, bounds};

use super::attention::{cached, tolerance};
use super::{Adapter, KernelTest};

const STEPS: usize = 20;

fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn case(seed: usize, storages: &[Storage], adapter: Adapter) -> KernelTest {
    let rng = &mut Rng::with_seed(seed as u64);
    let mut graph = Graph::default();
    let storage = storages[seed % storages.len()];
    let batch = rng.usize(1..4);
    let kv_heads = rng.usize(1..3);
    let widths = [16, 32, 40, 64, 72, 80, 96, 128, 256, 512];
    let heads = kv_heads * one_of(rng, &[1, 2, 3, 6, 8]);
    let k_width = widths[seed / 2 % widths.len()];
    let v_width = if rng.bool() { k_width } else { one_of(rng, &widths[..8]) };
    let q = graph.floats(dims![batch, heads, New, k_width]);
    let [k, v] = [k_width, v_width].map(|width| {
        let x = graph.floats(dims![batch, kv_heads, New, width]);
        cached(&mut graph, x, storage, Op::Append)
    });

    let noise = graph.floats(dims![one_of(rng, &[1, batch]), one_of(rng, &[1, heads]), New, Dim::total()]);
    let boolean = graph.node(noise.less(-1.0).select(f32::NEG_INFINITY, 0.0));
    // Each later row of the batch has three keys fewer.
    let valid = Expr::from(Dim::total()) - Expr::index(0) * 3;
    let rows =
        graph.tabulate(DType::I32, &dims![batch, 2], Expr::index(1).select(&valid, &valid - Dim::from(New))).unwrap();
    let sinks = graph.floats(dims![heads]);
    let slopes = graph.tabulate(DType::F32, &dims![heads], 0.05 / (Expr::index(0) + 1.0)).unwrap();
    let [rows, sinks, slopes] = [rows, sinks, slopes].map(|value| (rng.u8(..3) == 0).then_some(value));
    let extras = Extras { rows, mask: one_of(rng, &[None, None, Some(noise), Some(boolean)]), sinks, slopes };
    let attrs = AttentionForm {
        before: one_of(rng, &[None, None, Some(0), Some(37), Some(150)]),
        after: one_of(rng, &[None, Some(0), Some(0), Some(5)]),
        softcap: one_of(rng, &[None, None, Some(Float(2.5))]),
        ..AttentionForm::causal((0.5 + rng.f32()) / (k_width as f32).sqrt())
    };
    let attended = graph.attention(attrs.clone(), [q, k, v], extras).unwrap();
    graph.outputs = vec![graph.join_heads(attended).unwrap()];

    let mut filled = 0;
    let mut least = 0;
    let steps = (0..STEPS).map(|step| {
        let new = rng.usize([1..2, 2..9, 9..32, 32..70][step % 4].clone());
        let past = if rng.u8(..6) == 0 { rng.usize(..=filled).max(least) } else { filled };
        filled = past + new;
        // A window makes the cache a ring, which can be cut back at least this far.
        least = attrs.before.map_or(0, |_| least.max(filled.saturating_sub(lanecast_plan::SLACK_TOKENS)));
        (new, past)
    });
    let steps = steps.collect::<Vec<_>>();
    let graph = graph.rebuild(&Default::default()).unwrap();
    let mut kernels = vec!["append", "attention_vector", "attention_tile"];
    // One workgroup takes a window of up to 128 keys.
    let reach = attrs.before.filter(|_| rows.is_none());
    let is_split = reach.is_none_or(|before| before.min(bounds(&steps).past) + VECTOR_TOKENS > 128);
    kernels.extend(is_split.then_some("attention_merge"));
    kernels.extend((adapter == Adapter::MatrixUnits).then_some("attention_matrix"));
    kernels.extend(graph.nodes().iter().any(|node| matches!(*node.op, Op::Map { .. })).then_some("map"));
    KernelTest { adapters: vec![adapter], tolerance: tolerance(storage), ..KernelTest::new(graph, &steps, &kernels) }
}

const COARSE: [Storage; 3] = [Storage::F16, Storage::Codes(8), Storage::Codes(4)];
const ALL: [Storage; 5] = [Storage::F32, Storage::BF16, COARSE[0], COARSE[1], COARSE[2]];

fn sweep(cases: usize, storages: &[Storage], adapters: &[Adapter]) {
    for seed in 0..cases / STEPS {
        println!("seed {seed}");
        case(seed, storages, adapters[seed % adapters.len()]).check();
    }
}

#[test]
fn a_sample() {
    sweep(200, &ALL, &[Adapter::Subgroups, Adapter::Baseline]);
}

#[test]
#[ignore = "needs matrix units"]
fn a_sample_on_matrix_units() {
    sweep(120, &COARSE, &[Adapter::MatrixUnits]);
}

#[test]
#[ignore = "slow, and needs matrix units"]
fn three_thousand_cases() {
    sweep(2400, &ALL, &[Adapter::Subgroups, Adapter::Baseline, Adapter::Subgroups]);
    sweep(600, &COARSE, &[Adapter::MatrixUnits]);
}
