//! MiMo-Audio: <https://arxiv.org/abs/2512.23808>
//!
//! A causal transformer's positions become codes, by residual vector quantization. Their embeddings are added, and a
//! second transformer makes a token of each group of them.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Dim, Expr, Math, Op, Reducer, Symbol, dims};
use lanecast_media::audio::FeatureExtractor;
use lanecast_nn::{
    self as nn, Activation, Attention, Convolution, Heads, Normalizer, Rotary, Scope, Value, gated_mlp, project,
};

use super::whisper_like::{self, LENGTHS};
use super::{AudioCheckpoint, AudioFamily, AudioNetwork, AudioPiece};
use crate::audio::whisper::encoder::{NORM, layer, stem};
use crate::audio::{FEATURES, swap_time_and_channels};

pub const MIMO_AUDIO: AudioFamily = AudioFamily {
    sample_rate: 24000,
    placeholder: "<|audio_pad|>",
    around: ["<|mimo_audio_start|>", "<|mimo_audio_end|>"],
    ..AudioFamily::new("mimo_audio", &[], read)
};

/// Of a piece: a minute.
const MAX_FRAMES: usize = 6000;
const FRAMES_PER_CODE: usize = 4;
/// The result of this layer is added to that of the last.
const SKIP_FROM: usize = 2;

struct Config {
    mels: usize,
    heads: usize,
    /// For each layer, how many positions one sees, if not all before it.
    windows: Vec<Option<usize>>,
    codebook_sizes: Vec<usize>,
    group: usize,
    local_norm: Normalizer,
}

fn read(checkpoint: &AudioCheckpoint) -> Result<Box<dyn AudioNetwork>> {
    let keys = &checkpoint.keys;
    let window = keys.count("window_size", MAX_FRAMES)? + 1;
    let modes: Vec<f64> = keys.need("wa_pattern_mode")?;
    if modes.len() != checkpoint.weights.at("layers").count() || modes.len() <= SKIP_FROM {
        return Err(keys.invalid("wa_pattern_mode", "one for each of three or more layers"));
    }
    Ok(Box::new(Config {
        mels: checkpoint.mels()?,
        heads: checkpoint.heads()?,
        windows: modes.into_iter().map(|mode| (mode != -1.0).then_some(window)).collect(),
        codebook_sizes: keys.need("rvq.codebook_size")?,
        group: keys.count("local_group_size", 64)?,
        local_norm: Normalizer::Rms(keys.or("layer_norm_eps", 1e-5)?),
    }))
}

impl AudioNetwork for Config {
    fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece> {
        let piece = |features: &[f32]| {
            let frames = features.len() / self.mels;
            let codes = frames.div_ceil(2) / 2;
            let tokens = codes.div_ceil(self.group);
            let piece = AudioPiece::new(tokens).with(LENGTHS, &[frames, codes]);
            let length = piece.size * self.group * FRAMES_PER_CODE * self.mels;
            piece.with_features(features, length)
        };
        FeatureExtractor::Mimo.extract(samples, 0, self.mels).chunks(MAX_FRAMES * self.mels).map(piece).collect()
    }

    fn forward(&self, weights: &Scope) -> Result<Value> {
        let lengths = nn::input(LENGTHS, DType::I32, &dims![2])?;
        let embedded = self.quantize(weights, self.encode(weights, lengths.at([0]))?)?;
        let x = nn::map_to(DType::F32, Expr::index(0).less(lengths.at([1])).select(embedded, 0.0))?;
        let mut x = x.reshape(&dims![Symbol::Free(0), self.group, x.width()])?;

        let heads = Heads::dividing(x.width(), self.heads)?;
        let attention = Attention::new(heads).rope(Rotary::plain(640_000.0, heads.width)?.range(
            self.group,
            &Dim::ZERO,
            &x.size(1),
        )?);
        for layer in weights.list("mm.a.local_blk") {
            x = x + attention.apply(&layer.at("self_attn"), self.local_norm.apply(&layer.at("ln1"), x)?)?;
            x = x + gated_mlp(&layer.at("mlp"), Activation::Silu, self.local_norm.apply(&layer.at("ln2"), x)?)?;
        }
        let x = self.local_norm.apply(&weights.at("mm.a.local_norm"), x)?;
        whisper_like::gelu_projector(weights, x.reshape(&dims![1, Symbol::Free(0), self.group * x.width()])?)
    }
}

impl Config {
    /// `[codes, width]`. It is causal, so its padding needs no mask.
    fn encode(&self, weights: &Scope, frames: Expr) -> Result<Value> {
        let codes = Dim::from(Symbol::Free(0)) * self.group;
        let features = nn::input(FEATURES, DType::F32, &dims![1, &codes * FRAMES_PER_CODE, self.mels])?;
        let mut x = stem(weights, features, Some(frames))?;
        let heads = Heads::dividing(x.width(), self.heads)?;
        let angles = Rotary::plain(10_000.0, heads.width)?.up_to(MAX_FRAMES / 2, &x.size(1))?;
        let attention = Attention::new(heads).causal(0).rope(angles);
        let mut skipped = x;
        for (index, (weights, &window)) in weights.list("layers").iter().zip(&self.windows).enumerate() {
            x = layer(weights, &attention.clone().window(window), x)?;
            skipped = if index == SKIP_FROM { x } else { skipped };
        }
        let x = swap_time_and_channels(NORM.apply(&weights.at("layer_norm"), x + skipped)?)?;
        let x = Convolution { stride: 2, ..Convolution::PLAIN }.apply(&weights.at("downsample.conv"), x)?;
        let x = NORM.apply(&weights.at("downsample.norm"), swap_time_and_channels(Activation::Gelu.apply(x)?)?)?;
        x.reshape(&dims![codes, x.width()])
    }

    /// Each codebook takes its nearest entry from what is left. The result is the sum of those codes' embeddings.
    fn quantize(&self, weights: &Scope, mut rest: Value) -> Result<Value> {
        let [count, entries, width] = weights.sizes("rvq.codebook.weight")?;
        let [_, vocabulary, embedded] = weights.sizes("mm.a.code_embd.weight")?;
        let fits = |size: &usize| (1..=entries.min(vocabulary)).contains(size);
        let sizes = &self.codebook_sizes;
        ensure!(
            sizes.len() == count && sizes.iter().all(fits),
            InvalidModel,
            "the codebooks do not have sizes of {sizes:?}"
        );
        let books = weights.rows("rvq.codebook.weight", width)?;
        let vectors = weights.table("rvq.codebook.weight", width)?;
        let embeddings = weights.table("mm.a.code_embd.weight", embedded)?;
        let mut sum = nn::tabulate(DType::F32, &dims![rest.size(0), embedded], 0.0.into())?;
        for (book, &size) in sizes.iter().enumerate() {
            let own = vectors.slice(0, book * entries, size)?;
            let lengths = nn::reduce(Reducer::Sum, &dims![size], &dims![width], own.squared())?;
            let nearness =
                project(rest, books.stored_rows(book * entries..book * entries + size)?)?.expr() * 2.0 - lengths;
            let code = nn::op(Op::Route { chosen: 1, normalized: true }, &[nn::map(nearness)?])?
                .at([Expr::index(0), 0.into()]);
            rest = rest - own.at([code.clone(), Expr::index(1)]);
            sum = sum + embeddings.at([code + (book * vocabulary) as i32, Expr::index(1)]);
        }
        Ok(sum)
    }
}
