//! Works out a decoder's `switches` for each step, on the interpreter.

use crate::backend::{Data, Device, Forks, Place, Session, Step};
use crate::error::Result;
use crate::graph::{Bindings, Graph};
use crate::models::FIRST_SWITCH_INPUT;
use crate::passes::{self, Settings};
use crate::report::Reporter;

pub struct Switches {
    session: Box<dyn Session>,
    places: Vec<Place>,
}

impl Switches {
    pub async fn load(graph: &Graph) -> Result<Self> {
        let (places, graph) =
            (vec![Place::Host; graph.outputs.len()], passes::optimize(graph, Settings::default())?.graph);
        Ok(Self {
            session: Device::interpreter().load(graph, Bindings::default(), &Reporter::new(|_| {})).await?,
            places,
        })
    }

    pub fn forks(&self) -> Forks<Self> {
        let (forks, places) = (self.session.forks(), self.places.clone());
        Box::new(move |lane| {
            let (session, places) = (forks(lane), places.clone());
            Box::pin(async { Ok(Self { session: session.await?, places }) })
        })
    }

    /// A flag for each.
    pub async fn at(&mut self, at: Bindings) -> Result<Vec<i32>> {
        if self.places.is_empty() {
            return Ok(Vec::new());
        }
        // What a cancelled call left.
        while self.session.receive().await?.is_some() {}
        self.session.submit(Step { at, inputs: &[], outputs: &self.places }).await?;
        Ok(self.session.receive().await?.iter().flatten().flat_map(Data::values).collect())
    }
}

pub fn inputs(flags: &[i32]) -> Vec<(usize, Data)> {
    (FIRST_SWITCH_INPUT..).zip(flags.iter().map(|&flag| Data::of(&[flag]))).collect()
}
