//! Each kernel of the GPU, and of the CPU in each instruction set, against the interpreter, on odd shapes. The
//! interpreter itself is checked against transformers, onnxruntime and gguf in `tests/`.
//!
//! Every shader met here is also validated with naga and translated to CUDA, MSL and HLSL. If `LANECAST_SHADERS` names
//! a folder, it is saved there for the browser tests to compile. Every step is checked for writes past the end of its
//! values.

mod attention;
mod batch;
mod counts;
mod cpu;
mod elementwise;
mod epilogues;
mod experts;
mod faults;
mod gradient;
mod integers;
mod linear;
mod long;
mod loops;
mod matmul;
mod order;
mod rare;
mod sampling;
mod sweep;
mod tiles;

use std::collections::BTreeSet;
use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Mutex;

use lanecast_base::Reporter;
use lanecast_cpu::{Cpu, Isa};
use lanecast_ir::{Bindings, Graph, Node, Op, Scalar, Storage};
use lanecast_kernels::{Arithmetic, MatVecShapes, MatrixUnits};
use lanecast_plan::{Capabilities, Plan};
use lanecast_testing::{bounds, error, run, run_step};
use naga::back::{hlsl, msl};
use pollster::block_on;

use super::gpu::{Gpu, Level, Replay, Tuning};
use super::{Backend, Device, Session};
use crate::testing::load;

/// What of the GPU a run uses.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Adapter {
    Baseline,
    Subgroups,
    /// With subgroups, and with products of bytes.
    Integers,
    /// With subgroups, and with products in f16.
    Halves,
    MatrixUnits,
    /// With subgroups, and without the checks that a release build drops.
    Trusting,
}

struct KernelTest {
    graph: Graph,
    /// `(new, past)` of each step.
    steps: Vec<(usize, usize)>,
    /// The kernels that the steps must use between them, without `.subgroups`.
    kernels: Vec<String>,
    tolerance: f32,
    adapters: Vec<Adapter>,
    binding_limit: Option<u64>,
    work_limit: Option<u64>,
    shapes: MatVecShapes,
    /// Integer inputs are drawn from this, and then wrapped to their type.
    integers: Range<i64>,
}

impl KernelTest {
    fn new(graph: Graph, steps: &[(usize, usize)], kernels: &[&str]) -> Self {
        let kernels = kernels.iter().map(|name| name.to_string()).collect();
        Self {
            graph,
            steps: steps.to_vec(),
            kernels,
            tolerance: 1e-5,
            adapters: vec![Adapter::Subgroups, Adapter::Baseline],
            binding_limit: None,
            work_limit: None,
            shapes: MatVecShapes::default(),
            integers: 0..1,
        }
    }

    fn bounds(&self) -> Bindings {
        bounds(&self.steps)
    }

    fn run(&self, session: &mut dyn Session) -> Vec<Vec<Scalar>> {
        run(session, &self.graph, &self.steps, self.integers.clone())
    }

    fn check(&self) {
        let expected = self.run(&mut *load(Device::interpreter(), &self.graph, self.bounds()));
        // With a narrow cache, the CPU always rounds the activations of quantized weights, to 16 bits at least.
        let is_narrow = |node: &Node| matches!(*node.op, Op::State { storage, .. } if storage != Storage::F32);
        let rounding = if self.graph.nodes().iter().any(is_narrow) { 1e-4 } else { 0.0 };
        // A case for matrix units alone has their tolerance, which is finer than int8.
        for isa in Isa::all().into_iter().filter(|_| !matches!(self.adapters[..], [Adapter::MatrixUnits])) {
            let mut session = load(Device::Cpu(Cpu::with(isa)), &self.graph, self.bounds());
            self.compare(&mut *session, &expected, self.tolerance.max(rounding), isa.name);
        }
        for &adapter in &self.adapters {
            let mut session = self.on_gpu(adapter);
            let used = self.steps.iter().flat_map(|&(new, _)| session.kernels(new));
            let used: BTreeSet<_> = used.map(|name| name.replace(".subgroups", "")).collect();
            assert_eq!(used, self.kernels.iter().cloned().collect());
            self.compare(&mut *session, &expected, self.tolerance, &format!("{used:?}, {adapter:?}"));
        }
    }

    fn compare(&self, session: &mut dyn Session, expected: &[Vec<Scalar>], tolerance: f32, name: &str) {
        for (index, (got, want)) in self.run(session).iter().zip(expected).enumerate() {
            let error = error(got, want);
            let output = self.graph.ty(self.graph.outputs[index % self.graph.outputs.len()]);
            let step = self.steps[index / self.graph.outputs.len()];
            assert!(error <= tolerance, "{name}, {output:?}, step {step:?}: off by {error}");
        }
    }

    fn on_gpu(&self, adapter: Adapter) -> Box<dyn Session> {
        self.on_gpu_within(adapter, self.bounds())
    }

    fn on_gpu_within(&self, adapter: Adapter, bounds: Bindings) -> Box<dyn Session> {
        let level = if adapter == Adapter::Baseline { Level::Baseline } else { Level::Full };
        let mut gpu = block_on(Gpu::open(Backend::Auto, level, false)).unwrap();
        gpu.pipelines.trusts_shaders = adapter == Adapter::Trusting;
        gpu.tuning.set(Tuning { shapes: self.shapes, ..Tuning::default() });
        let own = &mut gpu.capabilities;
        let graph = &self.graph;
        own.matrix_units = own.matrix_units.filter(|_| adapter == Adapter::MatrixUnits);
        let [matrix_units, int8, f16] =
            [Adapter::MatrixUnits, Adapter::Integers, Adapter::Halves].map(|it| it == adapter);
        own.arithmetic = Arithmetic { matrix_units, int8, f16 };
        let has = [own.subgroup_size.is_some(), own.matrix_units.is_some()];
        assert_eq!(
            has,
            [adapter != Adapter::Baseline, adapter == Adapter::MatrixUnits],
            "this adapter lacks {adapter:?}"
        );
        own.binding_limit = self.binding_limit.unwrap_or(own.binding_limit);
        own.work_limit = self.work_limit.unwrap_or(own.work_limit);
        own.shapes = self.shapes;
        validate_shaders(graph, *own, bounds);
        // The variants for wider subgroups and matrices, which this adapter may not be able to run.
        let matrix_units = own.matrix_units.and(Some(MatrixUnits { side: 16, largest_subgroup: 32 }));
        validate_shaders(graph, Capabilities { subgroup_size: Some(64), matrix_units, ..*own }, bounds);
        let replay = block_on(Replay::load(gpu.into(), graph, bounds, &mut Default::default(), &Reporter::new(|_| {})));
        Box::new(replay.unwrap().guarded())
    }
}

fn translate_for_metal(module: &naga::Module, info: &naga::valid::ModuleInfo) -> Result<(), Box<dyn Error>> {
    let options = msl::Options { lang_version: (2, 4), ..Default::default() };
    let (_, metal) = msl::write_string(module, info, &options, &Default::default())?;
    Ok(metal.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?)
}

fn translate_for_dx12(module: &naga::Module, info: &naga::valid::ModuleInfo) -> Result<(), Box<dyn Error>> {
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() };
    let written = hlsl::Writer::new(String::new(), &options, &Default::default()).write(module, info, None)?;
    Ok(written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?)
}

/// The hashes of the shaders that some case has seen to.
static VALIDATED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

fn validate_shaders(graph: &Graph, capabilities: Capabilities, bounds: Bindings) {
    use naga::valid::{Capabilities as Features, ValidationFlags, Validator};
    for dispatch in
        Plan::new(graph, capabilities, bounds).unwrap().programs.iter().flat_map(|program| &program.dispatches)
    {
        let source = &dispatch.source;
        let mut hasher = DefaultHasher::new();
        source.hash(&mut hasher);
        if !VALIDATED.lock().unwrap().insert(hasher.finish()) {
            continue;
        }
        let module =
            naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
        let mut features = Features::default();
        features.set(Features::SUBGROUP, capabilities.subgroup_size.is_some());
        let on_matrices = source.contains("coop_mat");
        features.set(Features::COOPERATIVE_MATRIX, on_matrices);
        features.set(Features::SHADER_FLOAT16, source.starts_with("enable f16"));
        let info = Validator::new(ValidationFlags::all(), features)
            .validate(&module)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
        // CUDA's matrix units are 16 by 16, Metal's 8 by 8, and DX12 is offered none.
        if !source.contains("coop_mat8x8") {
            lanecast_cuda::translate(source).unwrap_or_else(|problem| panic!("{}: {problem}", dispatch.name));
        }
        if !source.contains("coop_mat16x16") {
            translate_for_metal(&module, &info).unwrap_or_else(|error| panic!("{}: MSL: {error}", dispatch.name));
        }
        if !on_matrices {
            translate_for_dx12(&module, &info).unwrap_or_else(|error| panic!("{}: HLSL: {error}", dispatch.name));
        }

        if let Some(folder) = std::env::var_os("LANECAST_SHADERS").map(std::path::PathBuf::from) {
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(
                folder.join(format!("{}.{:x}.wgsl", dispatch.name, hasher.finish())),
                dispatch.browser_source(),
            )
            .unwrap();
        }
    }
}
