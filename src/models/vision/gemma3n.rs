//! Gemma 3n, whose tower is MobileNetV5. That is made of the blocks of <https://arxiv.org/abs/2404.10518>.
//!
//! Each stage starts by halving the grid, and the tensors tell what each block is. Features are `[1, cells, channels]`.

use lanecast_base::{Result, ensure};
use lanecast_ir::{Conv, DType, Dim, Expr, Op, dims};
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Attention, Heads, Normalizer, Scope, Value, concat, linear, op, rms_norm, tabulate};
use lanecast_text::Passage;

use super::grid::{self, side};
use super::preprocessor::UNNORMALIZED;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily};

/// Of the grid of tokens.
const SIDE: usize = 16;
const TOWER_EPSILON: f32 = 1e-6;
const MAX_IMAGE_SIZE: usize = 2048;

pub const GEMMA3N: VisionFamily = VisionFamily {
    defaults: &[("height", 768.0), ("resample", 2.0)],
    statistics: UNNORMALIZED,
    placeholder: "<image_soft_token>",
    special_tokens: &["<start_of_image>"],
    ..VisionFamily::new("gemma3nv", &["gemma3n"], read)
};

struct Gemma3n {
    stages: usize,
    epsilon: f32,
}

/// The whole image is one patch.
fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let stages = checkpoint.weights.at("blocks").count();
    ensure!(stages > 0, InvalidModel, "the vision encoder's tensors are missing");
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.size.count("height", MAX_IMAGE_SIZE)?, &[])?;
    let model = Gemma3n { stages, epsilon: checkpoint.epsilon()? };
    Ok((Box::new(model), Preprocessor { tokens_per_side: SIDE, usual_blocks: 1, ..preprocessor }))
}

impl Architecture for Gemma3n {
    fn layout(&self, out: &mut Layout, _: Size) {
        let tokens = out.whole([out.preprocessor.patch; 2]);
        out.write("\n\n<start_of_image>", tokens, "");
        out.passages.push(Passage::Given("<end_of_image>"));
        out.text("\n\n");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let stem = weights.at("conv_stem");
        let pixels = tile.pixels(&stem.at("conv"))?.reshape(&dims![1, 3, tile.patch.pow(2)])?.transpose(&[0, 2, 1])?;
        let mut x = gelu(conv_norm(&stem, ["conv", "bn"], 2, pixels)?)?;
        let mut finer = x;
        for stage in (0..self.stages).map(|index| weights.at("blocks").index(index)) {
            finer = x;
            for index in 0..stage.count() {
                x = block(&stage.index(index), if index == 0 { 2 } else { 1 }, x)?;
            }
        }
        self.project(&weights.at("embed_vision"), fuse(&weights.at("msfa"), finer, x)?)
    }
}

impl Gemma3n {
    /// The last row is the embedding of the token that ends an image, which the decoder lacks.
    fn project(&self, weights: &Scope, features: Value) -> Result<Value> {
        let norm = Normalizer::Rms(self.epsilon);
        let width = features.width();
        let soft = norm.apply(&weights.at("soft_embedding_norm"), features * (width as f32).sqrt())?;
        let end = weights.table("embedding", width)?.slice(0, 0, 1)?.unsqueeze(0)?;
        let hard = norm.apply(&weights.at("hard_embedding_norm"), end)?;
        norm.plain(linear(&weights.at("embedding_projection"), concat(&[soft, hard], 1)?)?)
    }
}

fn block(weights: &Scope, stride: usize, x: Value) -> Result<Value> {
    let mut y = if weights.has("conv_exp") {
        conv_norm(weights, ["conv_pwl", "bn2"], 1, gelu(conv_norm(weights, ["conv_exp", "bn1"], stride, x)?)?)?
    } else if weights.has("pw_exp.conv") {
        inverted_bottleneck(weights, stride, x)?
    } else {
        multi_query_attention(&weights.at("attn"), rms_norm(&weights.at("norm"), x, TOWER_EPSILON)?)?
    };
    if let Some(scale) = weights.optional("layer_scale.gamma", &[y.width()])? {
        y = y * scale;
    }
    Ok(if x.shape() == y.shape() { x + y } else { y })
}

fn inverted_bottleneck(weights: &Scope, stride: usize, mut x: Value) -> Result<Value> {
    let unit = |name, stride, x| conv_norm(&weights.at(name), ["conv", "bn"], stride, x);
    let has_middle = weights.has("dw_mid.conv");
    if weights.has("dw_start.conv") {
        x = unit("dw_start", if has_middle { 1 } else { stride }, x)?;
    }
    x = gelu(unit("pw_exp", 1, x)?)?;
    if has_middle {
        x = gelu(unit("dw_mid", stride, x)?)?;
    }
    unit("pw_proj", 1, x)
}

fn multi_query_attention(weights: &Scope, x: Value) -> Result<Value> {
    let shared = |name| {
        let weights = weights.at(name);
        let x = if weights.has("down_conv") { conv_norm(&weights, ["down_conv", "norm"], 2, x)? } else { x };
        linear(&weights.at("proj"), x)?.split_heads(1)
    };
    let memory @ [keys, _] = [shared("key")?, shared("value")?];
    let queries = linear(&weights.at("query.proj"), x)?;
    let heads = Heads::new(queries.width() / keys.width().max(1), 1, keys.width())?;
    let attended = Attention::new(heads).attend(queries.split_heads(heads.queries)?, memory)?;
    linear(&weights.at("output.proj"), attended.join_heads()?)
}

/// The multi-scale fusion adapter: joins the last stage, enlarged, to the one before it, and pools the result.
fn fuse(weights: &Scope, fine: Value, coarse: Value) -> Result<Value> {
    let side = side(fine);
    let fits = side.is_multiple_of(SIDE) && side == 2 * grid::side(coarse);
    ensure!(fits, UnsupportedArchitecture, "MobileNet's grid of {side} cannot be pooled to {SIDE}");
    let [_, cell, channel] = &std::array::from_fn(Expr::index);
    let across = side as i32;
    let nearest = cell / across / 2 * (across / 2) + cell % across / 2;
    let shape = dims![1, side * side, coarse.width()];
    let enlarged = tabulate(DType::F32, &shape, coarse.at([&0.into(), &nearest, channel]))?;
    let fused = inverted_bottleneck(&weights.at("ffn"), 1, concat(&[fine, enlarged], 2)?)?;
    rms_norm(&weights.at("norm"), grid::pool(fused, side / SIDE)?, TOWER_EPSILON)
}

fn conv_norm(weights: &Scope, [conv, norm]: [&str; 2], stride: usize, x: Value) -> Result<Value> {
    rms_norm(&weights.at(norm), convolve(&weights.at(conv), stride, x)?, TOWER_EPSILON)
}

/// Padded as TensorFlow's "same" is: an odd pixel goes after the image.
fn convolve(weights: &Scope, stride: usize, x: Value) -> Result<Value> {
    let [outputs, inputs, taps @ (2..), _] = weights.shape("weight")?[..] else { return linear(weights, x) };
    let side = side(x);
    let weight = weights.table("weight", taps)?.reshape(&dims![outputs, inputs, 1, taps, taps])?;
    let mut operands = vec![x.transpose(&[0, 2, 1])?.reshape(&dims![1, x.width(), 1, side, side])?, weight];
    operands.extend(weights.optional("bias", &[outputs])?);
    let new = side.div_ceil(stride);
    let before = ((new - 1) * stride + taps).saturating_sub(side) / 2;
    let form = Conv {
        groups: (x.width() / inputs).max(1),
        strides: [1, stride, stride],
        dilations: [1; 3],
        padding: [0, before, before].map(Dim::from),
        output: [1, new, new].map(Dim::from),
        transposed: false,
    };
    op(Op::Conv(form.into()), &operands)?.reshape(&dims![1, outputs, new * new])?.transpose(&[0, 2, 1])
}

fn gelu(x: Value) -> Result<Value> {
    Activation::TanhGelu.apply(x)
}
