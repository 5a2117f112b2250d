//! Whisper's encoder, which several chat models have too.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Expr, Math, dims};
use lanecast_nn::{self as nn, Activation, Aliases, Attention, Convolution, Heads, Normalizer, Scope, Value, mlp};

use crate::audio::{FEATURES, MAX_MELS, swap_time_and_channels};

pub const NORM: Normalizer = Normalizer::Layer(1e-5);

pub(super) const TENSORS: Aliases = &[("o_proj", "out_proj")];

const MAX_POSITIONS: usize = 1 << 13;

pub struct WhisperEncoder {
    /// Of one window.
    pub frames: usize,
    pub mels: usize,
    heads: usize,
}

impl WhisperEncoder {
    pub fn read(weights: &Scope, heads: usize) -> Result<Self> {
        let [positions, _] = weights.sizes("embed_positions.weight")?;
        let [_, mels, _] = weights.sizes("conv1.weight")?;
        let fits = (8..=MAX_POSITIONS).contains(&positions) && mels <= MAX_MELS;
        ensure!(fits, InvalidModel, "the audio encoder has {positions} positions of {mels} mels");
        Ok(Self { frames: 2 * positions, mels, heads })
    }

    pub fn positions(&self) -> usize {
        self.frames / 2
    }

    /// From the input `FEATURES`, `[1, frames, mels]`, to `[1, positions, width]`.
    pub fn forward(&self, weights: &Scope) -> Result<Value> {
        NORM.apply(&weights.at("layer_norm"), self.before_last_norm(weights, None)?)
    }

    /// `lengths` are those of [`Attention::lengths`].
    pub fn before_last_norm(&self, weights: &Scope, lengths: Option<Value>) -> Result<Value> {
        let x = stem(weights, nn::input(FEATURES, DType::F32, &dims![1, self.frames, self.mels])?, None)?;
        layers(weights, self.heads, lengths, x + weights.table("embed_positions.weight", x.width())?)
    }
}

/// `[batch, frames, mels]` to `[batch, frames / 2, width]`. With the `frames` of row `Expr::index(0)`, it ends there.
pub fn stem(weights: &Scope, features: Value, frames: Option<Expr>) -> Result<Value> {
    let convolve = |name, stride, x| {
        Activation::Gelu.apply(Convolution { stride, dilation: 1, padding: 1 }.apply(&weights.at(name), x)?)
    };
    let mut x = convolve("conv1", 1, swap_time_and_channels(features)?)?;
    if let Some(frames) = frames {
        x = nn::tabulate(DType::F32, &x.shape(), Expr::index(2).less(frames).select(x, 0.0))?;
    }
    swap_time_and_channels(convolve("conv2", 2, x)?)
}

pub fn layers(weights: &Scope, heads: usize, lengths: Option<Value>, x: Value) -> Result<Value> {
    let attention = Attention::new(Heads::dividing(x.width(), heads)?).lengths(lengths);
    weights.list("layers").iter().try_fold(x, |x, weights| layer(weights, &attention, x))
}

pub fn layer(weights: &Scope, attention: &Attention, x: Value) -> Result<Value> {
    let weights = weights.clone().aliased(TENSORS);
    let x = x + self_attention(&weights, attention, x)?;
    Ok(x + feed_forward(&weights, x)?)
}

pub(super) fn self_attention(weights: &Scope, attention: &Attention, x: Value) -> Result<Value> {
    attention.apply(&weights.at("self_attn"), NORM.apply(&weights.at("self_attn_layer_norm"), x)?)
}

pub(super) fn feed_forward(weights: &Scope, x: Value) -> Result<Value> {
    mlp(weights, Activation::Gelu, NORM.apply(&weights.at("final_layer_norm"), x)?)
}
