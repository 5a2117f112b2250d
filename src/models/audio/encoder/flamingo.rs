//! Audio Flamingo 3, <https://arxiv.org/abs/2507.08128>, and Music Flamingo, <https://arxiv.org/abs/2511.10289>.
//!
//! Qwen2-Audio's encoder with an MLP. Music Flamingo also turns some columns by angles that grow with the time.

use std::f32::consts::TAU;

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Expr, Math, dims};
use lanecast_media::audio::HOP_LENGTH;
use lanecast_nn::{self as nn, Angles, Scope, Value};

use super::whisper_like::{self, LENGTHS};
use super::{AudioCheckpoint, AudioFamily, AudioNetwork, AudioPiece};
use crate::audio::whisper::encoder::{NORM, WhisperEncoder};

/// llama.cpp's converter gives this one the other's name.
pub const AUDIO_FLAMINGO: AudioFamily =
    AudioFamily { placeholder: "<sound>", ..AudioFamily::new("musicflamingo", &["audioflamingo3"], read) };

pub const MUSIC_FLAMINGO: AudioFamily = AudioFamily {
    model_types: &["musicflamingo"],
    special_tokens: ["<|sound_bos|>", "<|sound_eos|>"],
    ..AUDIO_FLAMINGO
};

/// `[1]`: how many windows come before a piece.
const WINDOW: &str = "window";

struct Config {
    encoder: WhisperEncoder,
    time: Option<RotaryTime>,
}

struct RotaryTime {
    base: f32,
    /// A share of the columns turns with the window's number, and as many with the place in it.
    share: f64,
    seconds_per_token: f32,
}

fn read(checkpoint: &AudioCheckpoint) -> Result<Box<dyn AudioNetwork>> {
    let keys = &checkpoint.model_keys;
    let rope = keys.at("rope_parameters")?;
    let time = RotaryTime {
        base: rope.positive("rope_theta")?.unwrap_or(1200.0),
        share: rope.or("partial_rotary_factor", 0.2)?,
        seconds_per_token: 4.0 * keys.positive("audio_frame_step")?.unwrap_or(0.01),
    };
    let has_time = keys.or("model_type", String::new())? == "musicflamingo";
    Ok(Box::new(Config { encoder: whisper_like::read_encoder(checkpoint)?, time: has_time.then_some(time) }))
}

impl AudioNetwork for Config {
    /// Each window has features of its own.
    fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece> {
        let WhisperEncoder { frames, mels, .. } = self.encoder;
        let window = |(index, samples)| {
            whisper_like::windows([frames, mels], samples, &|frames| {
                let piece = AudioPiece::new(frames.div_ceil(2) / 2).with(LENGTHS, &[0, frames.div_ceil(2)]);
                if self.time.is_some() { piece.with(WINDOW, &[index]) } else { piece }
            })
        };
        samples.chunks(frames * HOP_LENGTH).enumerate().flat_map(window).collect()
    }

    fn forward(&self, weights: &Scope) -> Result<Value> {
        let x = self.encoder.before_last_norm(weights, Some(whisper_like::lengths()?))?;
        let x = NORM.apply(&weights.at("layer_norm"), whisper_like::pooled(x)?)?;
        whisper_like::gelu_projector(weights, self.time.as_ref().map_or(Ok(x), |time| time.rotate(x))?)
    }
}

impl RotaryTime {
    fn rotate(&self, x: Value) -> Result<Value> {
        let columns = (self.share * x.width() as f64) as usize;
        let pairs = columns.div_ceil(2);
        ensure!((1..=x.width() / 4).contains(&pairs), InvalidModel, "time cannot turn {columns} columns twice over");
        let window = nn::input(WINDOW, DType::I32, &dims![1])?.at([0]);
        let [token, pair] = [0, 1].map(Expr::index);
        let seconds = (&window * x.size(1) + &token).cast(DType::F32) * self.seconds_per_token;
        let place = pair.less(pairs as i32).select(window.cast(DType::F32), token.cast(DType::F32) * TAU) / self.base;
        let frequency = ((pair % pairs as i32).cast(DType::F32) * (-2.0 * self.base.ln() / columns as f32)).exp();
        let angle = place * frequency * seconds * -TAU;
        let [cos, sin] =
            [angle.cos(), angle.sin()].map(|wave| nn::tabulate(DType::F32, &dims![x.size(1), 2 * pairs], wave));
        Angles::new(cos?, sin?).interleaved(true).rotate(x.unsqueeze(1)?)?.pick(1, 0)
    }
}
