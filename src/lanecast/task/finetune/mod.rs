//! Trains a LoRA adapter.
//!
//! The device gives each example's gradients, and the host adds them up and takes the optimizer's step. So all that a
//! run has learned is on the host at all times, and outlives the device.

mod checkpoints;
mod data;
mod graph;
mod options;
mod setup;

use std::iter::once;

pub use checkpoints::Checkpoints;
use checkpoints::State;
use data::Batches;
pub use data::{Dataset, Example};
use futures_lite::future::or;
use lanecast_backend::{Footprint, Place, Session, Step};
use lanecast_base::{Code, Error, Result, ensure, error};
use lanecast_ir::Bindings;
use lanecast_simd::optimizer::{AdamW, add_floats, length};
pub use options::TrainOptions;
use serde::Serialize;
use web_time::Instant;

use super::Placement;
use super::engine::switches::{self, Switches};

/// Gradients that are longer together are scaled down to this.
const MAX_GRADIENT_NORM: f64 = 1.0;
const WEIGHT_DECAY: f32 = 0.01;

/// How often the held-out loss is measured, beside at the start.
const EVALUATIONS: usize = 10;

pub struct Trainer {
    session: Box<dyn Session>,
    /// Whether it has the adapter as that is now.
    is_current: bool,
    state: State,
    batches: Batches,
    checkpoints: Checkpoints,
    /// The step of the latest checkpoint.
    saved: Option<usize>,
    steps: usize,
    options: TrainOptions,
    logits_width: usize,
    switches: Switches,
    pub placement: Placement,
}

/// What is told before the first step, and after each. A loss is the mean over trained tokens, in nats.
#[derive(Clone, Default, Serialize)]
pub struct TrainingStep {
    /// How many have been taken.
    pub step: usize,
    pub steps: usize,
    /// Of the step's examples, before it.
    pub loss: Option<f64>,
    pub held_out_loss: Option<f64>,
    /// Before clipping.
    pub gradient_norm: Option<f64>,
    pub learning_rate: Option<f64>,
    /// That the step has taken in, and its time.
    pub tokens: usize,
    pub seconds: f64,
}

#[derive(Clone, Copy)]
enum Subset<'a> {
    Batch(&'a [usize]),
    HeldOut,
}

impl Trainer {
    /// Takes the steps that are left, unless `stop` comes first. However it ends, it leaves a checkpoint.
    pub async fn train(&mut self, stop: impl Future, on_step: &mut dyn FnMut(TrainingStep)) -> Result<()> {
        let stopped = async {
            stop.await;
            Err(error!(Aborted, "training was stopped"))
        };
        let outcome = or(stopped, self.run(on_step)).await;
        let is_sound = outcome.as_ref().err().is_none_or(|error| error.code != Code::NonFiniteLogits);
        let saved = if is_sound { self.save().await } else { Ok(()) };
        outcome.and(saved).map_err(|error| match self.saved {
            Some(step) => {
                Error::new(error.code, format_args!("{}; there is a checkpoint of step {step}", error.message))
            }
            None => error,
        })
    }

    /// The adapter's files, with their names. `base` names the model.
    pub fn files(&self, base: &str) -> [(&'static str, Vec<u8>); 2] {
        self.state.adapter.to_peft(base)
    }

    pub fn footprint(&self) -> Option<Footprint> {
        self.session.footprint(0)
    }

    async fn run(&mut self, on_step: &mut dyn FnMut(TrainingStep)) -> Result<()> {
        let steps = self.steps;
        let held_out_loss = self.held_out_loss().await?;
        on_step(TrainingStep { step: self.state.step, steps, held_out_loss, ..TrainingStep::default() });
        let mut gradients = vec![0.0; self.state.adapter.values.len()];
        let mut last_save = Instant::now();
        while self.state.step < steps {
            let start = Instant::now();
            let batch = self.batches.at(self.state.step);
            gradients.fill(0.0);
            let (loss, trained) = self.loss(Subset::Batch(&batch), &mut gradients).await?;
            let norm = length(&gradients) / trained;
            self.check_finite("gradient", norm)?;
            let mut elapsed = start.elapsed();
            // Only now is the adapter known to be good.
            if self.saved.is_none() || last_save.elapsed().as_secs_f64() >= self.options.checkpoint_seconds {
                self.save().await?;
                last_save = Instant::now();
            }

            let start = Instant::now();
            let learning_rate = self.options.learning_rate * schedule(self.state.step, steps);
            let State { step, adapter, moments } = &mut self.state;
            *step += 1;
            let factor = (MAX_GRADIENT_NORM / (norm + 1e-6)).min(1.0) / trained;
            let optimizer = AdamW { learning_rate: learning_rate as f32, weight_decay: WEIGHT_DECAY, step: *step };
            optimizer.apply(&mut adapter.values, moments, &gradients, factor as f32);
            self.is_current = false;
            elapsed += start.elapsed();

            let step = *step;
            let is_due = step == steps || step.is_multiple_of(steps.div_ceil(EVALUATIONS));
            on_step(TrainingStep {
                step,
                steps,
                loss: Some(loss),
                held_out_loss: if is_due { self.held_out_loss().await? } else { None },
                gradient_norm: Some(norm),
                learning_rate: Some(learning_rate),
                tokens: batch.iter().map(|&index| self.batches.examples[index].tokens.len() - 1).sum(),
                seconds: elapsed.as_secs_f64(),
            });
        }
        // No step has yet shown that the last has left it good.
        self.loss(Subset::Batch(&[0]), &mut []).await.map(drop)
    }

    async fn save(&mut self) -> Result<()> {
        if self.saved != Some(self.state.step) {
            self.checkpoints.save(&self.state).await?;
            self.saved = Some(self.state.step);
        }
        Ok(())
    }

    async fn held_out_loss(&mut self) -> Result<Option<f64>> {
        if self.batches.held_out.is_empty() {
            return Ok(None);
        }
        self.loss(Subset::HeldOut, &mut []).await.map(|(loss, _)| Some(loss))
    }

    /// The mean loss, and the tokens that it is over. Unless `gradients` is empty, those of the sum are added to it.
    async fn loss(&mut self, subset: Subset<'_>, gradients: &mut [f32]) -> Result<(f64, f64)> {
        let Self { session, state: State { adapter, .. }, batches, .. } = self;
        let examples: Vec<_> = match subset {
            Subset::Batch(indices) => indices.iter().map(|&index| &batches.examples[index]).collect(),
            Subset::HeldOut => batches.held_out.iter().collect(),
        };
        let ranges = adapter.updates.iter().filter(|_| !gradients.is_empty()).flat_map(|update| update.ranges());
        let ranges: Vec<_> = ranges.rev().collect();
        let outputs = &vec![Place::Host; 1 + ranges.len()];
        let mut sum = 0.0;
        // The device works on one example while the host adds up the one before.
        for (index, example) in examples.iter().map(Some).chain(once(None)).enumerate() {
            if let Some(example) = example {
                let at = example.sizes(self.logits_width);
                let flags = self.switches.at(Bindings::step(at.free[0], 0)).await?;
                let mut inputs = example.add_to(switches::inputs(&flags), at);
                if !std::mem::replace(&mut self.is_current, true) {
                    inputs = inputs.with(graph::PARAMETERS, &adapter.values);
                }
                session.submit(Step { at, inputs: &inputs, outputs }).await?;
            }
            if index > 0 {
                let results = session.receive().await?.ok_or_else(|| error!(Internal, "a step gave no result"))?;
                sum += results[0].values::<f32>().into_iter().map(f64::from).sum::<f64>();
                for (range, gradient) in ranges.iter().zip(&results[1..]) {
                    add_floats(&mut gradients[range.clone()], gradient.bytes().unwrap_or_default());
                }
            }
        }
        let trained = examples.iter().map(|example| example.trained_tokens()).sum::<usize>() as f64;
        self.check_finite("loss", sum).map(|()| (sum / trained, trained))
    }

    fn check_finite(&self, name: &str, value: f64) -> Result<()> {
        let step = self.state.step;
        let advice = if step > 0 { "; try a lower learning rate" } else { "" };
        ensure!(value.is_finite(), NonFiniteLogits, "after {step} steps the {name} is not finite{advice}");
        Ok(())
    }
}

/// The share of the learning rate: it rises over the first tenth of the steps, and then falls in a line toward zero.
fn schedule(step: usize, steps: usize) -> f64 {
    let warmup = steps / 10;
    if step < warmup { (step + 1) as f64 / warmup as f64 } else { (steps - step) as f64 / (steps - warmup) as f64 }
}
