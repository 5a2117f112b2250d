//! Runs graphs: on a GPU by replaying a plan, or on the CPU by interpreting them.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;
mod transfer;

use std::fmt;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::graph::{Bindings, Graph};
use crate::report::Reporter;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// The best GPU. Never the CPU interpreter: that has to be asked for.
    #[default]
    Auto,
    Vulkan,
    Metal,
    Dx12,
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

/// All that a model could run on, the CPU interpreter last.
pub async fn adapters() -> Vec<AdapterInfo> {
    gpu::adapters().await.into_iter().chain([Device::Cpu.info()]).collect()
}

/// One run of a graph.
pub struct Step<'a> {
    pub at: Bindings,
    /// The inputs that change, by index. Integers travel as floats, which is exact below 2^24.
    pub inputs: &'a [(usize, &'a [f32])],
    /// How many of the graph's outputs, from the first, to read back.
    pub outputs: usize,
}

/// A graph with its weights and states on a device. Steps run in the order they are submitted.
#[async_trait(?Send)]
pub trait Session {
    /// The largest step, and the longest past, that it can run.
    fn bounds(&self) -> Bindings;

    /// How many steps are worth submitting before the first is received.
    fn steps_in_flight(&self) -> usize;

    /// The kernel of each dispatch in a step of `new` tokens.
    fn kernels(&self, new: usize) -> Vec<&str>;

    async fn submit(&mut self, step: Step<'_>) -> Result<()>;

    /// The outputs of the oldest step that asked for any; `None` if none is waiting.
    /// Nothing is lost if the future is dropped.
    async fn receive(&mut self) -> Result<Option<Vec<Vec<f32>>>>;
}

pub enum Device {
    Cpu,
    Gpu(Box<gpu::Gpu>),
}

impl Device {
    /// `baseline` keeps to WebGPU's default limits and to no optional feature.
    pub async fn open(backend: Backend, baseline: bool) -> Result<Self> {
        if backend == Backend::Cpu {
            return Ok(Self::Cpu);
        }
        Ok(Self::Gpu(Box::new(gpu::Gpu::open(backend, baseline).await?)))
    }

    pub fn info(&self) -> AdapterInfo {
        match self {
            Self::Cpu => AdapterInfo {
                adapter: "CPU interpreter".into(),
                backend: Backend::Cpu,
                software: false,
                subgroups: false,
            },
            Self::Gpu(gpu) => gpu.info.clone(),
        }
    }

    /// Streams the weights in. The session's bounds may be below `wanted`.
    pub async fn load(self, graph: Graph, wanted: Bindings, reporter: &Reporter) -> Result<Box<dyn Session>> {
        Ok(match self {
            Self::Cpu => Box::new(cpu::Interpreter::load(graph, wanted, reporter).await?),
            Self::Gpu(gpu) => Box::new(gpu::Replay::load(*gpu, &graph, wanted, reporter).await?),
        })
    }
}
