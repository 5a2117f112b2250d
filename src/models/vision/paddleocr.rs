//! PaddleOCR-VL, which is SigLIP with RoPE at an image's own size: <https://arxiv.org/abs/2510.14528>

use lanecast_base::Result;
use lanecast_io::format::ModelFile;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Scope, Value, layer_norm, named_mlp};

use super::layout::{floats, nearest};
use super::positions::Interpolation;
use super::preprocessor::CLIP;
use super::qwen2_vl::Qwen2Vl;
use super::rope::PairOrder;
use super::vit::pixel_shuffle;
use super::{Architecture, Configured, Layout, Tile, VisionCheckpoint, VisionFamily, clip};
use crate::InputEmbeddings;

pub const PADDLEOCR: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 16.0),
        ("patch_size", 14.0),
        ("spatial_merge_size", 2.0),
        ("shortest_edge", 147_456.0),
        ("longest_edge", 2_359_296.0),
    ],
    statistics: CLIP,
    tensors: &[("multi_modal_projector", "mlp_AR"), ("norm", "pre_norm")],
    placeholder: "<|IMAGE_PLACEHOLDER|>",
    around: ["<|IMAGE_START|>", "<|IMAGE_END|>"],
    special_tokens: &["<|IMAGE_START|>", "<|IMAGE_END|>"],
    ..VisionFamily::new("paddleocr", &["paddleocr_vl"], read)
};

struct PaddleOcr(Qwen2Vl);

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let (base, preprocessor) = Qwen2Vl::around(checkpoint, clip::read_siglip(checkpoint)?, PairOrder::RowsFirst)?;
    Ok((Box::new(PaddleOcr(base)), preprocessor))
}

impl Architecture for PaddleOcr {
    /// A side that is shorter than a block first grows to one.
    fn layout(&self, out: &mut Layout, mut size: Size) {
        let unit = out.preprocessor.unit();
        for axis in 0..2 {
            let short = size[axis] as f64;
            if size[axis] < unit {
                size = floats(size).map(|side| nearest(side * unit as f64 / short, 1));
            }
        }
        self.0.layout(out, size);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = clip::embed(weights, tile, Interpolation::Bilinear)?;
        let x = self.0.vit.run_with_rope(weights, tile, self.0.rope, &|_| None, x)?;
        let x = self.0.vit.norm.apply(&weights.at("post_layernorm"), x)?;
        let projector = weights.at("multi_modal_projector");
        let x = pixel_shuffle(layer_norm(&projector.at("norm"), x, 1e-5)?, self.0.merge)?;
        named_mlp(&projector, ["linear_1", "linear_2"], Activation::Gelu, x)
    }

    /// The decoder has M-RoPE.
    fn input_embeddings(&self, width: usize, _: &ModelFile) -> Result<InputEmbeddings> {
        Ok(InputEmbeddings::with_axes(width))
    }
}
