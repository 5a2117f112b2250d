//! The CPU backend.
//!
//! For the sizes of a step, `lower` turns the graph into a plan: a list of the `simd` crate's jobs, on buffers that
//! are reused as soon as their values are dead. A graph without states replays its plan while its sizes stay the same.
//! Views cost nothing, and what depends only on weights is computed once.
//!
//! A plan runs on all threads, and yields after every few milliseconds of work. Dropping its future ends the work.

mod lower;
mod memory;
mod model;
mod plan;
mod session;
mod states;
pub mod threads;
mod weights;

use lanecast_base::{Reporter, Result, parts};
use lanecast_io::weight::Weight;
use lanecast_ir::session::Session;
use lanecast_ir::{Bindings, Graph};
pub use lanecast_simd::Isa;

/// The processor, with those of a model's weights that are in memory.
#[derive(Default)]
pub struct Cpu {
    /// `None` is the best that there is.
    isa: Option<Isa>,
    weights: weights::Loaded,
}

impl Cpu {
    pub fn with(isa: Isa) -> Self {
        Self { isa: Some(isa), ..Self::default() }
    }

    /// With no weights.
    pub fn sibling(&self) -> Self {
        Self { isa: self.isa, ..Self::default() }
    }

    pub fn forget(&mut self, weights: &[Weight]) {
        self.weights.retain(|(own, _), _| !weights.contains(own));
    }

    /// Streams in the weights that are missing.
    pub async fn load(&mut self, graph: Graph, bounds: Bindings, reporter: &Reporter) -> Result<Box<dyn Session>> {
        parts::cpu(async || {
            let isa = match self.isa {
                Some(isa) => isa,
                None => threads::start().await?,
            };
            let model = model::Model::load(graph, isa, &mut self.weights, reporter).await?;
            Ok(Box::new(session::CpuSession::new(model, bounds)) as _)
        })
        .await
    }
}
