//! A step of several sequences must give each what the interpreter gives it alone, on every path of the kernels.

use lanecast_io::encoding::Encoding;
use lanecast_ir::Symbol::{New, Past};
use lanecast_ir::{AttentionForm, Bindings, DType, Dim, Extras, Graph, Math, Op, Rope, Scalar, Storage, dims};
use lanecast_passes::{PassSettings, optimize};
use lanecast_testing::{TestGraph, error, uniform, weight};
use pollster::block_on;

use super::{Adapter, KernelTest, load, run_step};
use crate::{Data, Device, Place, Step, TensorMap};

pub const WIDTH: usize = 128;
pub const CONTEXT: usize = 400;

/// An attention block with its residual, and a last row whose width is no multiple of four.
pub fn block(storage: Storage, before: Option<usize>) -> Graph {
    let mut graph = Graph::default();
    let x = graph.floats(dims![1, New, WIDTH]);
    let linear = |graph: &mut Graph, x, rows, seed| {
        let matrix = graph.matrix(weight(Encoding::Q4_0, rows, WIDTH, seed), DType::F32).unwrap();
        graph.add(Op::MatMul(Default::default()), &[x, matrix]).unwrap()
    };
    let small = graph.map(x * 0.03).unwrap();
    let [q, k, v] = [(4, 0), (2, 1), (2, 2)].map(|(heads, seed)| {
        let projected = linear(&mut graph, small, heads * 32, seed);
        graph.split_heads(projected, heads).unwrap()
    });
    let [cos, sin] = [3, 4].map(|seed| {
        let table = graph.matrix(weight(Encoding::F32, CONTEXT, 16, seed), DType::F32).unwrap();
        graph.slice(table, 0, Past, New).unwrap()
    });
    let [q, k] = [q, k].map(|heads| graph.add(Op::Rope(Rope::by_pairs(false)), &[heads, cos, sin]).unwrap());
    let [k, v] = [k, v].map(|heads| {
        let past = graph.state_for(heads, graph.updates.len(), storage).unwrap();
        let all = graph.concat(&[past, heads], 2).unwrap();
        graph.updates.push(all);
        all
    });
    let heads =
        graph.attention(AttentionForm { before, ..AttentionForm::causal(0.1) }, [q, k, v], Extras::NONE).unwrap();
    let joined = graph.join_heads(heads).unwrap();
    let mixed = linear(&mut graph, joined, WIDTH, 5);
    let stream = graph.map(mixed.tanh() + small).unwrap();
    let last = graph.slice(stream, 1, Dim::from(New) - 1, 1).unwrap();
    graph.outputs = vec![stream, linear(&mut graph, last, 7, 6)];
    optimize(&graph, PassSettings::default()).unwrap().graph
}

/// Each round has the new tokens of each slot. Together they take each of the programs.
pub const ROUNDS: [[usize; 3]; 6] = [[140, 1, 9], [1, 70, 1], [1, 1, 1], [3, 1, 4], [1, 20, 1], [0, 1, 1]];

fn check(graph: Graph, adapter: Adapter, tolerance: f32, kernel: &str) {
    let bounds = Bindings { slots: 3, ..Bindings::step(160, CONTEXT) };
    let mut first = KernelTest::new(graph.clone(), &[], &[]).on_gpu_within(adapter, bounds);
    let kernels = [4, 20, 150].map(|new| first.kernels(new).join(" ")).join(" ");
    assert!(kernels.contains(kernel), "{kernels}");
    let forks = first.slot().unwrap().forks();
    let mut slots = [first, block_on(forks(1)).unwrap(), block_on(forks(2)).unwrap()];
    let mut references = [(); 3].map(|()| load(Device::interpreter(), &graph, bounds));
    let mut pasts = [0; 3];
    let mut rng = fastrand::Rng::with_seed(0);
    for round in ROUNDS {
        let mut wanted = Vec::new();
        // Not in the order of the slots.
        for slot in [2, 0, 1].into_iter().filter(|&slot| round[slot] > 0) {
            let at = Bindings::step(round[slot], pasts[slot]);
            let inputs = &TensorMap::new().with("0", &Vec::from_iter((0..at.new * WIDTH).map(|_| uniform(&mut rng))));
            block_on(slots[slot].slot().unwrap().hold(Step { at, inputs, outputs: &[Place::Host; 2] })).unwrap();
            wanted.push((slot, run_step(&mut *references[slot], at, inputs, 2)));
            pasts[slot] += at.new;
        }
        for (slot, wanted) in wanted {
            let floats = |data: &Data| Vec::from_iter(data.values::<f32>().into_iter().map(Scalar::from));
            for (got, wanted) in block_on(slots[slot].receive()).unwrap().unwrap().iter().zip(&wanted) {
                let error = error(&floats(got), &floats(wanted));
                assert!(error <= tolerance, "{adapter:?}, slot {slot} of {round:?}: off by {error}");
            }
        }
    }
}

#[test]
fn a_batch_in_floats() {
    check(block(Storage::F32, None), Adapter::Baseline, 1e-5, "rotated");
    check(block(Storage::F32, Some(40)), Adapter::Trusting, 1e-5, "rotated");
}

#[test]
fn a_batch_with_rounded_activations() {
    check(block(Storage::Codes(8), None), Adapter::Integers, 2e-2, "int8");
    check(block(Storage::F16, Some(40)), Adapter::Halves, 5e-3, "halves");
}

#[test]
#[ignore = "needs matrix units"]
fn a_batch_on_matrix_units() {
    check(block(Storage::F16, None), Adapter::MatrixUnits, 5e-3, "attention_matrix");
}

#[test]
fn a_batch_reads_each_weight_once() {
    let bounds = Bindings { slots: 8, ..Bindings::step(160, CONTEXT) };
    let capabilities = lanecast_plan::Capabilities::plain(128 << 20);
    let plan = lanecast_plan::Plan::new(&block(Storage::F16, None), capabilities, bounds).unwrap();
    let seated = |slot| Bindings {
        slots: 4,
        seat: lanecast_ir::Seat { slot, slots_before: slot, rows_before: slot, other_rows: 3, ..Default::default() },
        ..Bindings::step(1, 9)
    };
    let batch = [0, 1, 2, 3].map(seated);
    let alone = [Bindings { slots: 1, ..Bindings::step(1, 9) }];
    let matmuls = Vec::from_iter(plan.programs[1].dispatches.iter().filter(|it| it.name.starts_with("matbatch")));
    assert_eq!(matmuls.len(), 3);
    // A workgroup takes four tokens through its rows of the weight.
    assert!(matmuls.iter().all(|it| it.parameters.load(&batch).groups == it.parameters.load(&alone).groups));
}
