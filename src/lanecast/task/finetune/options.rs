//! The options of training, the same for the command line and the npm package.

use lanecast_base::Result;
use lanecast_models::adapter::MAX_RANK;
use serde::Deserialize;

use crate::task::options::check_range;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct TrainOptions {
    /// By default it is 8, or that of the adapter that training starts from.
    pub rank: Option<usize>,
    /// By default there are three passes over the examples, and 60 steps at least.
    pub steps: Option<usize>,
    /// At its peak.
    pub learning_rate: f64,
    /// The examples whose gradients a step adds up.
    pub batch_size: usize,
    /// How many examples are only measured.
    pub held_out: Option<usize>,
    pub seed: u64,
    /// The least time from one checkpoint to the next.
    pub checkpoint_seconds: f64,
    /// Whether to go on from the run's latest checkpoint, if it has one.
    pub resume: bool,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            rank: None,
            steps: None,
            learning_rate: 5e-4,
            batch_size: 4,
            held_out: None,
            seed: 0,
            checkpoint_seconds: 30.0,
            resume: true,
        }
    }
}

impl TrainOptions {
    pub fn check(&self) -> Result<()> {
        check_range("the rank", self.rank, 1..=MAX_RANK)?;
        check_range("the number of steps", self.steps, 1..=1 << 30)?;
        check_range("the learning rate", Some(self.learning_rate), 0.0..=1.0)?;
        check_range("the batch size", Some(self.batch_size), 1..=1 << 20)?;
        check_range("the time between checkpoints", Some(self.checkpoint_seconds), 0.0..=1e6)
    }
}
