//! Qwen2-Audio: <https://arxiv.org/abs/2407.10759>
//!
//! Whisper's encoder with its padding masked, a mean over each two positions, and a linear projector.

use lanecast_base::Result;
use lanecast_nn::{Scope, Value, linear};

use super::whisper_like::{self, LENGTHS};
use super::{AudioCheckpoint, AudioFamily, AudioNetwork, AudioPiece};
use crate::audio::whisper::encoder::{NORM, WhisperEncoder};

pub const QWEN2_AUDIO: AudioFamily = AudioFamily {
    placeholder: "<|AUDIO|>",
    around: ["<|audio_bos|>", "<|audio_eos|>\n"],
    ..AudioFamily::new("qwen2a", &["qwen2_audio"], read)
};

struct Config {
    encoder: WhisperEncoder,
}

fn read(checkpoint: &AudioCheckpoint) -> Result<Box<dyn AudioNetwork>> {
    Ok(Box::new(Config { encoder: whisper_like::read_encoder(checkpoint)? }))
}

impl AudioNetwork for Config {
    fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece> {
        whisper_like::windows([self.encoder.frames, self.encoder.mels], samples, &|frames| {
            let positions = frames.div_ceil(2);
            AudioPiece::new(positions / 2).with(LENGTHS, &[0, positions])
        })
    }

    fn forward(&self, weights: &Scope) -> Result<Value> {
        let x = self.encoder.before_last_norm(weights, Some(whisper_like::lengths()?))?;
        let x = NORM.apply(&weights.at("layer_norm"), whisper_like::pooled(x)?)?;
        linear(&weights.at("multi_modal_projector.linear"), x)
    }
}
