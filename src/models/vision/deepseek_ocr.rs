//! DeepSeek-OCR, <https://arxiv.org/abs/2510.18234>, in which SAM feeds CLIP, and DeepSeek-OCR 2,
//! <https://arxiv.org/abs/2601.20552>, in which it feeds a Qwen2 that puts an image's tokens in reading order.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Expr, Math, dims};
use lanecast_media::image::{Filter, Size};
use lanecast_nn::{Activation, Attention, Keys, Rotary, Scope, Value, concat, layer_norm, linear, tabulate};

use super::grid::{resized_square, side};
use super::internvl::closest_grid;
use super::layout::{Mosaic, cells};
use super::positions::Interpolation;
use super::preprocessor::{most_tiles, range};
use super::vit::Vit;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip, sam};

/// So its authors spell it.
const SEPARATOR: &str = "view_seperator";

pub const DEEPSEEK_OCR: VisionFamily = VisionFamily {
    defaults: &[("min_patches", 2.0)],
    tensors: &[
        ("qkv", "qkv_proj"),
        ("layer_norm1", "input_layernorm"),
        ("layer_norm2", "post_attention_layernorm"),
        ("out_proj", "o_proj"),
    ],
    gguf_tensors: &[
        ("sam_model.patch_embed.proj", "sam.patch_embd"),
        ("sam_model.pos_embed", "sam.pos_embd"),
        ("sam_model.blocks.#.norm1", "sam.blk.#.pre_ln"),
        ("sam_model.blocks.#.norm2", "sam.blk.#.post_ln"),
        ("sam_model.blocks.#.attn.rel_pos_h", "sam.blk.#.attn.pos_h"),
        ("sam_model.blocks.#.attn.rel_pos_w", "sam.blk.#.attn.pos_w"),
        ("sam_model.blocks.#.attn.proj", "sam.blk.#.attn.out"),
        ("sam_model", "sam"),
        ("qwen2_model.model.model.layers", "blk"),
        ("qwen2_model.model.model.norm", "post_ln"),
        ("qwen2_model.query_768", "resample_query_768"),
        ("qwen2_model.query_1024", "resample_query_1024"),
        ("projector.layers", "mm.model.fc"),
    ],
    around: ["", "\n"],
    has_bare_chat: true,
    ..VisionFamily::new("deepseekocr", &["deepseek_vl_v2", "DeepseekOCR", "unlimited_ocr"], read)
};

pub const DEEPSEEK_OCR2: VisionFamily =
    VisionFamily { projector_type: "deepseekocr2", model_types: &["deepseek_ocr2"], ..DEEPSEEK_OCR };

struct DeepSeekOcr {
    vit: Vit,
    /// Only the second version has one.
    rope_base: Option<f64>,
    /// The sides of the overview and of a tile, and the least and the most of those.
    overview: usize,
    tile: usize,
    tiles: Option<[usize; 2]>,
}

/// The published checkpoints of both versions have the same `model_type`, so the tensors tell them apart.
fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { vision, processor, weights, .. } = checkpoint;
    let is_second = weights.has("qwen2_model.query_768");
    let [_, _, _, patch] = weights.sizes("sam_model.patch_embed.proj")?;
    let [_, trained, _, _] = weights.sizes("sam_model.pos_embed")?;
    let preprocessor = Preprocessor::read(checkpoint, patch, &[])?;
    let overview = trained.saturating_mul(patch);
    ensure!(overview <= preprocessor.longest_side(), InvalidModel, "SAM's table is for {overview} pixels on a side");
    let tile = match processor.has("tile_size") {
        true => preprocessor.tile_size(processor, "tile_size")?,
        false => (trained * if is_second { 6 } else { 5 }).div_ceil(8) * patch,
    };
    let counts =
        processor.clone().with_defaults(if is_second { &[("max_patches", 6.0)] } else { &[("max_patches", 9.0)] });
    let tiles = range(&counts, ["min_patches", "max_patches"], most_tiles(tile))?;

    // DeepSeek's own configuration describes CLIP under the key `width`.
    let keys =
        if vision.has("width") { vision.at("width")?.at("clip-l-14-224")? } else { vision.at("encoder_config")? };
    let keys = keys.aliased(&[("num_attention_heads", "heads")]);
    let rope_base = keys.at("rope_parameters")?.or("rope_theta", keys.or("rope_theta", 1e6)?)?;
    let model = DeepSeekOcr {
        vit: if is_second { qwen2(keys, weights)? } else { clip(keys, weights)? },
        rope_base: is_second.then_some(rope_base),
        overview,
        tile,
        tiles: processor.or("crop_to_patches", true)?.then_some(tiles),
    };
    Ok((Box::new(model), preprocessor.with_fixed_tiles(overview)))
}

/// GGUF's activation and epsilon are SAM's.
fn clip(keys: Keys, weights: &Scope) -> Result<Vit> {
    let keys =
        if keys.is_gguf() { keys.with("use_gelu", false.into()).with("layer_norm_eps", 1e-5.into()) } else { keys };
    let keys = keys.with_defaults(&[("num_attention_heads", 16.0), ("layer_norm_eps", 1e-5)]);
    Vit::read_from(&keys, weights, "layers", Activation::QuickGelu)
}

fn qwen2(keys: Keys, weights: &Scope) -> Result<Vit> {
    let keys = keys.aliased(&[("layer_norm_eps", "rms_norm_eps")]).with_defaults(&[("num_attention_heads", 14.0)]);
    Ok(Vit::read_from(&keys, weights, "qwen2_model.model.model.layers", Activation::Silu)?.with_rms_norms())
}

impl Architecture for DeepSeekOcr {
    /// Tiles if the image is larger than one, a padded overview, and a separator.
    fn layout(&self, out: &mut Layout, size: Size) {
        let patch = out.preprocessor.patch;
        let learned = if self.rope_base.is_some() { 1 } else { 2 };
        let mosaic = |first_tile, tiles, side: usize| Mosaic {
            first_tile,
            tiles,
            tokens: [(side / patch).div_ceil(sam::STRIDE); 2],
            learned,
        };
        let counts = self.tiles.filter(|_| size[0].max(size[1]) > self.tile);
        let grid = counts.map_or([0, 0], |counts| closest_grid(size, self.tile, counts));
        if counts.is_some() {
            out.tiles([self.tile; 2], grid);
        }
        out.letterbox(size, self.overview, [127; 3]);

        let [separator, newline] = [[0, 0], [0, 1]];
        let mut rows = Vec::new();
        for view in [mosaic(0, grid, self.tile), mosaic(grid[0] * grid[1], [1, 1], self.overview)] {
            if self.rope_base.is_none() {
                rows.extend(view.lines([0, 0], newline));
                continue;
            }
            let tiles = view.first_tile..view.first_tile + view.tiles[0] * view.tiles[1];
            let count = view.tokens[0] * view.tokens[1];
            rows.extend(cells([tiles.len(), count]).map(|[tile, token]| [tiles.start + tile, learned + token]));
        }
        rows.push(separator);
        out.arrange(rows);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = sam::forward(&weights.at("sam_model"), tile)?;
        let (x, learned): (_, &[_]) = match self.rope_base {
            Some(base) => (self.reorder(weights, tile, base, x)?, &[SEPARATOR]),
            None => (concat(&[self.clip(weights, tile, x)?, x], 2)?, &[SEPARATOR, "image_newline"]),
        };
        tile.after_learned(weights, learned, linear(&weights.at("projector.layers"), x)?)
    }
}

impl DeepSeekOcr {
    /// SAM's tokens take the place of its patch embeddings.
    fn clip(&self, weights: &Scope, tile: &Tile, x: Value) -> Result<Value> {
        let table = weights.table("position_embedding", x.width())?;
        let grid = table.slice(0, 1, table.size(0) - 1)?;
        let patches = x + resized_square(grid, side(x), Interpolation::Antialiased(Filter::Bicubic))?;
        let class = tile.learned_row(weights, "class_embedding", x.width())? + table.pick(0, 0)?;
        let all = layer_norm(&weights.at("pre_layrnorm"), concat(&[class, patches], 1)?, self.vit.epsilon)?;
        clip::run(&self.vit, weights, tile, all)?.slice(1, 1, x.size(1))
    }

    /// Learned queries follow SAM's tokens. Those see each other, and each query sees what is before it.
    fn reorder(&self, weights: &Scope, tile: &Tile, base: f64, x: Value) -> Result<Value> {
        let count = side(x).pow(2);
        let [small, large] = ["qwen2_model.query_768", "qwen2_model.query_1024"].map(|it| weights.table(it, x.width()));
        let small = small?;
        let queries = if small.size(0) == x.size(1) { small } else { large? };
        let all = concat(&[x, tabulate(DType::F32, &x.shape(), queries.expr())?], 1)?;
        let is_seen = Expr::index(1).less_or_equal(Expr::index(0).maximum(count as i32 - 1));
        let mask = tabulate(DType::F32, &dims![2 * count, 2 * count], is_seen.select(0.0, f32::NEG_INFINITY))?;
        let all = self.vit.run(weights, all, &|weights, _, x| {
            self.vit.layer(weights, tile, x, &|weights, x| {
                let heads = self.vit.heads(weights)?;
                let angles = Rotary::plain(base, heads.width)?.range(2 * count, &0.into(), &all.size(1))?;
                tile.attention(weights, &Attention::new(heads).rope(angles).bias(mask), "out_proj", x)
            })
        })?;
        self.vit.norm.apply(&weights.at("qwen2_model.model.model.norm"), all.slice(1, count, count)?)
    }
}
