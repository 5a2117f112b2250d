//! The audio models: [`whisper`] transcribes, an [`encoder`] lets a decoder take recordings, and [`speech`] speaks.
//!
//! Transformers work on `[1, time, width]`, and convolutions on `[1, channels, time]`.

pub mod encoder;
pub mod piper;
pub mod speech;
pub mod whisper;

use lanecast_base::Result;
use lanecast_nn::Value;

/// The input that takes log-mel features, frame by frame.
pub const FEATURES: &str = "features";

const MAX_HEADS: usize = 1 << 10;
const MAX_MELS: usize = 512;

/// The logit of a token that must not be drawn. The sampler takes no infinities.
const NEVER: f32 = -1e20;

/// Between the layouts of transformers and of convolutions.
fn swap_time_and_channels(x: Value) -> Result<Value> {
    x.transpose(&[0, 2, 1])
}
