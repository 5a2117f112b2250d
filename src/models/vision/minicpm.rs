//! MiniCPM-V 4.6. Its slices are those of <https://arxiv.org/abs/2408.01800>.

use lanecast_base::{Result, ensure};
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Scope, Value, layer_norm, named_mlp};

use super::checkpoint::numbers;
use super::layout::{cells, floats, nearest};
use super::positions::Interpolation;
use super::preprocessor::most_tiles;
use super::vit::{Vit, average_pool, blocks, pixel_shuffle, rows};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};

const MLP: [&str; 2] = ["linear_1", "linear_2"];

pub const MINICPM: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 12.0),
        ("patch_size", 14.0),
        ("scale_resolution", 448.0),
        ("max_slice_nums", 9.0),
    ],
    placeholder: "<|image_pad|>",
    around: ["", "\n"],
    special_tokens: &["<image>", "</image>", "<slice>", "</slice>"],
    ..VisionFamily::new("minicpmv4_6", &["minicpmv4_6"], read)
};

struct MiniCpm {
    vit: Vit,
    /// After this layer it merges for the first of two times. In the mode `4x` it merges only at the end.
    merger_layer: Option<usize>,
    /// A slice has about as many pixels as a square of this.
    resolution: usize,
    most_slices: usize,
    numbers_images: bool,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { config, vision, processor, .. } = checkpoint;
    config.expect("merger_times", 1.0)?;
    let mode = processor.get::<String>("downsample_mode")?.or(config.get("downsample_mode")?);
    let merge: usize = if mode.as_deref() == Some("4x") { 2 } else { config.or("scale_factor", 4)? };
    ensure!(matches!(merge, 2 | 4), InvalidModel, "the vision encoder cannot merge {merge} by {merge} patches");
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[2, merge / 2])?;

    let vit = clip::read_siglip(checkpoint)?;
    let named = [numbers(config, "insert_layer_id")?, numbers(vision, "insert_layer_id")?].concat();
    let merger_layer = (merge == 4).then(|| named.first().map_or(6, |&layer| layer as usize));
    vit.check_depth(merger_layer.map_or(0, |layer| layer.saturating_add(1)))?;

    let resolution = processor.count("scale_resolution", preprocessor.longest_side())?;
    let most_slices = match processor.or("slice_mode", true)? {
        true => processor.count("max_slice_nums", most_tiles(resolution.max(preprocessor.unit())))?,
        false => 1,
    };
    let numbers_images = processor.or("use_image_id", true)?;
    Ok((Box::new(MiniCpm { vit, merger_layer, resolution, most_slices, numbers_images }), preprocessor))
}

impl Architecture for MiniCpm {
    /// An overview, and then slices.
    fn layout(&self, out: &mut Layout, size: Size) {
        let unit = out.preprocessor.unit();
        if self.numbers_images {
            out.text(&format!("<image_id>{}</image_id>", out.index));
        }
        let tokens = out.whole(self.slice_size(size, [1, 1], unit));
        out.write("<image>", tokens, "</image>");
        if let Some(grid) = self.slices(size) {
            let tokens = out.tiles(self.slice_size(size, grid, unit), grid);
            for [row, col] in cells(grid) {
                out.write(if row > 0 && col == 0 { "\n<slice>" } else { "<slice>" }, tokens, "</slice>");
            }
        }
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = self.vit.run(weights, clip::embed(weights, tile, Interpolation::Nearest)?, &|layer, index, x| {
            let x = clip::layer(&self.vit, layer, tile, x)?;
            if self.merger_layer == Some(index) { self.merge_early(&weights.at("vit_merger"), tile, x) } else { Ok(x) }
        })?;
        let x = layer_norm(&weights.at("post_layernorm"), x, self.vit.epsilon)?;
        let merger = weights.at("merger.mlp.0");
        named_mlp(&merger, MLP, Activation::Gelu, layer_norm(&merger.at("pre_norm"), pixel_shuffle(x, 2)?, 1e-6)?)
    }
}

impl MiniCpm {
    /// Each four patches attend to each other, and become one.
    fn merge_early(&self, weights: &Scope, tile: &Tile, x: Value) -> Result<Value> {
        let norm = |name, x| layer_norm(&weights.at(name), x, self.vit.epsilon);
        let windows = blocks(norm("layer_norm1", x)?, 2)?.pick(0, 0)?;
        let x = x + rows(clip::attention(&self.vit, &weights.at("self_attn"), tile, windows)?, x.width())?;
        let mean = average_pool(x, 2)?;
        Ok(named_mlp(weights, MLP, Activation::TanhGelu, norm("pre_norm", pixel_shuffle(x, 2)?)?)? + mean)
    }

    /// The grid, unless the image is no larger than one slice.
    fn slices(&self, size: Size) -> Option<Size> {
        let [height, width] = floats(size);
        let wanted = ((height * width / (self.resolution as f64).powi(2)).ceil() as usize).min(self.most_slices);
        let mut best = [1, 1];
        let mut least_error = f64::INFINITY;
        for count in (wanted.max(3) - 1)..=(wanted + 1).min(self.most_slices) {
            for rows in (1..=count).filter(|&rows| count.is_multiple_of(rows)) {
                let error = ((width / height).ln() - ((count / rows) as f64 / rows as f64).ln()).abs();
                if error < least_error || error == least_error && rows > best[0] {
                    best = [rows, count / rows];
                    least_error = error;
                }
            }
        }
        (wanted > 1).then_some(best)
    }

    fn slice_size(&self, size: Size, grid: Size, unit: usize) -> Size {
        let [height, width] = [0, 1].map(|axis| (nearest(size[axis] as f64, grid[axis]) / grid[axis]).max(1) as f64);
        let scaled = (self.resolution as f64 / (width / height).sqrt()).trunc();
        [scaled, (scaled * (width / height)).trunc()].map(|side| nearest(side, unit).max(unit))
    }
}
