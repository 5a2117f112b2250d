//! GLM-ASR, which has no paper: <https://github.com/zai-org/GLM-ASR>
//!
//! Whisper's encoder with RoPE on half of each head in place of its table of positions, stacked for an MLP.

use lanecast_base::Result;
use lanecast_ir::{DType, Dim, dims};
use lanecast_media::audio::HOP_LENGTH;
use lanecast_nn::{self as nn, Aliases, Attention, Heads, Rotary, Scope, Value};

use super::{AudioCheckpoint, AudioFamily, AudioNetwork, AudioPiece, whisper_like};
use crate::audio::FEATURES;
use crate::audio::whisper::encoder::{NORM, layer, stem};

pub const GLM_ASR: AudioFamily = AudioFamily {
    placeholder: "<|pad|>",
    around: ["<|begin_of_audio|>", "<|end_of_audio|><|user|>\n"],
    ..AudioFamily::new("glma", &["glmasr"], read)
};

const TENSORS: Aliases = &[
    ("self_attn_layer_norm", "input_layernorm"),
    ("final_layer_norm", "post_attention_layernorm"),
    ("fc1", "mlp.fc1"),
    ("fc2", "mlp.fc2"),
    ("multi_modal_projector.ln_pre", "norm"),
];

const FRAMES: usize = 3000;
const STACKED: usize = 4;

struct Config {
    mels: usize,
    heads: usize,
    rope_theta: f64,
    rotated_share: f64,
}

fn read(checkpoint: &AudioCheckpoint) -> Result<Box<dyn AudioNetwork>> {
    whisper_like::check_activations(checkpoint)?;
    let rope = checkpoint.keys.at("rope_parameters")?;
    Ok(Box::new(Config {
        mels: checkpoint.mels()?,
        heads: checkpoint.heads()?,
        rope_theta: rope.or("rope_theta", 10_000.0)?,
        rotated_share: rope.or("partial_rotary_factor", 0.5)?,
    }))
}

impl AudioNetwork for Config {
    /// Each window has features of its own.
    fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece> {
        let piece = |frames: usize| AudioPiece::new(frames.div_ceil(2) / STACKED);
        samples
            .chunks(FRAMES * HOP_LENGTH)
            .flat_map(|own| whisper_like::windows([FRAMES, self.mels], own, &piece))
            .collect()
    }

    fn forward(&self, weights: &Scope) -> Result<Value> {
        let weights = &weights.clone().aliased(if weights.is_gguf() { &[] } else { TENSORS });
        let x = stem(weights, nn::input(FEATURES, DType::F32, &dims![1, FRAMES, self.mels])?, None)?;
        let heads = Heads::dividing(x.width(), self.heads)?;
        let rotary = Rotary::plain(self.rope_theta, (self.rotated_share * heads.width as f64) as usize)?;
        // GGUF is made of the original, where a pair's columns are neighbours.
        let angles = rotary.range(FRAMES / 2, &Dim::ZERO, &x.size(1))?.interleaved(weights.is_gguf());
        let attention = Attention::new(heads).rope(angles);
        let x = weights.list("layers").iter().try_fold(x, |x, weights| layer(weights, &attention, x))?;
        let x = NORM.apply(&weights.at("multi_modal_projector.ln_pre"), x)?;
        whisper_like::gelu_projector(weights, whisper_like::stack(x, STACKED)?)
    }
}
