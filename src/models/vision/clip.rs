//! The tower of CLIP, <https://arxiv.org/abs/2103.00020>, and of SigLIP, <https://arxiv.org/abs/2303.15343>, which many
//! families share.

use lanecast_base::Result;
use lanecast_nn::{Activation, Attention, Scope, Value, layer_norm};

use super::checkpoint::VisionCheckpoint;
use super::positions::Interpolation;
use super::tile::Tile;
use super::vit::Vit;

pub fn read_siglip(checkpoint: &VisionCheckpoint) -> Result<Vit> {
    Vit::read(checkpoint, "layers", Activation::TanhGelu)
}

pub fn siglip(vit: &Vit, weights: &Scope, tile: &Tile, positions: Interpolation) -> Result<Value> {
    let x = run(vit, weights, tile, embed(weights, tile, positions)?)?;
    layer_norm(&weights.at("post_layernorm"), x, vit.epsilon)
}

/// Without a class token, as in SigLIP.
pub fn embed(weights: &Scope, tile: &Tile, positions: Interpolation) -> Result<Value> {
    positions.add(&weights.at("position_embedding"), tile, tile.embed(&weights.at("patch_embedding"))?)
}

/// With a class token first and a norm, as in CLIP.
pub fn embed_with_class(vit: &Vit, weights: &Scope, tile: &Tile) -> Result<Value> {
    let x = tile.embed(&weights.at("patch_embedding"))?;
    let class = weights.at("class_embedding");
    let x = Interpolation::Nearest.add_with_class(&weights.at("position_embedding"), &class, tile, x)?;
    // So transformers spells it.
    layer_norm(&weights.at("pre_layrnorm"), x, vit.epsilon)
}

/// All layers, with no norm after them.
pub fn run(vit: &Vit, weights: &Scope, tile: &Tile, x: Value) -> Result<Value> {
    vit.run(weights, x, &|weights, _, x| layer(vit, weights, tile, x))
}

pub fn layer(vit: &Vit, weights: &Scope, tile: &Tile, x: Value) -> Result<Value> {
    vit.layer(weights, tile, x, &|weights, x| attention(vit, weights, tile, x))
}

pub fn attention(vit: &Vit, weights: &Scope, tile: &Tile, x: Value) -> Result<Value> {
    tile.attention(weights, &Attention::new(vit.heads(weights)?), "out_proj", x)
}
