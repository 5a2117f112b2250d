//! Works out a decoder's `switches` for each step, on the interpreter.

use futures::future::OptionFuture;
use lanecast_backend::{Device, Forks, Place, TensorMap};
use lanecast_base::Reporter;
use lanecast_base::Result;
use lanecast_ir::{Bindings, Graph, names};
use lanecast_passes::{PassSettings, optimize};

use crate::task::runner::Runner;

/// Most decoders have none.
pub struct Switches(Option<Runner>);

impl Switches {
    pub async fn load(graph: &Graph) -> Result<Self> {
        if graph.outputs.is_empty() {
            return Ok(Self(None));
        }
        let mut graph = optimize(graph, PassSettings::default())?.graph;
        graph.name_outputs((0..graph.outputs.len()).map(names::switch));
        let runner =
            Runner::new(&mut Device::interpreter(), graph, Bindings::default(), &Reporter::new(|_| {})).await?;
        Ok(Self(Some(runner)))
    }

    pub fn forks(&mut self) -> Result<Forks<Self>> {
        let runners = self.0.as_mut().map(Runner::forks).transpose()?;
        Ok(Box::new(move |slot| {
            let runner = OptionFuture::from(runners.as_ref().map(|runners| runners(slot)));
            Box::pin(async { runner.await.transpose().map(Self) })
        }))
    }

    /// A flag for each.
    pub async fn at(&mut self, at: Bindings) -> Result<Vec<i32>> {
        let Some(runner) = &mut self.0 else { return Ok(Vec::new()) };
        let flags = runner.run(at, &TensorMap::new(), Place::Host).await?;
        Ok(flags.iter().flat_map(|(_, flag)| flag.values()).collect())
    }
}

pub fn inputs(flags: &[i32]) -> TensorMap {
    flags.iter().enumerate().map(|(index, flag)| (names::switch(index), flag.to_le_bytes().to_vec())).collect()
}
