//! Runs graphs: on a GPU, on the CPU, or in the interpreter.

mod check;
mod gpu;
#[cfg(test)]
mod kernel_tests;
mod self_test;
mod staged;
#[cfg(test)]
mod testing;

use std::fmt;
use std::rc::Rc;

pub use check::{CheckOutcome, DeviceCheck, check_device};
pub use gpu::adapters::offer_cuda;
#[cfg(target_arch = "wasm32")]
pub use gpu::browser;
pub use gpu::{Buffer, ForeignBuffer, Gpu, KernelProfile, Level, Tuning};
use lanecast_base::{Code, Reporter, Result, error, parts};
use lanecast_cpu::Cpu;
#[cfg(target_arch = "wasm32")]
pub use lanecast_cpu::threads;
use lanecast_interpreter::Interpreter;
pub use lanecast_interpreter::{draw, penalize, rule_out};
use lanecast_io::source::{Cache, Store};
use lanecast_io::weight::Weight;
pub use lanecast_ir::session::{CHECKPOINTS, Data, Footprint, Forks, Place, Session, SlotSession, Step, TensorMap};
use lanecast_ir::{Bindings, Graph};
use lanecast_passes::Hardware;
use self_test::{SelfTest, open_tested};
use serde::{Deserialize, Serialize};

/// What a model runs on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// The best GPU, or with a warning the CPU if there is none but a software adapter.
    #[default]
    Auto,
    /// A GPU on Linux or Windows.
    Vulkan,
    /// A GPU on macOS.
    Metal,
    /// A GPU on Windows.
    Dx12,
    /// An NVIDIA GPU, with the `cuda` feature.
    Cuda,
    /// A browser's GPU.
    WebGpu,
    /// No GPU.
    Cpu,
}

#[derive(Clone, Debug, Serialize)]
pub struct AdapterInfo {
    pub adapter: String,
    pub backend: Backend,
    /// A GPU that is emulated on the CPU: right, but very slow.
    pub software: bool,
    pub subgroups: bool,
}

impl fmt::Display for AdapterInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.backend.serialize(&mut *f)?;
        write!(f, ": {}", self.adapter)?;
        let traits = [(self.software, "software"), (self.subgroups, "subgroups")];
        traits.iter().filter(|(has, _)| *has).try_for_each(|(_, name)| write!(f, ", {name}"))
    }
}

/// All that a model could run on, the CPU last.
pub async fn adapters(reporter: &Reporter) -> Vec<AdapterInfo> {
    gpu::adapters::all(reporter).await.into_iter().chain([Device::cpu().info()]).collect()
}

/// Where a model runs, with those of its weights that are there. Sessions keep what they need of it.
pub enum Device {
    Cpu(Cpu),
    Interpreter(lanecast_interpreter::Weights),
    /// With no test if it is a software adapter.
    Gpu(Rc<Gpu>, gpu::GpuWeights, Option<Rc<SelfTest>>),
}

impl Level {
    fn best(baseline: bool) -> Self {
        if baseline { Self::Baseline } else { Self::Full }
    }
}

impl Device {
    /// `baseline` keeps to WebGPU's default limits and to no optional feature. Only an adapter has those, so
    /// with it `Auto` takes a software one too. A GPU gives up the features with which it would get `graphs` wrong,
    /// and `store` keeps what it has passed.
    pub async fn open(
        backend: Backend,
        baseline: bool,
        memory_limit: Option<u64>,
        graphs: &[&Graph],
        store: Rc<dyn Store>,
        reporter: &Reporter,
    ) -> Result<Self> {
        if backend == Backend::Cpu {
            return Ok(Self::cpu());
        }
        let backend = gpu::adapters::resolve(backend, reporter);
        let open = async |level| Gpu::open(backend, level, false).await.inspect(|gpu| gpu.warn_of_fxc(level, reporter));
        let (gpu, test) = match open_tested(open, Level::best(baseline), graphs, store, reporter).await {
            Err(error) if error.code == Code::NoAdapter && backend == Backend::Auto => {
                reporter.warn("there is no GPU to use, so the model runs on the CPU, which is far slower".into());
                return Ok(Self::cpu());
            }
            opened => opened?,
        };
        if gpu.info.software && backend == Backend::Auto && !baseline {
            let name = &gpu.info.adapter;
            reporter.warn(format!("{name} only emulates a GPU, so the model runs on the CPU, which is faster"));
            return Ok(Self::cpu());
        }
        gpu.memory_limit.set(memory_limit.unwrap_or(u64::MAX));
        Ok(Self::Gpu(gpu, Default::default(), test.map(Rc::new)))
    }

    /// The browser's GPU, for sessions that share it with their page.
    pub async fn shared(store: Rc<dyn Store>, reporter: &Reporter) -> Result<Self> {
        let open = async |level| Gpu::open(Backend::WebGpu, level, true).await;
        let (gpu, test) = open_tested(open, Level::Full, &[], store, reporter).await?;
        Ok(Self::Gpu(gpu, Default::default(), test.map(Rc::new)))
    }

    /// Chooses the variants of a decoder's kernels. Those are tested in their turn.
    pub async fn tune(&self, graph: &Graph, cache: &Cache) {
        let Some(gpu) = self.gpu() else { return };
        let defaults = gpu.tuning.get();
        gpu.tune(graph, cache).await;
        if self.admit(graph).await.is_err() {
            gpu.tuning.set(defaults);
        }
    }

    async fn admit(&self, graph: &Graph) -> Result<()> {
        if let Self::Gpu(gpu, _, Some(test)) = self { test.admit(gpu, graph).await } else { Ok(()) }
    }

    pub fn cpu() -> Self {
        Self::Cpu(Cpu::default())
    }

    /// The reference for all else.
    pub fn interpreter() -> Self {
        Self::Interpreter(Default::default())
    }

    /// It is not tested.
    pub fn on(gpu: Rc<Gpu>) -> Self {
        Self::Gpu(gpu, Default::default(), None)
    }

    /// The same device for another graph, whose weights then stay no longer than its sessions.
    pub fn sibling(&self) -> Self {
        match self {
            Self::Cpu(cpu) => Self::Cpu(cpu.sibling()),
            Self::Interpreter(_) => Self::interpreter(),
            Self::Gpu(gpu, _, test) => Self::Gpu(gpu.clone(), Default::default(), test.clone()),
        }
    }

    /// Lets these weights go with the sessions that have them.
    pub fn forget(&mut self, weights: &[Weight]) {
        match self {
            Self::Cpu(cpu) => cpu.forget(weights),
            Self::Interpreter(all) => all.retain(|own, _| !weights.contains(own)),
            Self::Gpu(_, all, _) => all.forget(weights),
        }
    }

    pub fn info(&self) -> AdapterInfo {
        match self {
            Self::Cpu(_) | Self::Interpreter(_) => {
                AdapterInfo { adapter: "CPU".into(), backend: Backend::Cpu, software: false, subgroups: false }
            }
            Self::Gpu(gpu, ..) => gpu.info.clone(),
        }
    }

    pub fn hardware(&self) -> Hardware {
        self.gpu().map(|gpu| gpu.tuning.get().hardware).unwrap_or_default()
    }

    pub fn gpu(&self) -> Option<&Rc<Gpu>> {
        if let Self::Gpu(gpu, ..) = self { Some(gpu) } else { None }
    }

    /// Streams in the weights that are missing. The session's bounds may be below `wanted`.
    pub async fn load(&mut self, graph: Graph, wanted: Bindings, reporter: &Reporter) -> Result<Box<dyn Session>> {
        self.admit(&graph).await?;
        self.load_untested(graph, wanted, reporter).await
    }

    /// As `load`, with weights of its own, for a caller whose wasm module has none of the other backends.
    pub async fn load_on_gpu(&self, graph: &Graph, reporter: &Reporter) -> Result<Box<dyn Session>> {
        let gpu = self.gpu().ok_or_else(|| error!(NoAdapter, "there is no GPU to use"))?;
        self.admit(graph).await?;
        let weights = &mut Default::default();
        Ok(Box::new(gpu::Replay::load(gpu.clone(), graph, Bindings::default(), weights, reporter).await?))
    }

    async fn load_untested(&mut self, graph: Graph, wanted: Bindings, reporter: &Reporter) -> Result<Box<dyn Session>> {
        Ok(match self {
            Self::Cpu(cpu) => cpu.load(graph, wanted, reporter).await?,
            Self::Interpreter(weights) => Box::new(Interpreter::load(graph, wanted, weights, reporter).await?),
            Self::Gpu(gpu, weights, _) if graph.has_doubles() => {
                parts::doubles(async || staged::load(gpu, graph, wanted, weights, reporter).await).await?
            }
            Self::Gpu(gpu, weights, _) => {
                Box::new(gpu::Replay::load(gpu.clone(), &graph, wanted, weights, reporter).await?)
            }
        })
    }
}
