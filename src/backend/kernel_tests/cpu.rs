//! What is particular to the CPU backend. `KernelTest` runs it on all the cases of the GPU's kernels too.

use std::pin::pin;

use futures_lite::future::poll_once;
use lanecast_cpu::{Cpu, Isa};
use lanecast_io::encoding::{Conversion, Encoding, FORMATS, NBits, Zeros};
use lanecast_ir::Symbol::{New, Past};
use lanecast_ir::{
    Bindings, Conv, DType, Dim, Expr, Gate, Graph, MatMul, Math, Op, Reducer, Scalar, Storage, Value, dims,
};
use lanecast_testing::{Spelled, TestGraph, error, run_step, uniform, weight};
use pollster::block_on;

use super::{KernelTest, batch, load};
use crate::{Device, Place, Session, Step, TensorMap};

fn check(graph: Graph, steps: &[(usize, usize)], tolerance: f32) {
    KernelTest { adapters: Vec::new(), tolerance, integers: -300..300, ..KernelTest::new(graph, steps, &[]) }.check();
}

/// With a narrow cache, a graph's matmuls may round their activations.
fn add_cache(graph: &mut Graph, storage: Storage) {
    let x = graph.floats(dims![1, 1, New, 2]);
    let past = graph.state_for(x, 0, storage).unwrap();
    let all = graph.add(Op::Append, &[past, x]).unwrap();
    graph.updates.push(all);
}

fn encodings() -> impl Iterator<Item = (Encoding, usize)> {
    use Conversion::{BF16, F16, F32};
    let layouts = [
        (4, 32, false, F32, Zeros::Constant(8)),
        (4, 64, false, F16, Zeros::Packed),
        (4, 128, false, BF16, Zeros::Floats(F16)),
        (4, 32, true, F16, Zeros::Constant(0)),
        (4, 16, false, F32, Zeros::Packed),
        (8, 32, false, F16, Zeros::Constant(128)),
        (8, 64, true, F32, Zeros::Packed),
        (2, 32, false, F32, Zeros::Constant(2)),
    ];
    let nbits =
        layouts.map(|(bits, block, signed, scales, zeros)| NBits { bits, block, padded: true, signed, scales, zeros });
    let floats = [Encoding::F32, Encoding::F16, Encoding::BF16].into_iter().flat_map(|it| [(it, 37), (it, 768)]);
    floats.chain(FORMATS.into_iter().map(Encoding::Blocks).chain(nbits.map(Encoding::NBits)).map(|it| (it, 768)))
}

#[test]
fn every_format_multiplies_and_is_looked_up_with_each_rounding() {
    for (index, (encoding, cols)) in encodings().enumerate() {
        let matrix = weight(encoding, 142, cols, 3);
        // Rounding to 8 bits moves each activation by up to 1/254 of its unit's largest.
        let coarse = if encoding.bears_int8() { 1e-2 } else { 1e-4 };
        let few = &[(1, 0), (2, 0), (3, 0), (7, 0)][..];
        let many = &[(15, 0)][..];
        let cases = [
            (Storage::F32, few, 1e-5),
            (Storage::F32, many, 1e-5),
            (Storage::F16, few, 1e-4),
            (Storage::BF16, many, 1e-4),
            (Storage::F16, many, coarse),
        ];
        for (storage, steps, tolerance) in cases {
            let mut graph = Graph::default();
            let x = graph.floats(dims![New, cols]);
            let x = graph.node(x * 0.1);
            let table = graph.matrix(matrix.clone(), DType::F32).unwrap();
            let attrs = MatMul { gate: (index % 3 == 0).then_some(Gate::Silu), biased: true, norm: None };
            let bias = graph.norm_weight(142);
            let rows = graph.test_input(DType::I32, dims![New]);
            graph.outputs = vec![
                graph.add(Op::MatMul(attrs), &[x, table, bias]).unwrap(),
                graph.add(Op::Gather, &[table, rows]).unwrap(),
            ];
            add_cache(&mut graph, storage);
            check(graph, steps, tolerance);
        }
    }
}

/// A tensor of floats, or bytes less a zero point.
fn factor(graph: &mut Graph, dtype: DType, shape: Vec<Dim>, is_constant: bool) -> Value {
    let cols = shape[shape.len() - 1].fixed().unwrap();
    let encoding = if dtype.is_float() { Encoding::F32 } else { Encoding::Raw(1) };
    match is_constant {
        true => graph
            .constant(weight(encoding, Dim::product(&shape).fixed().unwrap() / cols, cols, 1), dtype, shape)
            .unwrap(),
        false => graph.test_input(dtype, shape),
    }
}

fn centred(graph: &mut Graph, x: Value) -> Value {
    let zero = graph.test_input(graph.dtype(x), Vec::new());
    graph.map_to(DType::I32, x - zero).unwrap()
}

#[test]
fn random_convolutions() {
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let dtype = if seed % 4 == 0 { DType::U8 } else { DType::F32 };
        let groups = rng.usize(1..4);
        let rank = rng.usize(1..4);
        let mut sizes = |most: usize| [0, 1, 2].map(|axis| if axis + rank < 3 { 1 } else { rng.usize(1..=most) });
        let [input, output, taps, strides, dilations, padding] =
            [24 / rank, 40 / rank / rank, 4, 4, 3, 5].map(&mut sizes);
        let mut graph = Graph::default();
        let shape = |first: usize, second: usize, rest: [usize; 3]| {
            [first, second].into_iter().chain(rest).map(Dim::from).collect()
        };
        let channels = rng.usize(1..6);
        let filters = groups * [1, 3, 35][rng.usize(..3)];
        let x = factor(&mut graph, dtype, shape(rng.usize(1..3), groups * channels, input), false);
        let x = if dtype.is_float() { x } else { centred(&mut graph, x) };
        let weights = factor(&mut graph, dtype, shape(filters, channels, taps), rng.bool());
        let bias = graph.test_input(dtype.widened(), dims![filters]);
        let padding = padding.map(|padding| Dim::from(padding - 1));
        let attrs = Conv { groups, strides, dilations, padding, output: output.map(Dim::from), transposed: rng.bool() };
        graph.outputs = vec![graph.add(Op::Conv(attrs.into()), &[x, weights, bias]).unwrap()];
        check(graph, &[(1, 0); 2], 1e-5);
    }
}

#[test]
fn products_of_bytes_are_exact() {
    for seed in 0..64 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let [rows, depth, cols] = [20, 1100, 150].map(|most| rng.usize(1..most));
        let [left, right] = [1, 2].map(|bit| if seed & bit == 0 { DType::U8 } else { DType::I8 });
        let mut graph = Graph::default();
        let a = factor(&mut graph, left, dims![rows, depth], false);
        let a = if seed & 4 == 0 { a } else { centred(&mut graph, a) };
        let b = factor(&mut graph, right, dims![depth, cols], seed & 8 == 0);
        graph.outputs = vec![graph.add(Op::BatchMatMul, &[a, b]).unwrap()];
        check(graph, &[(1, 0); 2], 0.0);
    }
}

#[test]
fn random_chains_of_views_and_reductions() {
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut graph = Graph::default();
        let dtype = [DType::F32, DType::F16, DType::I32, DType::I64, DType::U8][rng.usize(..5)];
        let mut x = graph.test_input(dtype, [4, 6, 2, 20].map(Dim::from).into());
        for _ in 0..5 {
            let mut shape = graph.sizes(x);
            let axis = rng.usize(..shape.len());
            let size = shape[axis].fixed().unwrap();
            x = match rng.usize(..5) {
                0 => graph.move_axis(x, axis, rng.usize(..shape.len())),
                1 => graph.slice(x, axis, size / 3, size - size / 3),
                2 => graph.concat(&[x, x], axis),
                3 => {
                    graph.over(x, &[axis], [Reducer::Sum, Reducer::Max, Reducer::Min][rng.usize(..3)], |x| (*x).into())
                }
                _ => {
                    rng.shuffle(&mut shape);
                    graph.reshape(x, &shape)
                }
            }
            .unwrap();
            graph.outputs.push(x);
        }
        check(graph, &[(1, 0)], 1e-5);
    }
}

/// The interpreter's are from the platform's library, mostly in f64.
#[test]
fn functions_are_within_a_few_units_of_the_last_place() {
    type Function = fn(&Value) -> Expr;
    let functions: [(Function, f32); 11] = [
        (Math::exp, 0.0),
        (Math::expm1, 0.0),
        (Math::log, 0.0),
        (Math::log1p, 0.0),
        (Math::tanh, 0.0),
        (Math::erf, 0.0),
        (Math::sigmoid, 2e-38),
        (Math::sin, 1e-10),
        (Math::cos, 1e-10),
        (|x| x.cast(DType::F16), 0.0),
        (|x| x.cast(DType::BF16), 0.0),
    ];
    let sizes = (0..0x7f80_0000).step_by(100_003).map(f32::from_bits);
    let special = [0.0, f32::INFINITY, f32::NAN, 65504.0, 65519.996, 65520.0, 2f32.powi(-25), 3.0 * 2f32.powi(-25)];
    let all: Vec<f32> = sizes.chain(special).flat_map(|x| [x, -x]).collect();
    let mut graph = Graph::default();
    let x = graph.floats(dims![all.len()]);
    graph.outputs = functions.iter().map(|(function, _)| graph.map_to(DType::F32, function(&x)).unwrap()).collect();
    let at = Bindings::default();
    let run = |device| run_step(&mut *load(device, &graph, at), at, &TensorMap::new().with("0", &all), functions.len());
    let expected = run(Device::interpreter());
    for isa in Isa::all() {
        for (index, (got, want)) in run(Device::Cpu(Cpu::with(isa))).iter().zip(&expected).enumerate() {
            for ((got, want), x) in got.values::<f32>().into_iter().zip(want.values::<f32>()).zip(&all) {
                let is_near = (got - want).abs() <= 6e-7 * want.abs() + functions[index].1 + 3e-45;
                assert!(
                    got == want || is_near || (got.is_nan() && want.is_nan()),
                    "{}: {index} of {x} is {got}, not {want}",
                    isa.name
                );
            }
        }
    }
}

fn three_slots(isa: Isa, graph: &Graph) -> [Box<dyn Session>; 3] {
    let bounds = Bindings { slots: 3, ..Bindings::step(160, batch::CONTEXT) };
    let mut first = load(Device::Cpu(Cpu::with(isa)), graph, bounds);
    let forks = first.slot().unwrap().forks();
    [first, block_on(forks(1)).unwrap(), block_on(forks(2)).unwrap()]
}

fn tokens(count: usize, seed: usize) -> TensorMap {
    let rng = &mut fastrand::Rng::with_seed(seed as u64);
    TensorMap::new().with("0", &Vec::from_iter((0..count * batch::WIDTH).map(|_| uniform(rng))))
}

#[test]
fn a_step_gives_the_same_bits_in_any_batch() {
    let graph = batch::block(Storage::F16, Some(40));
    for isa in Isa::all() {
        let [mut together, mut alone] = [(); 2].map(|()| three_slots(isa, &graph));
        let mut pasts = [0; 3];
        for round in batch::ROUNDS {
            let mut wanted = Vec::new();
            for slot in (0..3).filter(|&slot| round[slot] > 0) {
                let at = Bindings::step(round[slot], pasts[slot]);
                let inputs = &tokens(at.new, at.past + slot);
                block_on(together[slot].slot().unwrap().hold(Step { at, inputs, outputs: &[Place::Host; 2] })).unwrap();
                wanted.push((slot, run_step(&mut *alone[slot], at, inputs, 2)));
                pasts[slot] += at.new;
            }
            for (slot, wanted) in wanted {
                for (got, wanted) in block_on(together[slot].receive()).unwrap().unwrap().iter().zip(&wanted) {
                    assert!(got.bytes() == wanted.bytes(), "{}, slot {slot} of {round:?}", isa.name);
                }
            }
        }
    }
}

/// Matmuls read what stays in place, what outgrows its block, and a row that moves with the position.
#[test]
fn a_plan_goes_on_from_position_to_position() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![1, 1, New, 32]);
    let past = graph.state_for(x, 0, Storage::F32).unwrap();
    let all = graph.add(Op::Append, &[past, x]).unwrap();
    let doubled = graph.node(all * 2.0);
    let peak = graph.over(doubled, &[2], Reducer::Max, |&x| x.into()).unwrap();
    let table = graph.matrix(weight(Encoding::F32, 600, 32, 1), DType::F32).unwrap();
    let row = graph.slice(table, 0, Past, New).unwrap();
    let project = |x| graph.project(x, weight(Encoding::F32, 32, 32, 2)).unwrap();
    graph.outputs = [x, peak, doubled, row].map(project).into();
    graph.updates = vec![all];
    let steps: Vec<_> = (0..300).chain(7..20).map(|past| (1, past)).collect();
    check(graph, &steps, 1e-5);
}

/// A running sum of the input, by way of a product that takes many slices of work.
fn slow_recurrence() -> Graph {
    let mut graph = Graph::default();
    let x = graph.floats(dims![1, 1, batch::WIDTH]);
    let past = graph.add(Op::Recurrent { index: 0, ty: graph.ty(x).clone() }, &[]).unwrap();
    let sum = graph.node(past + x);
    let threads = std::thread::available_parallelism().unwrap().get();
    let many = graph.expand(sum, &dims![64 * threads, 256, batch::WIDTH]).unwrap();
    let matrix = graph.matrix(weight(Encoding::F32, batch::WIDTH, batch::WIDTH, 0), DType::F32).unwrap();
    let matrix = graph.expand(matrix, &dims![64 * threads, batch::WIDTH, batch::WIDTH]).unwrap();
    let product = graph.add(Op::BatchMatMul, &[many, matrix]).unwrap();
    graph.outputs = vec![sum, product];
    graph.updates = vec![sum];
    graph
}

#[test]
fn a_step_that_is_dropped_or_withdrawn_leaves_no_trace() {
    let [mut first, mut second, _] = three_slots(Isa::all()[0], &slow_recurrence());
    let inputs = &tokens(1, 0);
    let step = |past| Step { at: Bindings::step(1, past), inputs, outputs: &[Place::Host] };
    let times_the_input = |session: &mut Box<dyn Session>, times: f32| {
        let [got, x] =
            [&block_on(session.receive()).unwrap().unwrap()[0], inputs.find("0").unwrap()].map(|it| it.values::<f32>());
        let got: Vec<_> = got.into_iter().map(Scalar::from).collect();
        assert!(error(&got, &Vec::from_iter(x.into_iter().map(|x| (x * times).into()))) < 1e-6);
    };
    block_on(first.submit(step(0))).unwrap();
    times_the_input(&mut first, 1.0);
    assert!(block_on(poll_once(first.submit(step(1)))).is_none());
    assert!(block_on(first.receive()).unwrap().is_none());

    // The first slot's step is withdrawn while the second slot runs both.
    block_on(first.slot().unwrap().hold(step(1))).unwrap();
    block_on(second.slot().unwrap().hold(step(0))).unwrap();
    {
        let mut running = pin!(second.slot().unwrap().release());
        assert!(block_on(poll_once(&mut running)).is_none());
        assert!(first.slot().unwrap().withdraw());
        block_on(running).unwrap();
    }
    times_the_input(&mut second, 1.0);
    assert!(block_on(first.receive()).unwrap().is_none());

    // The slot that runs both is cancelled, and the other starts again.
    block_on(first.slot().unwrap().hold(step(1))).unwrap();
    assert!(block_on(poll_once(second.submit(step(1)))).is_none());
    times_the_input(&mut first, 2.0);
    assert!(block_on(second.receive()).unwrap().is_none());
    block_on(second.submit(step(1))).unwrap();
    times_the_input(&mut second, 2.0);
}
