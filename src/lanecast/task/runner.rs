//! A graph on a device, fed and read by name. `generation` has the loop that generates with it.
//!
//! Any call may be dropped. The next one first discards the results that nobody has read.

mod batch;
mod generation;
mod pace;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use lanecast_backend::{Device, Forks, Place, Session, Step, TensorMap};
use lanecast_base::Reporter;
use lanecast_base::{Result, error};
use lanecast_ir::{Bindings, Graph, Name};
use web_time::Instant;

use super::LoadOptions;
use batch::Batch;
pub use generation::{Generator, Next, PromptChunk};
use pace::Pace;

pub struct Runner {
    pub session: Box<dyn Session>,
    /// The positions that have been submitted. Lowering it cuts the KV cache back. Other slots may watch it.
    pub past: Rc<Cell<usize>>,
    /// How long the host has waited for results, in all.
    pub waited: Duration,
    output_names: Rc<[Name]>,
    /// The steps whose results have not been read.
    in_flight: usize,
    /// And those before them whose results nobody wants.
    abandoned: usize,
    pace: Pace,
    /// Shared with its forks.
    batch: Rc<Batch>,
}

/// For a graph whose one free size starts as `size`.
pub fn sized(size: usize) -> Bindings {
    Bindings { free: [size; _], ..Bindings::default() }
}

impl Runner {
    /// Optimizes the graph, and loads it.
    pub async fn load(
        graph: Graph,
        bounds: Bindings,
        device: &mut Device,
        options: &LoadOptions,
        reporter: &Reporter,
    ) -> Result<Self> {
        let optimized = options.optimize(graph, device.hardware())?;
        Self::new(device, optimized.graph, bounds, reporter).await
    }

    /// Loads a graph that has been optimized.
    pub async fn new(device: &mut Device, graph: Graph, bounds: Bindings, reporter: &Reporter) -> Result<Self> {
        let output_names = graph.output_names().into();
        let session = device.load(graph, bounds, reporter).await?;
        Ok(Self::of(session, output_names, Rc::default()))
    }

    fn of(session: Box<dyn Session>, output_names: Rc<[Name]>, batch: Rc<Batch>) -> Self {
        let pace = Pace::new(session.most_in_flight());
        Self {
            session,
            past: Rc::default(),
            waited: Duration::ZERO,
            output_names,
            in_flight: 0,
            abandoned: 0,
            pace,
            batch,
        }
    }

    /// Makes the runners of the other slots, which decode in one batch with this one.
    pub fn forks(&mut self) -> Result<Forks<Self>> {
        let sessions = self.session.slot()?.forks();
        let output_names = self.output_names.clone();
        let batch = self.batch.clone();
        Ok(Box::new(move |slot| {
            let session = sessions(slot);
            let output_names = output_names.clone();
            let batch = batch.clone();
            Box::pin(async { Ok(Self::of(session.await?, output_names, batch)) })
        }))
    }

    pub fn bounds(&self) -> Bindings {
        self.session.bounds()
    }

    /// Whether no other slot is taking steps.
    pub fn is_alone(&self) -> bool {
        self.batch.members() <= 1
    }

    /// The longest step to take now, with that many tokens of a prompt left. It leaves a row to each other slot.
    pub fn longest_step(&self, left: usize) -> usize {
        let room = (self.bounds().new + 1).saturating_sub(self.batch.members()).max(1);
        self.session.longest_step(left).min(room)
    }

    /// Whether the device is known to have nothing to do.
    pub fn is_idle(&self) -> bool {
        self.in_flight + self.abandoned == 0
    }

    /// Gives up the results of the steps in flight, without waiting for them.
    pub fn abandon(&mut self) {
        self.abandoned += std::mem::take(&mut self.in_flight);
    }

    /// Runs one step, and waits for all of its outputs.
    pub async fn run(&mut self, at: Bindings, inputs: &TensorMap, place: Place) -> Result<TensorMap> {
        self.discard_results().await?;
        self.submit(Step { at, inputs, outputs: &vec![place; self.output_names.len()] }).await?;
        self.receive().await
    }

    /// Runs the next step of a stream, such as a vocoder's.
    pub async fn advance(&mut self, inputs: &TensorMap) -> Result<TensorMap> {
        self.run(Bindings::step(1, self.past.get()), inputs, Place::Host).await
    }

    /// The outputs of the oldest step in flight.
    pub async fn receive(&mut self) -> Result<TensorMap> {
        let start = Instant::now();
        while self.abandoned > 0 {
            self.session.receive().await?;
            self.abandoned -= 1;
        }
        let results = self.session.receive().await?.ok_or_else(|| error!(Internal, "a step gave no result"))?;
        self.waited += start.elapsed();
        self.in_flight = self.in_flight.saturating_sub(1);
        Ok(self.output_names.iter().cloned().zip(results).collect())
    }

    async fn submit(&mut self, step: Step<'_>) -> Result<()> {
        self.session.submit(step).await?;
        self.count(step);
        Ok(())
    }

    fn count(&mut self, step: Step<'_>) {
        self.past.set(step.at.past + step.at.new);
        self.in_flight += usize::from(!step.outputs.is_empty());
    }

    /// Of the steps that ran past a stop or a cancellation.
    pub async fn discard_results(&mut self) -> Result<()> {
        while self.session.receive().await?.is_some() {}
        self.in_flight = 0;
        self.abandoned = 0;
        Ok(())
    }

    /// What brings these outputs to the host.
    fn places(&self, outputs: &[&str]) -> Result<Vec<Place>> {
        let mut places = Vec::new();
        for name in outputs {
            let index = self.output_names.iter().position(|own| own == name);
            let index = index.ok_or_else(|| error!(Internal, "the graph has no output {name:?}"))?;
            places.resize(places.len().max(index + 1), Place::Nowhere);
            places[index] = Place::Host;
        }
        Ok(places)
    }

    #[cfg(test)]
    pub fn fix_steps_in_flight(&mut self, steps: usize) {
        self.pace = Pace::within(steps, steps);
    }
}
