//! Runs graphs: on a GPU by replaying a plan, or on the CPU by interpreting them.

mod check;
mod cpu;
mod gpu;
mod self_test;
mod staged;
#[cfg(test)]
mod tests;
mod transfer;

use std::fmt;
use std::rc::Rc;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

use crate::error::{Code, Error, Result, error};
use crate::graph::{Bindings, Graph};
use crate::passes::Hardware;
pub use crate::plan::CHECKPOINTS;
use crate::report::Reporter;
use crate::source::{Cache, Store};
pub use check::{CheckOutcome, DeviceCheck, check_device};
pub use cpu::draw;
pub use gpu::adapters::offer_cuda;
pub use gpu::{Gpu, KernelProfile, Level, Tuning};
use self_test::{SelfTest, open_tested};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// The best GPU, or with a warning the CPU if there is none but a software adapter.
    #[default]
    Auto,
    Vulkan,
    Metal,
    Dx12,
    Cuda,
    WebGpu,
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

/// Fills one of our buffers from one that we cannot bind.
pub type CopyTo = dyn Fn(&wgpu::Buffer) -> Result<()>;

/// The elements of a tensor, little-endian and in row-major order.
#[derive(Clone)]
pub enum Data {
    Host(Rc<Vec<u8>>),
    Gpu(Rc<gpu::Buffer>),
    Foreign(Rc<CopyTo>),
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Host(Rc::new(bytes))
    }
}

impl Data {
    pub(crate) fn of<T: bytemuck::Pod>(values: &[T]) -> Self {
        bytemuck::pod_collect_to_vec::<T, u8>(values).into()
    }

    /// `None` unless they are on the host.
    pub fn bytes(&self) -> Option<&[u8]> {
        if let Self::Host(bytes) = self { Some(bytes) } else { None }
    }

    pub(crate) fn values<T: bytemuck::Pod>(&self) -> Vec<T> {
        bytemuck::pod_collect_to_vec(self.bytes().unwrap_or_default())
    }
}

/// Where an output is wanted. For the cpu backend both are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Host,
    Device,
}

/// One run of a graph.
pub struct Step<'a> {
    pub at: Bindings,
    /// The inputs that change, by index. Each must have been given once.
    pub inputs: &'a [(usize, Data)],
    /// A place for each wanted output, from the first. They come as their widened types.
    pub outputs: &'a [Place],
}

fn missing_input(index: usize) -> Error {
    error!(InvalidArgument, "input {index} of the graph has not been given")
}

/// What a session takes of a GPU's memory.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Footprint {
    /// The most that the device's buffers have held at once.
    pub peak_bytes: u64,
    pub weight_bytes: u64,
    pub cache_bytes: u64,
    /// What does not grow with the context: intermediate values, inputs, recurrent states with their checkpoints, and
    /// the caches' least spare room.
    pub scratch_bytes: u64,
}

/// Makes the session of another lane, from 1 up to the bounds' `lanes`. It has the same weights, and states of its own.
pub type Forks<T = Box<dyn Session>> = Box<dyn Fn(usize) -> LocalBoxFuture<'static, Result<T>>>;

/// A graph with its weights and states on a device. Steps run in the order they are submitted.
#[async_trait(?Send)]
pub trait Session {
    /// The largest step, and the longest past, that it can run.
    fn bounds(&self) -> Bindings;

    /// The most steps that are worth submitting before the first is received.
    fn most_in_flight(&self) -> usize;

    /// The longest step to take now, with that many tokens of a prompt left. Short ones may spare waiting for shaders.
    fn longest_step(&self, _left: usize) -> usize {
        usize::MAX
    }

    /// Waits for the shaders that are compiling in the background.
    async fn warm(&mut self) -> Result<()> {
        Ok(())
    }

    /// The kernel of each dispatch in a step of `new` tokens.
    fn kernels(&self, new: usize) -> Vec<&str>;

    /// With that many tokens in its caches. `None` unless it is on a GPU.
    fn footprint(&self, _tokens: usize) -> Option<Footprint> {
        None
    }

    /// A step may have a shorter past than the one before it, but none below this, other than zero.
    fn shortest_past(&self) -> usize {
        0
    }

    /// Copies the recurrent states, as the steps so far leave them, to one of the `CHECKPOINTS`.
    fn save(&mut self, checkpoint: usize);

    fn restore(&mut self, checkpoint: usize);

    async fn submit(&mut self, step: Step<'_>) -> Result<()>;

    fn forks(&self) -> Forks;

    /// Submits a step of one token after the first, but may keep it back to run with those of other lanes.
    async fn hold(&mut self, step: Step<'_>) -> Result<()> {
        self.submit(step).await
    }

    /// Lets a held step run, and with it those of the other lanes. Whatever has to follow the step does so too.
    fn release(&mut self) {}

    /// The outputs of the oldest step that asked for any; `None` if none is waiting.
    /// Nothing is lost if the future is dropped.
    async fn receive(&mut self) -> Result<Option<Vec<Data>>>;
}

/// Where a model runs, with those of its weights that are there. Sessions keep what they need of it.
pub enum Device {
    Cpu(cpu::Products, cpu::Weights),
    /// With no test if it is a software adapter.
    Gpu(Rc<Gpu>, gpu::Weights, Option<Rc<SelfTest>>),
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
    #[cfg(all(target_arch = "wasm32", feature = "web-onnx"))]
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
        Self::Cpu(cpu::Products::Fast, Default::default())
    }

    /// The reference for all else.
    pub fn interpreter() -> Self {
        Self::Cpu(cpu::Products::Plain, Default::default())
    }

    /// It is not tested.
    pub fn on(gpu: Rc<Gpu>) -> Self {
        Self::Gpu(gpu, Default::default(), None)
    }

    /// The same device for another graph, whose weights then stay no longer than its sessions.
    pub fn sibling(&self) -> Self {
        match self {
            Self::Cpu(products, _) => Self::Cpu(*products, Default::default()),
            Self::Gpu(gpu, _, test) => Self::Gpu(gpu.clone(), Default::default(), test.clone()),
        }
    }

    pub fn info(&self) -> AdapterInfo {
        match self {
            Self::Cpu(..) => {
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

    async fn load_untested(&mut self, graph: Graph, wanted: Bindings, reporter: &Reporter) -> Result<Box<dyn Session>> {
        Ok(match self {
            Self::Cpu(products, weights) => {
                Box::new(cpu::Interpreter::load(graph, wanted, *products, weights, reporter).await?)
            }
            Self::Gpu(gpu, weights, _) if graph.has_doubles() => {
                staged::load(gpu, graph, wanted, weights, reporter).await?
            }
            Self::Gpu(gpu, weights, _) => {
                Box::new(gpu::Replay::load(gpu.clone(), &graph, wanted, weights, reporter).await?)
            }
        })
    }
}
