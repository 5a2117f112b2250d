//! What the families share that have Whisper's encoder, or its layers, under a projector.

use lanecast_base::Result;
use lanecast_ir::{DType, Expr, dims};
use lanecast_media::audio::{FeatureExtractor, HOP_LENGTH};
use lanecast_nn::{self as nn, Activation, Scope, Value, named_mlp};

use super::{AudioCheckpoint, AudioNetwork, AudioPiece};
use crate::audio::whisper::encoder::WhisperEncoder;

/// `[1, 2]`: zero, and how many of the attention's positions are no padding.
pub const LENGTHS: &str = "lengths";

pub fn lengths() -> Result<Value> {
    nn::input(LENGTHS, DType::I32, &dims![1, 2])
}

pub fn check_activations(checkpoint: &AudioCheckpoint) -> Result<()> {
    Activation::Gelu.expect(&checkpoint.keys, "hidden_act")?;
    Activation::Gelu.expect(&checkpoint.model_keys, "projector_hidden_act")
}

pub fn read_encoder(checkpoint: &AudioCheckpoint) -> Result<WhisperEncoder> {
    check_activations(checkpoint)?;
    WhisperEncoder::read(&checkpoint.weights, checkpoint.heads()?)
}

/// A piece for each window, of which the last is filled with silence. `piece` makes it, from how many of its frames
/// are of the recording.
pub fn windows([frames, mels]: [usize; 2], samples: &[f32], piece: &dyn Fn(usize) -> AudioPiece) -> Vec<AudioPiece> {
    let features =
        FeatureExtractor::Whisper.extract(samples, samples.len().next_multiple_of(frames * HOP_LENGTH), mels);
    let recorded = samples.len().div_ceil(HOP_LENGTH);
    let window = |(index, own): (usize, &[f32])| {
        piece((recorded - index * frames).min(frames)).with_features(own, frames * mels)
    };
    features.chunks(frames * mels).enumerate().map(window).collect()
}

/// Whisper's encoder, whose positions are stacked for a projector. A window's silence becomes tokens too.
struct StackedWhisper {
    encoder: WhisperEncoder,
    stack_factor: usize,
    projector: Projector,
}

type Projector = fn(&Scope, Value) -> Result<Value>;

pub fn read_stacked(checkpoint: &AudioCheckpoint, projector: Projector) -> Result<Box<dyn AudioNetwork>> {
    let encoder = read_encoder(checkpoint)?;
    Ok(Box::new(StackedWhisper { encoder, stack_factor: stack_factor(&checkpoint.weights)?, projector }))
}

impl AudioNetwork for StackedWhisper {
    fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece> {
        windows([self.encoder.frames, self.encoder.mels], samples, &|_| {
            AudioPiece::new(self.encoder.positions() / self.stack_factor)
        })
    }

    fn forward(&self, weights: &Scope) -> Result<Value> {
        let x = stack(self.encoder.forward(weights)?, self.stack_factor)?;
        (self.projector)(weights, x)
    }
}

/// How many of the encoder's positions the projector takes at once.
fn stack_factor(weights: &Scope) -> Result<usize> {
    let [_, stacked] = weights.sizes("multi_modal_projector.linear_1.weight")?;
    let [width] = weights.sizes("layer_norm.weight")?;
    Ok((stacked / width).max(1))
}

/// Each `factor` positions side by side. Those that are left over go, as in llama.cpp.
pub fn stack(x: Value, factor: usize) -> Result<Value> {
    let stacks = x.size(1).fixed().unwrap_or(0) / factor;
    let whole = nn::tabulate(DType::F32, &dims![1, stacks * factor, x.width()], x.at(Expr::position(3)))?;
    whole.reshape(&dims![1, stacks, factor * x.width()])
}

/// The mean of each two positions.
pub fn pooled(x: Value) -> Result<Value> {
    stack(x, 2)?.unflatten(&[2, x.width()])?.mean(2)?.pick(2, 0)
}

pub fn gelu_projector(weights: &Scope, x: Value) -> Result<Value> {
    named_mlp(&weights.at("multi_modal_projector"), ["linear_1", "linear_2"], Activation::Gelu, x)
}
