//! Works out a decoder's `switches` for each step, on the interpreter.

use std::rc::Rc;

use lanecast_backend::{Device, Place, TensorMap};
use lanecast_base::{Reporter, Result};
use lanecast_ir::{Bindings, Graph, names};
use lanecast_passes::{PassSettings, optimize};
use tokio::sync::Mutex;

use crate::task::runner::Runner;

/// Most decoders have none. They have no state, so the slots share them.
#[derive(Clone)]
pub struct Switches(Option<Rc<Mutex<Runner>>>);

impl Switches {
    pub async fn load(graph: &Graph) -> Result<Self> {
        if graph.outputs.is_empty() {
            return Ok(Self(None));
        }
        let mut graph = optimize(graph, PassSettings::default())?.graph;
        graph.name_outputs((0..graph.outputs.len()).map(names::switch));
        let runner =
            Runner::new(&mut Device::interpreter(), graph, Bindings::default(), &Reporter::new(|_| {})).await?;
        Ok(Self(Some(Rc::new(runner.into()))))
    }

    /// A flag for each.
    pub async fn at(&self, at: Bindings) -> Result<Vec<i32>> {
        let Some(runner) = &self.0 else { return Ok(Vec::new()) };
        let flags = runner.lock().await.run(at, &TensorMap::new(), Place::Host).await?;
        Ok(flags.iter().flat_map(|(_, flag)| flag.values()).collect())
    }
}

pub fn inputs(flags: &[i32]) -> TensorMap {
    flags.iter().enumerate().map(|(index, flag)| (names::switch(index), flag.to_le_bytes().to_vec())).collect()
}
