//! What can be counted of speed and memory without a GPU's clock.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::rc::Rc;

use lanecast_io::encoding::Encoding;
use lanecast_ir::Symbol::New;
use lanecast_ir::session::TensorMap;
use lanecast_ir::{Bindings, DType, Graph, Op, Storage, dims};
use lanecast_plan::{Capabilities, Plan};
use lanecast_testing::{TestGraph, run_step, weight, zeros};
use pollster::block_on;

use super::attention::causal;
use crate::gpu::{Gpu, Level};
use crate::testing::load;
use crate::{Backend, Device, Session, Step};

/// Of each dispatch of a step.
fn workgroups(graph: &Graph, at: Bindings) -> Vec<u32> {
    let plan = Plan::new(graph, Capabilities::plain(1 << 31), at).unwrap();
    plan.programs.last().unwrap().dispatches.iter().map(|dispatch| dispatch.parameters.load(&[at]).groups).collect()
}

fn matmuls(layers: usize, [rows, cols]: [usize; 2]) -> Graph {
    let mut graph = Graph::default();
    let x = graph.floats(dims![New, cols]);
    graph.outputs =
        (0..layers).map(|seed| graph.project(x, weight(Encoding::F16, rows, cols, seed as u64)).unwrap()).collect();
    graph
}

fn gpu() -> Rc<Gpu> {
    block_on(Gpu::open(Backend::Auto, Level::Full, false)).unwrap().into()
}

#[test]
fn small_matmuls_are_spread_over_many_workgroups() {
    // SmolLM2's output projection for a token and for a prompt, and MiniLM's for two lengths of text.
    for (shape, tokens, expected) in [([576; 2], 1, 72), ([576; 2], 512, 72), ([384; 2], 128, 48), ([384; 2], 32, 48)] {
        assert_eq!(workgroups(&matmuls(1, shape), Bindings::step(tokens, 0)), [expected]);
    }
    // As deep and as small as the last convolutions of ResNet-50.
    let mut graph = Graph::default();
    let factors = [dims![512, 4608], dims![4608, 49]].map(|shape| graph.test_input(DType::F32, shape));
    graph.outputs = vec![graph.add(Op::BatchMatMul, &factors).unwrap()];
    assert_eq!(workgroups(&graph, Bindings::default()), [128]);
}

#[test]
fn a_long_context_is_spread_over_many_workgroups() {
    for (heads, past, least) in
        [([9, 3], 4096, 96), ([9, 3], 32_768, 768), ([32, 8], 4096, 256), ([32, 8], 32_768, 2048)]
    {
        let graph = causal([heads[0], heads[1], 64, 64], Storage::F16, &[]).graph;
        let [.., split, _merge] = workgroups(&graph, Bindings::step(1, past))[..] else { panic!() };
        assert!(split >= least, "{heads:?} at {past}: {split}");
    }
}

#[test]
fn a_program_is_compiled_when_a_step_needs_it() {
    let gpu = gpu();
    let mut session = load(Device::on(gpu.clone()), &matmuls(3, [64, 64]), Bindings::step(512, 0));
    let compiled = [1, 100, 5].map(|new| {
        run_step(&mut *session, Bindings::step(new, 0), &zeros(new * 64), 1);
        gpu.pipelines.count()
    });
    assert_eq!(compiled, [2, 2, 3]);
}

#[test]
fn growing_caches_waste_less_than_a_tenth() {
    let mut graph = Graph::default();
    let x = graph.floats(dims![1, 1, New, 16]);
    (0..32).for_each(|_| _ = super::attention::cached(&mut graph, x, Storage::F32, Op::Append));
    let mut session = load(Device::on(gpu()), &graph, Bindings::step(512, 1 << 17));
    for past in (0..70_000).step_by(4096) {
        block_on(session.submit(Step { at: Bindings::step(1, past), inputs: &zeros(16), outputs: &[] })).unwrap();
        let memory = session.footprint(past + 1).unwrap();
        assert_eq!(memory.cache_bytes, 32 * 64 * (past as u64 + 1));
        assert!(memory.scratch_bytes < 32 * 64 * 1100);
        // The least that is replaced at once.
        assert!(memory.peak_bytes - memory.scratch_bytes <= memory.cache_bytes / 10 * 11 + (1 << 20), "{memory:?}");
    }
}

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it only passes the calls on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// wgpu's own are among them.
#[test]
fn a_step_makes_few_allocations_however_many_its_dispatches() {
    let [short, long] = [10, 210].map(|layers| {
        let mut session: Box<dyn Session> = load(Device::on(gpu()), &matmuls(layers, [4, 32]), Bindings::step(1, 9));
        run_step(&mut *session, Bindings::step(1, 0), &zeros(32), 1);
        let counts = (0..4).map(|past| {
            let before = ALLOCATIONS.get();
            run_step(&mut *session, Bindings::step(1, past), &TensorMap::new(), 1);
            ALLOCATIONS.get() - before
        });
        counts.min().unwrap()
    });
    assert!(short < 100 && long < short + 20, "{short} and {long}");
}
