//! Traces of a model that has no state, one or two outputs, and up to two sizes that vary: an encoder of text, images or audio.

use async_trait::async_trait;
use lanecast_backend::{Place, TensorMap};
use lanecast_base::{Result, error};
use lanecast_ir::{Bindings, Dim, Graph, Guards, Symbol};
use lanecast_onnx::Check;

use super::{CachedTrace, Traces};
use crate::task::Tensor;

pub type Sizes = [usize; 2];

#[async_trait(?Send)]
pub trait Traceable {
    /// The shapes whose graph would serve `sizes`. A new trace is for the first that can be built.
    fn shapes(&self, sizes: Sizes) -> Vec<[Dim; 2]>;

    /// Kernels are chosen for a trace's first sizes, so it serves only those of the same class.
    fn class(&self, _sizes: Sizes) -> usize {
        0
    }

    /// Adds the model to an empty `graph`. The culprits of the checks follow its outputs.
    async fn build(&self, graph: Graph, shape: &[Dim; 2]) -> Result<(Graph, Vec<Check>)>;
}

/// Their keys are a shape and a class.
pub type SizedTraces = Traces<([Dim; 2], usize)>;

pub fn exact(sizes: Sizes) -> [Dim; 2] {
    sizes.map(Dim::from)
}

/// A size of one stays as it is, which spares kernels an axis.
pub fn symbolic(sizes: Sizes) -> [Dim; 2] {
    [0, 1].map(|axis| if sizes[axis] > 1 { Symbol::Free(axis).into() } else { Dim::ONE })
}

impl SizedTraces {
    /// Makes sure of a trace for `sizes`. The first brings in the weights.
    pub async fn prepare(&mut self, model: &dyn Traceable, sizes: Sizes) -> Result<()> {
        let trace = self.take_or_make(model, sizes).await?;
        self.keep(trace);
        Ok(())
    }

    pub async fn run(&mut self, model: &dyn Traceable, sizes: Sizes, inputs: &TensorMap) -> Result<Vec<Tensor>> {
        let mut trace = self.take_or_make(model, sizes).await?;
        let outputs = trace.program.run(bindings(sizes), inputs).await?;
        self.keep(trace);
        Ok(outputs)
    }

    async fn take_or_make(&mut self, model: &dyn Traceable, sizes: Sizes) -> Result<CachedTrace<([Dim; 2], usize)>> {
        let at = bindings(sizes);
        let shapes = model.shapes(sizes);
        let class = model.class(sizes);
        if let Some((trace, _)) = self.take(|(shape, own)| (shapes.contains(shape) && *own == class).then_some(at)) {
            return Ok(trace);
        }
        let mut failure = error!(Internal, "the graph was not traced");
        for shape in shapes {
            let guards = Guards::new(at);
            match model.build(Graph::guarded(guards.clone()), &shape).await {
                Ok((graph, checks)) => {
                    let types =
                        graph.outputs[..graph.outputs.len() - checks.len()].iter().map(|&it| graph.ty(it).clone());
                    let outputs = types.zip([self.loader.place, Place::Host]).collect();
                    let program = self.loader.load(graph, at, outputs, checks).await?;
                    return Ok(CachedTrace { key: (shape, class), guards, program });
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

fn bindings(sizes: Sizes) -> Bindings {
    let mut at = Bindings::default();
    at.free[..2].copy_from_slice(&sizes);
    at
}
