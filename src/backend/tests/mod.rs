//! Each kernel against the CPU interpreter, on odd shapes. The interpreter itself is checked
//! against transformers, onnxruntime and gguf in `tests/`.
//!
//! Every shader met here is also validated with naga and, if `LANECAST_SHADERS` names a folder,
//! saved there for the browser tests to compile.

mod attention;
mod elementwise;
mod epilogues;
mod integers;
mod linear;
mod order;
mod products;
mod sampling;
mod tiles;

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use pollster::block_on;

use super::{Backend, Device, Session};
use crate::graph::{Bindings, Graph, Scalar};
use crate::plan::{Capabilities, Plan};
use crate::testing::{bounds, error, load, run, run_step};

struct Case {
    graph: Graph,
    /// `(new, past)` of each step.
    steps: Vec<(usize, usize)>,
    /// The kernels that the steps must use between them, without `.subgroups`.
    kernels: Vec<String>,
    tolerance: f32,
    binding_limit: Option<u64>,
    /// Integer inputs are drawn from this, and then wrapped to their type.
    integers: Range<i64>,
}

impl Case {
    fn new(graph: Graph, steps: &[(usize, usize)], kernels: &[&str]) -> Self {
        let kernels = kernels.iter().map(|name| name.to_string()).collect();
        Self { graph, steps: steps.to_vec(), kernels, tolerance: 1e-5, binding_limit: None, integers: 0..1 }
    }

    fn bounds(&self) -> Bindings {
        bounds(&self.steps)
    }

    fn run(&self, session: &mut dyn Session) -> Vec<Vec<Scalar>> {
        run(session, &self.graph, &self.steps, self.integers.clone())
    }

    /// Runs on the GPU with subgroups and without.
    fn check(&self) {
        let expected = self.run(&mut *load(Device::cpu(), &self.graph, self.bounds()));
        for baseline in [false, true] {
            let mut session = on_gpu(&self.graph, self.bounds(), baseline, self.binding_limit);
            let used = self.steps.iter().flat_map(|&(new, _)| session.kernels(new));
            let used: BTreeSet<_> = used.map(|name| name.replace(".subgroups", "")).collect();
            assert_eq!(used, self.kernels.iter().cloned().collect());
            for (index, (got, want)) in self.run(&mut *session).iter().zip(&expected).enumerate() {
                let error = error(got, want);
                let output = self.graph.ty(self.graph.outputs[index % self.graph.outputs.len()]);
                let step = self.steps[index / self.graph.outputs.len()];
                assert!(
                    error <= self.tolerance,
                    "{used:?}, {output:?}, step {step:?}, baseline {baseline}: off by {error}"
                );
            }
        }
    }
}

fn on_gpu(graph: &Graph, bounds: Bindings, baseline: bool, binding_limit: Option<u64>) -> Box<dyn Session> {
    let mut gpu = block_on(super::gpu::Gpu::open(Backend::Auto, baseline, false)).unwrap();
    assert_eq!(gpu.info.subgroups, !baseline, "these tests need an adapter with subgroups");
    gpu.capabilities.binding_limit = binding_limit.unwrap_or(gpu.capabilities.binding_limit);
    validate_shaders(graph, gpu.capabilities, bounds);
    // The variants for subgroups as wide as a workgroup, which this adapter may not be able to run.
    validate_shaders(graph, Capabilities { subgroup_size: Some(64), ..gpu.capabilities }, bounds);
    load(Device::on(gpu.into()), graph, bounds)
}

fn validate_shaders(graph: &Graph, capabilities: Capabilities, bounds: Bindings) {
    use naga::valid::{Capabilities as Features, ValidationFlags, Validator};
    for dispatch in
        Plan::new(graph, capabilities, bounds).unwrap().programs.iter().flat_map(|program| &program.dispatches)
    {
        let source = &dispatch.source;
        let module =
            naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
        let mut features = Features::default();
        features.set(Features::SUBGROUP, capabilities.subgroup_size.is_some());
        Validator::new(ValidationFlags::all(), features)
            .validate(&module)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));

        if let Some(folder) = std::env::var_os("LANECAST_SHADERS").map(std::path::PathBuf::from) {
            let mut hasher = DefaultHasher::new();
            source.hash(&mut hasher);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(
                folder.join(format!("{}.{:x}.wgsl", dispatch.name, hasher.finish())),
                dispatch.browser_source(),
            )
            .unwrap();
        }
    }
}
