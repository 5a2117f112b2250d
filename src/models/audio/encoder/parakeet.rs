//! Parakeet's encoder, a FastConformer: <https://arxiv.org/abs/2305.05084>
//!
//! As a checkpoint it has no projector. Nemotron's `mmproj` has one, and no scaled input.

use lanecast_base::Result;
use lanecast_ir::{DType, Expr, Math, Op, dims};
use lanecast_media::audio::FeatureExtractor;
use lanecast_nn::{
    self as nn, Activation, Attention, Convolution, Heads, Scope, Value, layer_norm, linear, named_mlp, rms_norm,
};

use super::conformer::{self, Padding};
use super::{AudioCheckpoint, AudioFamily, AudioNetwork, AudioPiece};

pub const PARAKEET: AudioFamily = AudioFamily {
    parts: &["a", "mm", "encoder", "subsampling", "layers"],
    configs: &["/encoder_config", ""],
    ..AudioFamily::new("parakeet", &["parakeet_encoder", "parakeet_ctc", "parakeet_rnnt", "parakeet_tdt"], read)
};

pub const EPSILON: f32 = 1e-5;

const SUBSAMPLING: usize = 8;

pub struct FastConformer {
    extractor: FeatureExtractor,
    mels: usize,
    heads: usize,
    scale_input: bool,
}

fn read(checkpoint: &AudioCheckpoint) -> Result<Box<dyn AudioNetwork>> {
    Ok(Box::new(FastConformer::read(checkpoint, FeatureExtractor::Parakeet)?))
}

impl AudioNetwork for FastConformer {
    fn pieces(&self, samples: &[f32]) -> Vec<AudioPiece> {
        conformer::pieces(&self.extractor.extract(samples, 0, self.mels), self.mels, SUBSAMPLING)
    }

    fn forward(&self, weights: &Scope) -> Result<Value> {
        let x = self.encode(weights)?;
        let projector = weights.at("multi_modal_projector");
        if !projector.has("ln_pre") {
            return Ok(x);
        }
        let x = rms_norm(&projector.at("ln_pre"), x, EPSILON)?;
        let x = linear(&projector.at("linear_1"), x)?;
        linear(&projector.at("linear_2"), nn::map(x.maximum(0).squared())?)
    }
}

impl FastConformer {
    pub fn read(checkpoint: &AudioCheckpoint, extractor: FeatureExtractor) -> Result<Self> {
        let keys = &checkpoint.keys;
        Activation::Silu.expect(keys, "hidden_act")?;
        let scale_input = keys.or("scale_input", !keys.is_gguf())?;
        Ok(Self { extractor, mels: checkpoint.mels()?, heads: checkpoint.heads()?, scale_input })
    }

    pub fn encode(&self, weights: &Scope) -> Result<Value> {
        let mut x = subsample(&weights.at("subsampling"), conformer::features(self.mels, SUBSAMPLING)?)?;
        if self.scale_input {
            x = x * (x.width() as f32).sqrt();
        }
        let heads = Heads::dividing(x.width(), self.heads)?;
        weights.list("layers").iter().try_fold(x, |x, weights| layer(weights, heads, x))
    }
}

/// A plain convolution and two depthwise separable ones, each of which halves the time and the mels.
fn subsample(weights: &Scope, features: Value) -> Result<Value> {
    let layers = weights.at("layers");
    let mut x = conformer::masked_relu(Convolution::HALVING.apply(&layers.index(0), features)?, 2)?;
    for (index, stride) in [(2, 4), (5, 8)] {
        x = Convolution::HALVING.apply(&layers.index(index), x)?;
        x = Convolution::PLAIN.apply(&layers.index(index + 1), x)?;
        x = conformer::masked_relu(x, stride)?;
    }
    linear(&weights.at("linear"), conformer::join_last_axes(x.transpose(&[0, 2, 1, 3])?)?)
}

fn layer(weights: &Scope, heads: Heads, x: Value) -> Result<Value> {
    let norm = |name, x| layer_norm(&weights.at(name), x, EPSILON);
    let feed_forward = |name, x| named_mlp(&weights.at(name), ["linear1", "linear2"], Activation::Silu, x);
    let x = x + feed_forward("feed_forward1", norm("norm_feed_forward1", x)?)?.expr() * 0.5;
    let x = x + relative_attention(&weights.at("self_attn"), heads, norm("norm_self_att", x)?)?;
    let x = x + convolution(&weights.at("conv"), norm("norm_conv", x)?)?;
    let x = x + feed_forward("feed_forward2", norm("norm_feed_forward2", x)?)?.expr() * 0.5;
    norm("norm_out", x)
}

/// Transformer-XL's, <https://arxiv.org/abs/1901.02860>: a query also meets a key for its distance from each position.
fn relative_attention(weights: &Scope, heads: Heads, x: Value) -> Result<Value> {
    let attention = Attention::new(heads);
    let [q, k, v] = attention.project(weights, x)?;
    let time = x.size(1);
    let last = &time - 1;

    let column = Expr::index(2);
    let frequency = (&column / 2 * (-2.0 * 1e4f32.ln() / x.width() as f32)).exp();
    let angle = (Expr::from(&last) - Expr::index(1)) * frequency;
    let wave = (column % 2).select(angle.cos(), angle.sin());
    let distances = nn::tabulate(DType::F32, &dims![1, &last * 2 + 1, x.width()], wave)?;
    let distances = attention.project_heads(&weights.at("relative_k_proj"), distances, heads.keys)?;
    let distances = distances.transpose(&[0, 1, 3, 2])?;

    let for_content = q + weights.constant("bias_u", &[heads.queries, 1, heads.width])?;
    let for_distance = q + weights.constant("bias_v", &[heads.queries, 1, heads.width])?;
    let scores = nn::op(Op::BatchMatMul, &[for_distance, distances])?;
    let [_, head, query, key] = &std::array::from_fn(Expr::index);
    let score = scores.at([&0.into(), head, query, &(key - query + &last)]) * (heads.width as f32).sqrt().recip();
    let bias = key.less(conformer::tokens()?).select(score, f32::NEG_INFINITY);
    let attention = attention.bias(nn::tabulate(DType::F32, &dims![1, heads.queries, &time, &time], bias)?);
    attention.output(weights, attention.attend(for_content, [k, v])?, x.width())
}

fn convolution(weights: &Scope, x: Value) -> Result<Value> {
    let x = conformer::glu(&weights.at("pointwise_conv1"), x)?;
    let x = conformer::depthwise_conv(&weights.at("depthwise_conv"), x, Padding::Same)?;
    let x = conformer::batch_norm(&weights.at("norm"), x)?;
    linear(&weights.at("pointwise_conv2"), Activation::Silu.apply(x)?)
}
