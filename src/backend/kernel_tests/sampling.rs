use lanecast_ir::Symbol::New;
use lanecast_ir::session::TensorMap;
use lanecast_ir::{Bindings, DType, Dim, Graph, NO_TOKEN, Op, Penalties, Sampling, dims};
use lanecast_testing::{TestGraph, uniform};

use super::{Adapter, KernelTest, load, run_step};
use crate::{Device, Session};

const ALL: Sampling = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0xdead_beef };
const GREEDY: Sampling = Sampling { temperature: 0.0, ..ALL };

/// The interpreter, then the GPU with subgroups and without.
fn sessions(vocabulary: usize) -> [Box<dyn Session>; 3] {
    let mut graph = Graph::default();
    let inputs = [
        graph.floats(dims![vocabulary]),
        graph.floats(dims![Sampling::LENGTH]),
        graph.test_input(DType::I32, dims![1]),
    ];
    graph.outputs = vec![graph.add(Op::Sample { position: Dim::total() }, &inputs).unwrap()];
    let bounds = Bindings::step(1, 1000);
    let on_gpu = |adapter| KernelTest::new(graph.clone(), &[(bounds.new, bounds.past)], &[]).on_gpu(adapter);
    let sessions = [load(Device::interpreter(), &graph, bounds), on_gpu(Adapter::Subgroups), on_gpu(Adapter::Baseline)];
    assert_eq!(sessions[1].kernels(1), ["sample_peaks.subgroups", "sample.subgroups"]);
    assert_eq!(sessions[2].kernels(1), ["sample_peaks", "sample"]);
    sessions
}

fn draw(session: &mut dyn Session, logits: &[f32], sampling: Sampling, past: usize) -> i32 {
    let inputs = TensorMap::new().with("0", logits).with("1", &sampling.encode()).with("2", &[0]);
    run_step(session, Bindings::step(1, past), &inputs, 1)[0].values()[0]
}

#[test]
fn draws_follow_the_filtered_distribution() {
    const DRAWS: usize = 600;
    let tokens = [700, 3, 256, 511];
    let probabilities = [0.4f32, 0.3, 0.2, 0.1];
    let mut logits = vec![-80.0; 701];
    tokens.iter().zip(probabilities).for_each(|(&token, probability)| logits[token] = probability.ln() + 5.0);
    let cases = [
        (ALL, [4.0, 3.0, 2.0, 1.0]),
        (Sampling { temperature: 0.5, ..ALL }, [16.0, 9.0, 4.0, 1.0]),
        (Sampling { top_k: 3, ..ALL }, [4.0, 3.0, 2.0, 0.0]),
        (Sampling { top_p: 0.75, ..ALL }, [4.0, 3.0, 2.0, 0.0]),
        // Among the top three, the first two already have 7/9.
        (Sampling { top_k: 3, top_p: 0.75, ..ALL }, [4.0, 3.0, 0.0, 0.0]),
        (Sampling { min_p: 0.6, ..ALL }, [4.0, 3.0, 0.0, 0.0]),
        (Sampling { top_p: 0.0, ..ALL }, [1.0, 0.0, 0.0, 0.0]),
    ];
    let [mut session, ..] = sessions(logits.len());
    for (sampling, weights) in cases {
        let drawn: Vec<i32> = (0..DRAWS).map(|past| draw(&mut *session, &logits, sampling, past)).collect();
        let counts = tokens.map(|token| drawn.iter().filter(|&&drawn| drawn == token as i32).count());
        assert_eq!(counts.iter().sum::<usize>(), DRAWS);
        for (count, weight) in counts.into_iter().zip(weights) {
            let p = weight / weights.iter().sum::<f32>();
            let mean = p * DRAWS as f32;
            let deviation = (p * (1.0 - p) * DRAWS as f32).sqrt();
            assert!((count as f32 - mean).abs() <= 3.5 * deviation, "{sampling:?}: {counts:?}");
        }
    }
}

#[test]
fn the_gpu_draws_the_tokens_that_the_interpreter_draws() {
    let settings = [
        GREEDY,
        ALL,
        Sampling { temperature: 50.0, top_k: 2, ..ALL },
        Sampling { top_k: 40, top_p: 0.9, ..ALL },
        Sampling { temperature: 0.7, top_p: 0.3, seed: 1, ..ALL },
        Sampling { temperature: 2.0, top_k: 1 << 24, min_p: 0.5, ..ALL },
        Sampling { top_p: 0.0, ..ALL },
        Sampling { top_k: 300, top_p: 0.5, ..ALL },
        Sampling { temperature: 1e-6, top_p: 0.9, ..ALL },
    ];
    let mut rng = fastrand::Rng::with_seed(11);
    // The last has more blocks than the workgroup has threads.
    for (vocabulary, rounds) in [(5, 10), (1001, 20), (70_001, 2)] {
        let mut sessions = sessions(vocabulary);
        for (past, &sampling) in settings.iter().cycle().take(rounds * settings.len()).enumerate() {
            let logits: Vec<f32> = (0..vocabulary).map(|_| uniform(&mut rng).powi(3) * 9.0).collect();
            let tokens = sessions.each_mut().map(|session| draw(&mut **session, &logits, sampling, past));
            assert_eq!(tokens, [tokens[0]; 3], "{sampling:?} among {vocabulary}");
        }
    }
}

#[test]
fn greedy_takes_the_first_of_equals_and_no_logit_may_be_infinite() {
    for mut session in sessions(1001) {
        let mut logits = vec![-3.0; 1001];
        logits[300] = -1.0;
        logits[301] = -1.0;
        logits[1000] = -1.0;
        assert_eq!(draw(&mut *session, &logits, GREEDY, 0), 300);
        let mut lowest = vec![f32::MIN; 1001];
        assert!(draw(&mut *session, &lowest, Sampling { top_p: 0.5, ..ALL }, 0) >= 0);
        lowest[9] = f32::MAX;
        assert_eq!(draw(&mut *session, &lowest, Sampling { top_k: 5, top_p: 0.5, ..ALL }, 0), 9);
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            logits[777] = bad;
            assert_eq!([GREEDY, ALL].map(|sampling| draw(&mut *session, &logits, sampling, 0)), [NO_TOKEN; 2]);
        }
    }
}

#[test]
fn the_gpu_penalizes_several_rows_as_the_interpreter_does() {
    const VOCABULARY: usize = 601;
    let mut graph = Graph::default();
    let inputs = [
        graph.floats(dims![1, New, VOCABULARY]),
        graph.floats(dims![Sampling::LENGTH + Penalties::LENGTH]),
        graph.test_input(DType::I32, dims![1, New]),
        graph.floats(dims![VOCABULARY]),
        graph.test_input(DType::I32, dims![VOCABULARY.div_ceil(32)]),
    ];
    graph.outputs = vec![graph.add(Op::Sample { position: Dim::total() }, &inputs).unwrap()];
    let bounds = Bindings::step(8, 1000);
    let on_gpu = |adapter| KernelTest::new(graph.clone(), &[(bounds.new, bounds.past)], &[]).on_gpu(adapter);
    let mut sessions =
        [load(Device::interpreter(), &graph, bounds), on_gpu(Adapter::Subgroups), on_gpu(Adapter::Baseline)];
    let none = Penalties::NONE;
    let cases = [
        none,
        Penalties { repetition: 2.0, window: 20, ..none },
        Penalties { repetition: 0.5, ..none },
        Penalties { presence: 1.0, frequency: -0.3, reply: 7, ..none },
        Penalties { is_biased: true, ..none },
        Penalties { is_masked: true, ..none },
    ];
    let mut rng = fastrand::Rng::with_seed(3);
    let mut past = 0;
    // The sequence grows past one token for each thread, and is cut back now and then.
    for (round, penalties) in cases.iter().cycle().take(120).enumerate() {
        let new = rng.usize(1..=8);
        let mut floats = |count| Vec::from_iter((0..count).map(|_| uniform(&mut rng)));
        let inputs = TensorMap::new()
            .with("0", &floats(new * VOCABULARY))
            .with("1", &[&GREEDY.encode()[..], &penalties.encode()].concat())
            .with("3", &floats(VOCABULARY))
            .with("2", &Vec::from_iter((0..new).map(|_| rng.u32(..VOCABULARY as u32))))
            .with("4", &Vec::from_iter((0..VOCABULARY.div_ceil(32)).map(|_| rng.u32(..))));
        let at = Bindings::step(new, past);
        let tokens = sessions.each_mut().map(|session| run_step(&mut **session, at, &inputs, 1)[0].values::<i32>());
        assert!(tokens.iter().all(|own| *own == tokens[0]), "{penalties:?} at {at:?}: {tokens:?}");
        past += if round % 5 == 4 { 1 } else { new };
    }
}
