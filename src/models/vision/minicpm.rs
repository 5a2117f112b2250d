//! MiniCPM-V 4.6, which merges patches once within its tower and once after it.

use lanecast_base::{Result, ensure};
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Scope, Value, layer_norm, named_mlp};

use super::checkpoint::numbers;
use super::positions::Interpolation;
use super::slices::Slices;
use super::vit::{Vit, average_pool, pixel_shuffle, windows};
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
    slices: Slices,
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

    let slices = Slices::read(processor, &preprocessor)?;
    Ok((Box::new(MiniCpm { vit, merger_layer, slices }), preprocessor))
}

impl Architecture for MiniCpm {
    fn layout(&self, out: &mut Layout, size: Size) {
        self.slices.layout(out, size);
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
        let windows = windows(norm("layer_norm1", x)?, 2)?;
        let x = x + tile.rows(clip::attention(&self.vit, &weights.at("self_attn"), tile, windows)?)?;
        let mean = average_pool(x, 2)?;
        Ok(named_mlp(weights, MLP, Activation::TanhGelu, norm("pre_norm", pixel_shuffle(x, 2)?)?)? + mean)
    }
}
