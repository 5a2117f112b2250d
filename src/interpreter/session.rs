//! The interpreter as a session.

use async_trait::async_trait;
use lanecast_base::{Reporter, Result, bail};
use lanecast_ir::session::{Data, Session, Step};
use lanecast_ir::{Bindings, Graph};

use super::{Evaluator, Weights};

pub struct Interpreter {
    bounds: Bindings,
    evaluator: Evaluator,
}

impl Interpreter {
    /// Adds to `weights` what they lack.
    pub async fn load(graph: Graph, bounds: Bindings, weights: &mut Weights, reporter: &Reporter) -> Result<Self> {
        Ok(Self { bounds, evaluator: Evaluator::load(graph, weights, reporter).await? })
    }
}

#[async_trait(?Send)]
impl Session for Interpreter {
    fn bounds(&self) -> Bindings {
        self.bounds
    }

    fn most_in_flight(&self) -> usize {
        1
    }

    fn kernels(&self, _new: usize) -> Vec<&str> {
        Vec::new()
    }

    async fn submit(&mut self, Step { at, inputs, outputs }: Step<'_>) -> Result<()> {
        for (name, data) in inputs.iter() {
            self.evaluator.graph.declared_inputs().check(name)?;
            let Data::Host(bytes) = data else { bail!(InvalidArgument, "the cpu backend cannot read a GPU buffer") };
            self.evaluator.inputs.insert(name.clone(), (bytes.clone(), None));
        }
        self.evaluator.step(at, outputs)
    }

    async fn receive(&mut self) -> Result<Option<Vec<Data>>> {
        Ok(self.evaluator.finished.pop_front())
    }
}
