//! LFM2-VL: <https://arxiv.org/abs/2511.23404>

use lanecast_base::Result;
use lanecast_media::image::{Filter, Size};
use lanecast_nn::{Activation, Scope, Value, layer_norm, named_mlp};

use super::internvl::closest_grid;
use super::layout::{cells, floats, nearest, smart_resize};
use super::positions::Interpolation;
use super::preprocessor::{MAX_MERGE, most_tiles, range};
use super::vit::{Vit, pixel_shuffle};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};

pub const LFM2: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 12.0),
        ("patch_size", 16.0),
        ("downsample_factor", 2.0),
        ("resample", 2.0),
        ("tile_size", 512.0),
        ("min_tiles", 2.0),
        ("max_tiles", 10.0),
        ("min_image_tokens", 64.0),
        ("max_image_tokens", 256.0),
    ],
    special_tokens: &["<|image_start|>", "<|image_end|>"],
    ..VisionFamily::new("lfm2", &["lfm2_vl"], read)
};

struct Lfm2Vl {
    vit: Vit,
    downsample_factor: usize,
    projector_activation: Activation,
    tile: usize,
    /// The least and the most tiles of an image that is split, and pixels of one that is not.
    tiles: [usize; 2],
    pixels: [usize; 2],
    /// An image is split if it has this many times the most pixels.
    tolerance: f64,
    has_thumbnail: bool,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let keys = &checkpoint.processor;
    let downsample_factor = checkpoint.config.count("downsample_factor", MAX_MERGE)?;
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[downsample_factor])?;
    let tile = preprocessor.tile_size(keys, "tile_size")?;
    let splits = keys.or("do_image_splitting", true)?;
    let tokens = range(keys, ["min_image_tokens", "max_image_tokens"], preprocessor.most_blocks())?;
    let model = Lfm2Vl {
        vit: clip::read_siglip(checkpoint)?,
        downsample_factor,
        projector_activation: checkpoint.projector_activation()?,
        tile,
        tiles: if splits { range(keys, ["min_tiles", "max_tiles"], most_tiles(tile))? } else { [1, 1] },
        pixels: tokens.map(|tokens| tokens * preprocessor.unit().pow(2)),
        // It is checked as an f32, and used as Python has it.
        tolerance: keys.positive("max_pixels_tolerance").and(keys.or("max_pixels_tolerance", 2.0))?,
        has_thumbnail: keys.or("use_thumbnail", true)?,
    };
    Ok((Box::new(model), preprocessor))
}

impl Architecture for Lfm2Vl {
    /// A small image keeps its shape. A large one becomes tiles and a thumbnail.
    fn layout(&self, out: &mut Layout, size: Size) {
        let unit = out.preprocessor.unit();
        let [height, width] = floats(size).map(|side| nearest(side, unit).max(out.preprocessor.patch));
        let splits = self.tiles[1] > 1 && (height * width) as f64 > self.pixels[1] as f64 * self.tolerance;
        let grid = if splits { closest_grid(size, self.tile, self.tiles) } else { [1, 1] };
        out.text("<|image_start|>");
        if splits {
            let tokens = out.tiles([self.tile; 2], grid);
            for [row, col] in cells(grid) {
                out.write(&format!("<|img_row_{}_col_{}|>", row + 1, col + 1), tokens, "");
            }
        }
        if !splits || self.has_thumbnail && grid != [1, 1] {
            let tokens = out.whole(smart_resize(size, unit, unit, self.pixels));
            out.write(if splits { "<|img_thumbnail|>" } else { "" }, tokens, "");
        }
        out.text("<|image_end|>");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = clip::siglip(&self.vit, weights, tile, Interpolation::Antialiased(Filter::Bilinear))?;
        let mut x = pixel_shuffle(x, self.downsample_factor)?;
        let projector = weights.at("multi_modal_projector");
        if projector.has("layer_norm") {
            x = layer_norm(&projector.at("layer_norm"), x, 1e-5)?;
        }
        named_mlp(&projector, ["linear_1", "linear_2"], self.projector_activation, x)
    }
}
