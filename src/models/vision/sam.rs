//! The image encoder of Segment Anything, <https://arxiv.org/abs/2304.02643>, with the two convolutions that
//! DeepSeek-OCR puts after it. Its tensors tell all its sizes.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Expr, Math, Reducer, dims};
use lanecast_media::image::Filter;
use lanecast_nn::{
    Activation, Attention, Convolution, Heads, Scope, Value, concat, layer_norm, linear, map, reduce, tabulate,
};

use super::Tile;
use super::grid::{convolve, resized, resized_square, side};
use super::positions::Interpolation;
use super::vit::split_heads;

const EPSILON: f32 = 1e-6;

/// How many patches on a side become one token.
pub const STRIDE: usize = 4;

pub fn forward(weights: &Scope, tile: &Tile) -> Result<Value> {
    let norm = |weights: &Scope, name, x| layer_norm(&weights.at(name), x, EPSILON);
    let mut x = tile.embed(&weights.at("patch_embed.proj"))?;
    let table = weights.table("pos_embed", x.width())?;
    let trained = table.size(0).fixed().unwrap_or(0).isqrt();
    x = x + resized_square(table, side(x), Interpolation::Antialiased(Filter::Bicubic))?;
    for layer in weights.list("blocks") {
        // A layer has an entry for each distance within its window, or within all that it was trained on.
        let window = layer.matrix_sizes("attn.rel_pos_h")?[0].div_ceil(2);
        let normed = norm(&layer, "norm1", x)?;
        let attend = |x| attention(&layer.at("attn"), tile, x);
        x = x + if window == trained { attend(normed)? } else { in_windows(normed, window, attend)? };
        x = x + tile.mlp(&layer.at("mlp"), ["lin1", "lin2"], Activation::Gelu, norm(&layer, "norm2", x)?)?;
    }
    let x = norm(weights, "neck.1", linear(&weights.at("neck.0"), x)?)?;
    let x = convolve(&weights.at("neck.2"), Convolution { padding: 1, ..Convolution::PLAIN }, x)?;
    let x = convolve(&weights.at("net_2"), Convolution::HALVING, norm(weights, "neck.3", x)?)?;
    convolve(&weights.at("net_3"), Convolution::HALVING, x)
}

/// The windows at the edges are filled with zeros, which are attended to like any patch.
fn in_windows(x: Value, window: usize, attend: impl Fn(Value) -> Result<Value>) -> Result<Value> {
    ensure!(window <= 1 << 7, InvalidModel, "the vision encoder has windows of {window} patches on a side");
    let count = side(x).div_ceil(window);
    let shape = dims![&x.size(0) * (count * count), window * window, x.width()];
    let [side, window, count] = [side(x), window, count].map(|size| size as i32);
    let [outer, inner, col] = &std::array::from_fn(Expr::index);
    let down = outer / count % count * window + inner / window;
    let across = outer % count * window + inner % window;
    let patch = down.minimum(side - 1) * side + across.minimum(side - 1);
    let own = x.at([&(outer / (count * count)), &patch, col]);
    let attended = attend(tabulate(DType::F32, &shape, down.maximum(across).less(side).select(own, 0.0))?)?;

    let [down, across] = [inner / side, inner % side];
    let home = (outer * count + &down / window) * count + &across / window;
    tabulate(DType::F32, &x.shape(), attended.at([&home, &(down % window * window + across % window), col]))
}

/// A score has a term for its key's row and one for its column, each the query times an entry for their distance. Those
/// terms lengthen the queries, and a flag for each row and column the keys, so that no bias of all scores is stored.
fn attention(weights: &Scope, tile: &Tile, x: Value) -> Result<Value> {
    let [_, width] = weights.matrix_sizes("rel_pos_h")?;
    let heads = Heads::dividing(x.width(), x.width() / width)?;
    let [q, k, v] = split_heads(heads, tile.qkv(weights, heads, x)?)?;
    let shape = dims![q.size(0), heads.queries, q.size(2), side(x)];
    let lines = side(x) as i32;
    let [batch, head, patch, line, col] = &std::array::from_fn(Expr::index);
    let mut queries = vec![map(q.expr() / (width as f32).sqrt())?];
    let mut keys = vec![k];
    for (name, own) in [("rel_pos_h", patch / lines), ("rel_pos_w", patch % lines)] {
        let table = resized(weights.table(name, width)?, 0, 2 * side(x) - 1, Interpolation::Bilinear)?;
        let term = q.at([batch, head, patch, col]) * table.at([&(&own - line + (lines - 1)), col]);
        queries.push(reduce(Reducer::Sum, &shape, &dims![width], term)?);
        keys.push(tabulate(DType::F32, &shape, own.equals(line).select(1.0, 0.0))?);
    }
    let attended = Attention::new(heads).scale(1.0).attend(concat(&queries, 3)?, [concat(&keys, 3)?, v])?;
    linear(&weights.at("proj"), attended.join_heads()?)
}
