//! Gemma 4, and its unified models, which have no tower: <https://ai.google.dev/gemma/docs/core/model_card_4>

use lanecast_base::Result;
use lanecast_io::format::ModelFile;
use lanecast_ir::Expr;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Angles, Attention, Normalizer, Scope, Value, layer_norm, linear, map};

use super::layout::floats;
use super::positions::Interpolation;
use super::preprocessor::{MAX_MERGE, UNNORMALIZED};
use super::rope::{PairOrder, Rope2d, join_halves};
use super::vit::{Vit, average_pool, split_heads};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily};
use crate::InputEmbeddings;

pub const GEMMA4: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 12.0),
        ("patch_size", 16.0),
        ("pooling_kernel_size", 3.0),
        ("rope_theta", 100.0),
        ("max_soft_tokens", 280.0),
    ],
    statistics: UNNORMALIZED,
    // Each matrix of a layer is wrapped, to keep its clamps beside it.
    tensors: &[("weight", "weight"), ("weight", "linear.weight")],
    placeholder: "<|image|>",
    special_tokens: &["<|image>", "<image|>"],
    ..VisionFamily::new("gemma4v", &["gemma4"], read)
};

pub const GEMMA4_UNIFIED: VisionFamily = VisionFamily {
    projector_type: "gemma4uv",
    model_types: &["gemma4_unified"],
    read: read_unified,
    tensors: &[
        ("vision_embedder", "embed_vision"),
        ("embedding_projection", "multimodal_embedder.embedding_projection"),
    ],
    ..GEMMA4
};

struct Gemma4 {
    vit: Vit,
    rope: Rope2d,
    pooling: usize,
    most_tokens: usize,
}

struct Gemma4Unified {
    epsilon: f32,
    most_tokens: usize,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let pooling = checkpoint.vision.count("pooling_kernel_size", MAX_MERGE)?;
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[pooling])?;
    let model = Gemma4 {
        vit: Vit::read(checkpoint, "layers", Activation::TanhGelu)?,
        rope: Rope2d::read(checkpoint, PairOrder::ColumnsFirst)?,
        pooling,
        most_tokens: checkpoint.processor.count("max_soft_tokens", preprocessor.most_blocks())?,
    };
    Ok((Box::new(model), preprocessor))
}

/// What the other pools is one large patch here.
fn read_unified(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let patch = checkpoint.patch_size()? * checkpoint.vision.count("pooling_kernel_size", MAX_MERGE)?;
    let preprocessor = Preprocessor::read(checkpoint, patch, &[])?;
    let most_tokens = checkpoint.processor.count("max_soft_tokens", preprocessor.most_blocks())?;
    Ok((Box::new(Gemma4Unified { epsilon: checkpoint.epsilon()?, most_tokens }), preprocessor))
}

impl Architecture for Gemma4 {
    fn layout(&self, out: &mut Layout, size: Size) {
        fill(out, size, self.most_tokens);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let embedding = weights.at("patch_embedder.input_proj");
        let x = linear(&embedding, map((tile.pixels(&embedding)?.expr() - 0.5) * 2.0)?)?;
        let x = add_positions(&weights.at("patch_embedder.position_embedding_table"), tile, false, x)?;
        let x = self.vit.run(weights, x, &|weights, _, x| self.layer(weights, tile, x))?;
        let mut x = average_pool(x, self.pooling)? * (x.width() as f32).sqrt();
        if let Some(bias) = weights.optional("std_bias", &[x.width()])? {
            x = map((x.expr() - bias) * weights.constant("std_scale", &[x.width()])?)?;
        }
        project(weights, self.vit.epsilon, x)
    }

    fn input_embeddings(&self, width: usize, _: &ModelFile) -> Result<InputEmbeddings> {
        Ok(InputEmbeddings { most_tokens: self.most_tokens, ..InputEmbeddings::plain(width) })
    }
}

impl Gemma4 {
    fn layer(&self, weights: &Scope, tile: &Tile, x: Value) -> Result<Value> {
        let norm = |name, x| Normalizer::Rms(self.vit.epsilon).apply(&weights.at(name), x);
        let attended = self.attention(&weights.at("self_attn"), tile, norm("input_layernorm", x)?)?;
        let x = x + norm("post_attention_layernorm", attended)?;
        let fed = tile.gated_mlp(&weights.at("mlp"), self.vit.activation, norm("pre_feedforward_layernorm", x)?)?;
        Ok(x + norm("post_feedforward_layernorm", fed)?)
    }

    fn attention(&self, weights: &Scope, tile: &Tile, x: Value) -> Result<Value> {
        let norm = Normalizer::Rms(self.vit.epsilon);
        let heads = self.vit.heads(weights)?;
        let [cos, sin] = self.rope.tables(tile, heads)?;
        let rotate =
            |name, x| Angles::new(cos, sin).rotate(join_halves(norm.apply(&weights.at(name), x)?, 2, heads.width / 4)?);
        let [q, k, v] = split_heads(heads, tile.qkv(weights, heads, x)?)?;
        let attention = Attention::new(heads).scale(1.0);
        let attended = attention.attend(rotate("q_norm", q)?, [rotate("k_norm", k)?, norm.plain(v)?])?;
        linear(&weights.at("o_proj"), attended.join_heads()?)
    }
}

impl Architecture for Gemma4Unified {
    fn layout(&self, out: &mut Layout, size: Size) {
        fill(out, size, self.most_tokens);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let embedder = weights.at("vision_embedder");
        let norm = |name, x| layer_norm(&embedder.at(name), x, 1e-5);
        let dense = embedder.at("patch_dense");
        let x = norm("patch_ln2", linear(&dense, norm("patch_ln1", tile.pixels(&dense)?)?)?)?;
        let x = add_positions(&embedder.at("pos_embedding"), tile, !weights.is_gguf(), x)?;
        project(weights, self.epsilon, norm("pos_norm", x)?)
    }

    fn input_embeddings(&self, width: usize, _: &ModelFile) -> Result<InputEmbeddings> {
        Ok(InputEmbeddings { most_tokens: self.most_tokens, ..InputEmbeddings::plain(width) })
    }
}

/// There is a table for columns and one for rows: one after the other, or with their entries in turn.
fn add_positions(embedding: &Scope, tile: &Tile, in_turn: bool, x: Value) -> Result<Value> {
    let table = embedding.table("", x.width())?;
    let side = (table.size(0).fixed().unwrap_or(0) / 2).clamp(1, 1 << 15);
    let ids = Interpolation::None.position_ids(tile, side)?;
    let [row, col] = [0, 1].map(|axis| ids.at([Expr::index(1), axis.into(), 0.into()]));
    let [first, second] = if in_turn { [col * 2, row * 2 + 1] } else { [col, row + side as i32] };
    map(x.expr() + table.at([first, Expr::index(2)]) + table.at([second, Expr::index(2)]))
}

fn project(weights: &Scope, epsilon: f32, x: Value) -> Result<Value> {
    linear(&weights.at("embed_vision.embedding_projection"), Normalizer::Rms(epsilon).plain(x)?)
}

/// An image takes as many blocks as `most` allows, also if it is small.
fn fill(out: &mut Layout, size: Size, most: usize) {
    let unit = out.preprocessor.unit();
    let sides @ [height, width] = floats(size);
    let factor = (most as f64 * (unit as f64).powi(2) / (height * width)).sqrt();
    let blocks = match sides.map(|side| (factor * side / unit as f64) as usize) {
        [0, _] => [1, ((width / height) as usize).clamp(1, most)],
        [_, 0] => [((height / width) as usize).clamp(1, most), 1],
        blocks => blocks,
    };
    let tokens = out.whole(blocks.map(|count| count * unit));
    out.write("<|image>", tokens, "<image|>");
}
