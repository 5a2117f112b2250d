//! Llama 4: <https://ai.meta.com/blog/llama-4-multimodal-intelligence/>

use half::bf16;
use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Normalizer, Scope, Value, concat, linear, mlp};

use super::layout::{cells, floats};
use super::positions::Interpolation;
use super::preprocessor::{MAX_MERGE, most_tiles, statistics};
use super::rope::{PairOrder, Rope2d};
use super::vit::{Vit, pixel_shuffle};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily};

const MARKS: &[&str] = &["<|image_start|>", "<|image_end|>", "<|tile_x_separator|>", "<|tile_y_separator|>"];

pub const LLAMA4: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 16.0),
        ("patch_size", 14.0),
        ("image_size", 448.0),
        ("max_patches", 16.0),
        ("resample", 2.0),
    ],
    tensors: &[
        ("patch_embedding", "patch_embedding.linear"),
        ("position_embedding", "positional_embedding_vlm"),
        ("ln_pre", "layernorm_pre"),
        ("layer_norm1", "input_layernorm"),
        ("layer_norm2", "post_attention_layernorm"),
        ("out_proj", "o_proj"),
        ("post_layernorm", "layernorm_post"),
    ],
    gguf_tensors: &[
        ("layer_norm2", "ln2"),
        // Newer converters take it for one of Gemma 4's.
        ("layer_norm2", "attn_post_norm"),
        ("vision_adapter.mlp.fc1", "mm.model.mlp.1"),
        ("vision_adapter.mlp.fc2", "mm.model.mlp.2"),
        ("multi_modal_projector.linear_1", "mm.model.fc"),
    ],
    placeholder: "<|image|>",
    row_token: Some("<|patch|>"),
    special_tokens: MARKS,
    ..VisionFamily::new("llama4", &["llama4"], read)
};

struct Llama4 {
    vit: Vit,
    rope: Rope2d,
    merge: usize,
    tile: usize,
    most_tiles: usize,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { vision, processor, family, .. } = checkpoint;
    processor.refuse("resize_to_max_canvas", true)?;
    let merge = match vision.is_gguf() {
        true => vision.count("scale_factor", MAX_MERGE)?,
        false => vision.positive("pixel_shuffle_ratio")?.unwrap_or(0.5).recip() as usize,
    };
    let mut preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[merge])?;
    // Its processor rounds each step to bf16.
    let round = |number: f64| bf16::from_f32(number as f32).to_f64();
    let [mean, deviation] = statistics(processor, family.statistics)?.map(|all| all.map(round));
    for (colour, levels) in preprocessor.levels.iter_mut().enumerate() {
        let level = |byte| round(round(round(f64::from(byte) / 255.0) - mean[colour]) / deviation[colour]) as f32;
        *levels = (0..256).map(level).collect();
    }
    let tile = preprocessor.tile_size(vision, "image_size")?;
    let mut vit = Vit::read(checkpoint, "layers", Activation::Gelu)?;
    vit.norm = Normalizer::Layer(1e-5);
    let rope = Rope2d::read(checkpoint, PairOrder::ColumnsFirst)?;
    let rope = Rope2d { is_interleaved: true, origin: 1, has_class: true, ..rope };
    let model = Llama4 { vit, rope, merge, tile, most_tiles: processor.count("max_patches", most_tiles(tile))? };
    Ok((Box::new(model), preprocessor))
}

impl Architecture for Llama4 {
    /// The image grows to one tile at the most, and is padded to its grid. If that has several, an overview follows.
    fn layout(&self, out: &mut Layout, size: Size) {
        let grid = self.grid(size);
        let room = [0, 1].map(|axis| size[axis].clamp(self.tile, grid[axis] * self.tile));
        let scales = [0, 1].map(|axis| room[axis] as f64 / size[axis] as f64);
        let short = usize::from(scales[1] >= scales[0]);
        let mut fitted = room;
        fitted[short] = ((size[short] as f64 * scales[1 - short]) as usize).clamp(1, room[short]);
        let tokens = out.tiles([self.tile; 2], grid);
        out.last().size = fitted;
        out.last().frame.is_centred = false;
        out.text(MARKS[0]);
        if grid != [1, 1] {
            cells(grid).for_each(|[_, col]| out.write("", tokens, MARKS[if col + 1 < grid[1] { 2 } else { 3 }]));
            out.whole([self.tile; 2]);
        }
        out.write("<|image|>", tokens, MARKS[1]);
    }

    /// The class token comes last.
    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = linear(&weights.at("patch_embedding"), tile.pixels_in_order(true)?)?;
        let table = weights.table("position_embedding", x.width())?;
        let last = table.size(0) - 1;
        let patches = Interpolation::Nearest.add_from(table.slice(0, 0, &last)?, 0, tile, x)?;
        let class = tile.learned_row(weights, "class_embedding", x.width())? + table.pick(0, last)?;
        let x = self.vit.norm.apply(&weights.at("ln_pre"), concat(&[patches, class], 1)?)?;
        let x = self.vit.run_with_rope(weights, tile, self.rope, &|_| None, x)?;
        let x = self.vit.norm.apply(&weights.at("post_layernorm"), x.slice(1, 0, &tile.patches)?)?;
        let x = mlp(&weights.at("vision_adapter.mlp"), Activation::Gelu, pixel_shuffle(x, self.merge)?)?;
        linear(&weights.at("multi_modal_projector.linear_1"), Activation::Gelu.apply(x)?)
    }
}

impl Llama4 {
    /// That which holds the image with the least room to spare, or else shrinks it least. Of equals, the smallest.
    fn grid(&self, size: Size) -> Size {
        // The processor has these in f32.
        let [height, width] = floats(size).map(|side| side as f32);
        let rank = |&[rows, cols]: &Size| {
            let scale = ((rows * self.tile) as f32 / height).min((cols * self.tile) as f32 / width);
            (scale < 1.0, if scale < 1.0 { !scale.to_bits() } else { scale.to_bits() }, rows * cols)
        };
        let all = cells([self.most_tiles; 2]).map(|cell| cell.map(|count| count + 1));
        all.filter(|[rows, cols]| rows * cols <= self.most_tiles).min_by_key(rank).unwrap_or([1, 1])
    }
}
