//! MERaLiON 2: <https://arxiv.org/abs/2412.09818>
//!
//! Whisper's encoder and one more norm, stacked for a linear layer and a SwiGLU.

use lanecast_base::Result;
use lanecast_ir::Math;
use lanecast_nn::{self as nn, Scope, Value, linear};

use super::{AudioCheckpoint, AudioFamily, AudioNetwork, AudioPiece, whisper_like};
use crate::audio::whisper::encoder::{NORM, WhisperEncoder};

pub const MERALION: AudioFamily =
    AudioFamily { placeholder: "<SpeechHere>", ..AudioFamily::new("meralion", &[], read) };

struct Config {
    encoder: WhisperEncoder,
    stacked: usize,
}

fn read(checkpoint: &AudioCheckpoint) -> Result<Box<dyn AudioNetwork>> {
    let encoder = whisper_like::read_encoder(checkpoint)?;
    let stacked = checkpoint.keys.count("projector.stack_factor", encoder.positions())?;
    Ok(Box::new(Config { encoder, stacked }))
}

impl AudioNetwork for Config {
    fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece> {
        let Self { encoder, stacked } = self;
        whisper_like::windows([encoder.frames, encoder.mels], samples, &|_| {
            AudioPiece::new(encoder.positions() / stacked)
        })
    }

    fn forward(&self, weights: &Scope) -> Result<Value> {
        let x = NORM.apply(&weights.at("mm.a.norm_pre"), self.encoder.forward(weights)?)?;
        let layer = |index, x| linear(&weights.at("mm.a.mlp").index(index), x);
        let x = nn::map(layer(0, whisper_like::stack(x, self.stacked)?)?.silu())?;
        layer(3, nn::map(layer(1, x)?.silu() * layer(2, x)?)?)
    }
}
