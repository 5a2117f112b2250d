//! What the families of conformers share: <https://arxiv.org/abs/2005.08100>
//!
//! Strided convolutions subsample the frames. Each layer then has attention and a depthwise convolution between two
//! halves of a feed-forward block. A piece is padded, so whatever looks at its neighbours must know where it ends.

use lanecast_base::Result;
use lanecast_ir::{DType, Dim, Expr, Math, Reducer, Symbol, dims};
use lanecast_nn::{self as nn, Scope, Value, linear};

use super::AudioPiece;
use crate::audio::FEATURES;

/// Of one piece. Its attention is quadratic, and its first convolution wide.
pub const MAX_FRAMES: usize = 3000;

/// `[2]`: how many of the frames are no padding, and how many of the tokens.
pub const LENGTHS: &str = "lengths";

/// `subsampling` is the frames of one token.
pub fn pieces(features: &[f32], mels: usize, subsampling: usize) -> Vec<AudioPiece> {
    let piece = |features: &[f32]| {
        let frames = features.len() / mels;
        let tokens = frames.div_ceil(subsampling);
        let piece = AudioPiece::new(tokens).with(LENGTHS, &[frames, tokens]);
        let length = piece.size * subsampling * mels;
        piece.with_features(features, length)
    };
    features.chunks(MAX_FRAMES * mels).map(piece).collect()
}

/// `[1, 1, frames, mels]`.
pub fn features(mels: usize, subsampling: usize) -> Result<Value> {
    nn::input(FEATURES, DType::F32, &dims![1, 1, Dim::from(Symbol::Free(0)) * subsampling, mels])
}

fn lengths() -> Result<Value> {
    nn::input(LENGTHS, DType::I32, &dims![2])
}

/// How many tokens are no padding.
pub fn tokens() -> Result<Expr> {
    Ok(lengths()?.at([1]))
}

/// A ReLU on `[1, channels, time, mels]`, whose positions are `stride` frames apart. It leaves zeros past the end, which
/// the next convolution must find there.
pub fn masked_relu(x: Value, stride: i32) -> Result<Value> {
    let is_inside = (Expr::index(2) * stride).less(lengths()?.at([0]));
    nn::map_to(DType::F32, is_inside.select(x.maximum(0), 0.0))
}

/// `[1, time, a, b]` as `[1, time, a * b]`.
pub fn join_last_axes(x: Value) -> Result<Value> {
    x.reshape(&dims![1, Symbol::Free(0), x.size(2) * x.size(3)])
}

/// A linear layer, half of whose outputs gate the others.
pub fn glu(weights: &Scope, x: Value) -> Result<Value> {
    let [x, gate] = linear(weights, x)?.chunks()?;
    Ok(x * gate.sigmoid())
}

#[derive(PartialEq)]
pub enum Padding {
    Same,
    Causal,
}

/// Over the time of `[1, time, channels]`.
pub fn depthwise_conv(weights: &Scope, x: Value, padding: Padding) -> Result<Value> {
    let [_, _, _, taps] = weights.sizes("weight")?;
    let kernel = weights.constant("weight", &[x.width(), taps])?;
    let [_, time, channel, tap] = &std::array::from_fn(Expr::index);
    let source = time + tap - Dim::from(if padding == Padding::Causal { taps - 1 } else { taps / 2 });
    let term = kernel.at([channel, tap]) * x.at([&0.into(), &source, channel]);
    let x = nn::reduce(Reducer::Sum, &x.shape(), &dims![taps], source.within(tokens()?).select(term, 0.0))?;
    Ok(weights.optional("bias", &[x.width()])?.map_or(x, |bias| x + bias))
}

/// LFM2's converter has folded the statistics into the weight and the bias.
pub fn batch_norm(weights: &Scope, x: Value) -> Result<Value> {
    let vector = |name| weights.constant(name, &[x.width()]);
    let standardized = match weights.has("running_mean") {
        true => (x.expr() - vector("running_mean")?) / (vector("running_var")?.expr() + 1e-5).sqrt(),
        false => x.expr(),
    };
    nn::map(standardized * vector("weight")? + vector("bias")?)
}
