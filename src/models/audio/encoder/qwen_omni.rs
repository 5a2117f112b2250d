//! The audio encoder of Qwen2.5-Omni: <https://arxiv.org/abs/2503.20215>
//!
//! Qwen2-Audio's, but that each chunk of two seconds goes through it apart. A piece is a batch of chunks.

use lanecast_base::Result;
use lanecast_ir::{DType, Expr, Math, dims};
use lanecast_media::audio::{FeatureExtractor, HOP_LENGTH};
use lanecast_nn::{self as nn, Scope, Value, linear};

use super::whisper_like::{self, LENGTHS};
use super::{AudioCheckpoint, AudioFamily, AudioNetwork, AudioPiece, sinusoid};
use crate::audio::FEATURES;
use crate::audio::whisper::encoder::{NORM, layers, stem};

pub const QWEN_OMNI: AudioFamily = AudioFamily {
    configs: &["/thinker_config/audio_config", "/audio_config"],
    placeholder: "<|AUDIO|>",
    around: ["<|audio_bos|>", "<|audio_eos|>"],
    ..AudioFamily::new("qwen2.5o", &["qwen2_5_omni", "qwen2_5_omni_thinker"], read)
};

const CHUNK_FRAMES: usize = 200;
const CHUNKS: usize = 4;

struct Config {
    mels: usize,
    heads: usize,
}

fn read(checkpoint: &AudioCheckpoint) -> Result<Box<dyn AudioNetwork>> {
    whisper_like::check_activations(checkpoint)?;
    checkpoint.keys.expect("n_window", (CHUNK_FRAMES / 2) as f64)?;
    Ok(Box::new(Config { mels: checkpoint.mels()?, heads: checkpoint.heads()? }))
}

impl AudioNetwork for Config {
    fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece> {
        // Silence follows a recording, and is then left out.
        let mut features = FeatureExtractor::Whisper.extract(samples, samples.len() + 4 * HOP_LENGTH, self.mels);
        features.truncate(samples.len().div_ceil(HOP_LENGTH) * self.mels);
        let length = CHUNKS * CHUNK_FRAMES * self.mels;
        let piece = |features: &[f32]| {
            let frames = features.len() / self.mels;
            AudioPiece::new(frames.div_ceil(2) / 2).with_features(features, length).with(LENGTHS, &[frames])
        };
        features.chunks(length).map(piece).collect()
    }

    fn forward(&self, weights: &Scope) -> Result<Value> {
        let features = nn::input(FEATURES, DType::F32, &dims![CHUNKS, CHUNK_FRAMES, self.mels])?;
        let all = nn::input(LENGTHS, DType::I32, &dims![1])?.at([0]);
        let frames = (all - Expr::index(0) * CHUNK_FRAMES as i32).limited(0, CHUNK_FRAMES as i32);
        let lengths = nn::tabulate(DType::I32, &dims![CHUNKS, 2], Expr::index(1) * ((&frames + 1) / 2))?;
        let x = stem(weights, features, Some(frames))?;
        let x = layers(weights, self.heads, Some(lengths), x + sinusoid(Expr::index(1), x.width()))?;
        let x = whisper_like::pooled(x.reshape(&dims![1, CHUNKS * CHUNK_FRAMES / 2, x.width()])?)?;
        let projector = if weights.is_gguf() { "multi_modal_projector.linear" } else { "proj" };
        linear(&weights.at(projector), NORM.apply(&weights.at("ln_post"), x)?)
    }
}
