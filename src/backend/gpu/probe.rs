//! Times a chain of layers that is like a decode step: a norm, a 4-bit product and a residual addition.

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use web_time::Instant;

use super::tuning::Variant;
use super::{Gpu, Replay, Weights};
use crate::backend::{Place, Session, Step};
use crate::encoding::Encoding;
use crate::error::{Result, ensure};
use crate::graph::{Bindings, DType, Graph, dims};
use crate::kernels::Shapes;
use crate::passes::{self, Settings};
use crate::plan::{Capabilities, Plan};
use crate::source::File;
use crate::weight::{Span, Weight};

const LAYERS: usize = 36;

/// The layers take turns on this many matrices. The larger ones then overflow most GPUs' caches, as a model does.
const MATRICES: usize = 6;

/// Where an answer takes longer than this, as in Firefox, no short measurement is worth anything.
const SLOWEST_READBACK: f64 = 0.01;

/// It takes less than this.
pub const PROBE_BYTES: u64 = 96 << 20;

pub struct Probe {
    gpu: Rc<Gpu>,
    zeros: Rc<dyn File>,
    weights: Weights,
}

impl Probe {
    pub fn new(gpu: Rc<Gpu>) -> Self {
        Self { gpu, zeros: Rc::new(Zeros), weights: Weights::default() }
    }

    /// Of one step.
    pub async fn seconds(&mut self, width: usize, variant: Variant) -> Result<f64> {
        let latency = self.latency().await?.min(self.latency().await?);
        ensure!(latency <= SLOWEST_READBACK, Gpu, "the device answers too late to be timed");
        let mut replay = self.load(width, variant).await?;
        let once = steps(&mut replay, 1).await?.min(steps(&mut replay, 1).await?);
        // Long enough to drown the latency and a browser's coarse clock.
        let count = ((6.0 * latency).max(0.01) / (once - latency).max(1e-4)).ceil() as usize;
        Ok((steps(&mut replay, count).await?.min(steps(&mut replay, count).await?) - latency) / count as f64)
    }

    async fn latency(&self) -> Result<f64> {
        let start = Instant::now();
        self.gpu.drain().await.map(|()| start.elapsed().as_secs_f64())
    }

    pub(super) async fn load(&mut self, width: usize, Variant { shape, norms_in_products }: Variant) -> Result<Replay> {
        let forced = Vec::from_iter(norms_in_products.then(|| "norm-matmul".to_owned()));
        let graph = passes::optimize(&self.graph(width)?, Settings { forced: &forced, ..Settings::default() })?.graph;
        let capabilities = Capabilities { shapes: Shapes { small: shape, large: shape }, ..self.gpu.capabilities };
        Replay::blank(self.gpu.clone(), Plan::new(&graph, capabilities, Bindings::default())?, &mut self.weights).await
    }

    fn graph(&self, width: usize) -> Result<Graph> {
        let weight = |index: usize, rows: usize, encoding: Encoding| {
            let span = Span::new(&self.zeros, index as u64, (rows * encoding.row_bytes(width)) as u64)?;
            Weight::stored(&[rows as u64, width as u64], encoding, span)
        };
        let mut graph = Graph::default();
        let mut x = graph.input(0, DType::F32, dims![1, width])?;
        let gain = graph.constant(weight(0, 1, Encoding::F32)?, DType::F32, dims![width])?;
        for layer in 0..LAYERS {
            let normed = graph.norm(x, gain, 1e-5)?;
            let product = graph.project(normed, weight(layer % MATRICES, width, Encoding::Q4_0)?)?;
            x = graph.map(x + product)?;
        }
        graph.outputs = vec![x];
        Ok(graph)
    }
}

/// The seconds until the last has been read back.
async fn steps(replay: &mut Replay, count: usize) -> Result<f64> {
    let start = Instant::now();
    for step in 1..=count {
        let outputs = &[Place::Host][..usize::from(step == count)];
        replay.submit(Step { at: Bindings::default(), inputs: &[], outputs }).await?;
    }
    replay.receive().await.map(|_| start.elapsed().as_secs_f64())
}

struct Zeros;

#[async_trait(?Send)]
impl File for Zeros {
    fn name(&self) -> &str {
        "zeros"
    }

    fn size(&self) -> u64 {
        u64::MAX
    }

    async fn read_within(&self, range: Range<u64>) -> Result<Vec<u8>> {
        Ok(vec![0; (range.end - range.start) as usize])
    }
}
