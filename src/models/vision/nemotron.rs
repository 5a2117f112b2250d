//! Nemotron Nano V2 VL, <https://arxiv.org/abs/2511.03929>, and Nemotron Omni. Their tower is RADIO.

use lanecast_base::Result;
use lanecast_ir::{DType, dims};
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Scope, Value, concat, linear, named_mlp, rms_norm, tabulate};

use super::layout::{floats, nearest};
use super::positions::Interpolation;
use super::preprocessor::{CLIP, MAX_MERGE, range};
use super::vit::{Vit, pixel_shuffle};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};

pub const NEMOTRON: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 16.0),
        ("patch_size", 16.0),
        ("scale_factor", 2.0),
        ("min_num_patches", 1024.0),
        ("max_num_patches", 13_312.0),
    ],
    statistics: CLIP,
    tensors: &[
        ("patch_embedding", "patch_generator.embedder"),
        ("position_embedding", "patch_generator.pos_embed"),
        ("class_embedding", "patch_generator.cls_token.token"),
        ("layer_norm1", "norm1"),
        ("layer_norm2", "norm2"),
        ("self_attn", "attn"),
        ("out_proj", "proj"),
        ("lambda_1", "layer_scale1.lambda1"),
        ("lambda_2", "layer_scale2.lambda1"),
        ("post_layernorm", "vision_final_layernorm"),
        ("multi_modal_projector.layer_norm", "mlp1.0"),
        ("multi_modal_projector.linear_1", "mlp1.1"),
        ("multi_modal_projector.linear_2", "mlp1.3"),
    ],
    special_tokens: &["<img>", "</img>"],
    ..VisionFamily::new("nemotron_v2_vl", &["nemotron_h_omni"], read)
};

struct Nemotron {
    vit: Vit,
    merge: usize,
    sizing: Sizing,
}

enum Sizing {
    /// GGUF's converter has resized the table of positions for this side.
    Square(usize),
    /// The least and the most patches.
    OwnShape([usize; 2]),
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { config, processor, .. } = checkpoint;
    let merge = match config.is_gguf() {
        true => config.count("scale_factor", MAX_MERGE)?,
        false => config.positive("downsample_ratio")?.unwrap_or(0.5).recip() as usize,
    };
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[merge])?;
    let sizing = match config.is_gguf() {
        true => Sizing::Square(preprocessor.tile_size(config, "image_size")?),
        false => Sizing::OwnShape(range(processor, ["min_num_patches", "max_num_patches"], 1 << 24)?),
    };
    Ok((Box::new(Nemotron { vit: Vit::read(checkpoint, "blocks", Activation::Gelu)?, merge, sizing }), preprocessor))
}

impl Architecture for Nemotron {
    fn layout(&self, out: &mut Layout, size: Size) {
        let patch = out.preprocessor.patch;
        let tokens = out.whole(match self.sizing {
            Sizing::Square(side) => [side; 2],
            Sizing::OwnShape(patches) => self.grid(size, patch, patches).map(|count| count * patch),
        });
        out.write("<img>", tokens, "</img>");
    }

    /// Class and register tokens come first, and have no positions.
    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = linear(&weights.at("patch_embedding"), tile.pixels_in_order(true)?)?;
        let x = Interpolation::Cropped.add(&weights.at("position_embedding"), tile, x)?;
        let learned = weights.table("class_embedding", x.width())?;
        let registers = tabulate(DType::F32, &dims![&tile.batch, learned.size(0), x.width()], learned.expr())?;
        let all = clip::run(&self.vit, weights, tile, concat(&[registers, x], 1)?)?;
        let mut x = all.slice(1, learned.size(0), &tile.patches)?;
        if weights.has("post_layernorm") {
            x = self.vit.norm.apply(&weights.at("post_layernorm"), x)?;
        }
        let projector = weights.at("multi_modal_projector");
        let x = rms_norm(&projector.at("layer_norm"), pixel_shuffle(x, self.merge)?, 1e-5)?;
        named_mlp(&projector, ["linear_1", "linear_2"], Activation::SquaredRelu, x)
    }
}

impl Nemotron {
    /// In patches. Each side is rounded up to whole blocks while the most allows it, and else down.
    fn grid(&self, size: Size, patch: usize, [least, most]: [usize; 2]) -> Size {
        let own = floats(size).map(|side| nearest(side / patch as f64 + 0.5, 1).max(1) as f64);
        let shrink = (most as f64 / (own[0] * own[1])).sqrt().min(1.0);
        let mut grid = own.map(|count| ((shrink * count) as usize).max(1));
        if most > least && grid[0] * grid[1] < least {
            let growth = (least as f64 / (grid[0] * grid[1]) as f64).sqrt();
            grid = floats(grid).map(|count| (growth * count).ceil() as usize);
        }
        for axis in 0..2 {
            let up = grid[axis].next_multiple_of(self.merge);
            grid[axis] = if up * grid[1 - axis] <= most { up } else { (grid[axis] / self.merge).max(1) * self.merge };
        }
        grid
    }
}
