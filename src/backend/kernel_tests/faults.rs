//! The test at start-up, and the loss of a device.

use std::cell::RefCell;
use std::rc::Rc;

use lanecast_base::{Code, Report, Reporter, Result};
use lanecast_io::encoding::Encoding;
use lanecast_io::source::MemoryStore;
use lanecast_io::weight::Weight;
use lanecast_ir::Symbol::New;
use lanecast_ir::session::TensorMap;
use lanecast_ir::{Bindings, DType, Graph, Op, Storage, dims};
use lanecast_testing::{Spelled, TestGraph, format, run_step, weight, zeros};
use pollster::block_on;

use crate::check::{BUILD, decoder};
use crate::gpu::{Gpu, Level, Tuning};
use crate::self_test::{SelfTest, at_start_up, open_tested};
use crate::testing::load;
use crate::{Backend, Device, Place, Step};

fn gpu(level: Level) -> Rc<Gpu> {
    block_on(Gpu::open(Backend::Auto, level, false)).unwrap().into()
}

/// A lookup in Q6_K, a matmul of Q4_K and Q5_0, and a cache.
fn model(storage: Storage) -> Graph {
    let mut graph = Graph::default();
    let tokens = graph.test_input(DType::I32, dims![1, New]);
    let [table, first, second] = ["Q6_K", "Q4_K", "Q5_0"].map(|name| weight(format(name), 2, 256, 1));
    let table = graph.matrix(table, DType::F32).unwrap();
    let x = graph.add(Op::Gather, &[table, tokens]).unwrap();
    let y = graph.project(x, Weight::stack(vec![first, second])).unwrap();
    let heads = graph.split_heads(y, 1).unwrap();
    decoder::cached(&mut graph, heads, storage).unwrap();
    graph
}

#[test]
fn the_test_at_start_up_is_of_the_models_own_formats_and_cache() {
    for (storage, way) in [(Storage::F32, "exact"), (Storage::F16, "rounded")] {
        let names: Vec<_> = at_start_up(&[&model(storage)]).into_iter().map(|case| case.name).collect();
        let matmul = format!("lookup, Q6_K; {way} matmul, Q4_K; {way} matmul, Q5_0");
        assert_eq!(names.join("; "), format!("residual and RMSNorm; {matmul}; attention, {storage:?} cache; sampling"));
    }
}

fn passes_start_up(gpu: &Rc<Gpu>) {
    let test = block_on(SelfTest::recall(Rc::<MemoryStore>::default().cache(), None));
    block_on(test.run(gpu, at_start_up(&[&model(Storage::F16)]))).unwrap();
}

#[test]
fn a_sound_device_passes_the_test_at_start_up() {
    passes_start_up(&gpu(Level::Subgroups));
}

#[test]
#[ignore = "needs matrix units"]
fn so_do_matrix_units() {
    let gpu = gpu(Level::Full);
    assert!(gpu.capabilities.matrix_units.is_some());
    passes_start_up(&gpu);
}

/// On a lost device every test fails, so there it passes only by being remembered.
#[test]
fn a_pass_is_remembered_for_its_device_build_tuning_and_case_alone() {
    let entries = Rc::<MemoryStore>::default();
    let passes = |gpu: &Rc<Gpu>, identity, case| {
        let test = block_on(SelfTest::recall(entries.cache(), identity));
        block_on(test.run(gpu, vec![case])).is_ok()
    };
    let lost = gpu(Level::Plain);
    lost.device.destroy();
    assert!(!passes(&lost, Some("one"), decoder::norm()));
    assert!(entries.0.borrow().is_empty());
    assert!(passes(&gpu(Level::Plain), Some("one"), decoder::norm()));
    assert!(passes(&lost, Some("one"), decoder::norm()));

    assert!(!passes(&lost, Some("another"), decoder::norm()));
    assert!(!passes(&lost, None, decoder::norm()));
    assert!(!passes(&lost, Some("one"), decoder::lookup(Encoding::F16)));
    let defaults = lost.tuning.get();
    lost.tuning.set(Tuning { measured: true, ..defaults });
    assert!(!passes(&lost, Some("one"), decoder::norm()));
    lost.tuning.set(defaults);
    assert!(passes(&lost, Some("one"), decoder::norm()));

    let path = entries.0.borrow().keys().next().unwrap().clone();
    let text = String::from_utf8(block_on(entries.cache().get(&path)).unwrap()).unwrap();
    block_on(entries.cache().put(&path, text.replace(BUILD, "0123456789abcdef").as_bytes()));
    assert!(!passes(&lost, Some("one"), decoder::norm()));
}

/// The adapter passes for a real one, which is lost at once above the level `sound`. Also returns the warnings.
fn open_faulty(sound: Level) -> (Result<Device>, Vec<String>) {
    let open = async |level| {
        let mut gpu = Gpu::open(Backend::Auto, level, false).await?;
        gpu.info.software = false;
        if level > sound {
            gpu.device.destroy();
        }
        Ok(gpu)
    };
    let warnings = Rc::new(RefCell::new(Vec::new()));
    let heard = warnings.clone();
    let reporter = Reporter::new(move |report| {
        if let Report::Warning { message } = report {
            heard.borrow_mut().push(message);
        }
    });
    let opened =
        block_on(open_tested(open, Level::Full, &[&Graph::default()], Rc::<MemoryStore>::default(), &reporter));
    (opened.map(|(gpu, test)| Device::Gpu(gpu, Default::default(), test.map(Rc::new))), warnings.take())
}

#[test]
fn a_faulty_device_steps_down_through_the_levels_and_is_then_refused() {
    for (sound, count) in [(Level::Subgroups, 1), (Level::Plain, 2)] {
        let (device, warnings) = open_faulty(sound);
        assert_eq!((device.unwrap().info().subgroups, warnings.len()), (sound == Level::Subgroups, count));
    }
    let (device, warnings) = open_faulty(Level::Baseline);
    assert!(warnings[1].ends_with("going on without subgroups"));
    assert!(device.err().unwrap().message.contains("fails a test of its kernels"));
}

#[test]
fn a_format_that_comes_after_start_up_is_tested_when_it_is_loaded() {
    let device = open_faulty(Level::Full).0.unwrap();
    device.gpu().unwrap().device.destroy();
    let graph = model(Storage::F32);
    let reporter = Reporter::new(|_| {});
    let refusal = block_on(device.sibling().load(graph, Bindings::step(1, 1), &reporter)).err().unwrap();
    assert!(refusal.message.contains("fails a test of its kernels"), "{refusal}");
}

#[test]
fn a_lost_device_fails_each_step_and_another_can_be_opened() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![4]);
    graph.outputs = vec![graph.node(x + 1.0)];
    let lost = gpu(Level::Full);
    let at = Bindings::default();
    let mut session = load(Device::on(lost.clone()), &graph, at);
    lost.device.destroy();
    for _ in 0..2 {
        let step = async {
            session.submit(Step { at, inputs: &zeros(4), outputs: &[Place::Host] }).await?;
            session.receive().await.map(drop)
        };
        assert_eq!(block_on(step).unwrap_err().code, Code::DeviceLost);
    }
    drop(session);
    assert_eq!(lost.ledger.live.get(), 0);
    let mut session = load(Device::on(gpu(Level::Full)), &graph, at);
    assert_eq!(run_step(&mut *session, at, &zeros(4), 1)[0].values::<f32>(), [1.0; 4]);
}

#[test]
fn an_input_that_was_never_given_is_an_error() {
    let mut graph = Graph::default();
    let [a, b] = [0, 1].map(|_| graph.floats(dims![4]));
    graph.outputs = vec![graph.node(a + b)];
    let at = Bindings::default();
    for device in [Device::interpreter(), Device::cpu(), Device::on(gpu(Level::Full))] {
        let mut session = load(device, &graph, at);
        let failure = block_on(session.submit(Step { at, inputs: &zeros(4), outputs: &[Place::Host] })).unwrap_err();
        assert_eq!(failure.message, r#"input "1" of the graph has not been given"#);
    }
}

#[test]
fn the_cpu_does_not_fill_up_a_short_input() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![4]);
    graph.outputs = vec![graph.node(x + 1.0)];
    let at = Bindings::default();
    for device in [Device::interpreter(), Device::cpu()] {
        let mut session = load(device, &graph, at);
        // The second would replay the first's plan.
        run_step(&mut *session, at, &zeros(4), 1);
        let failure = block_on(session.submit(Step { at, inputs: &zeros(3), outputs: &[Place::Host] })).unwrap_err();
        assert_eq!(failure.message, r#"input "0" has 3 of its 4 elements"#);
    }
}

#[test]
fn a_missing_or_unknown_input_is_refused() {
    let mut graph = Graph::default();
    let x = graph.input("x", DType::F32, dims![1]).unwrap();
    graph.input("unread", DType::F32, dims![1]).unwrap();
    graph.outputs = vec![graph.node(x + 1.0)];
    let graph = graph.rebuild(&Default::default()).unwrap();
    let at = Bindings::default();
    let gpu = block_on(Gpu::open(Backend::Auto, Level::Full, false)).unwrap();
    for device in [Device::interpreter(), Device::cpu(), Device::on(gpu.into())] {
        let mut session = load(device, &graph, at);
        let unread = TensorMap::new().with("unread", &[0f32]);
        let complete = unread.clone().with("x", &[2f32]);
        let mut refusal =
            |inputs| block_on(session.submit(Step { at, inputs, outputs: &[] })).unwrap_err().message.clone();
        assert_eq!(refusal(&unread), r#"input "x" of the graph has not been given"#);
        let misspelled = complete.clone().with("y", &[0f32]);
        assert_eq!(refusal(&misspelled), r#"the graph has no input "y""#);
        assert_eq!(run_step(&mut *session, at, &complete, 1)[0].values::<f32>(), [3.0]);
    }
}
