//! GLM-Edge-V, which is SigLIP with a strided convolution and the projector of CogVLM:
//! <https://github.com/zai-org/GLM-Edge>

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Scope, Value, linear};

use super::positions::Interpolation;
use super::vit::{Vit, unfold};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip, cogvlm};

const MERGE: usize = 2;

pub const GLM_EDGE: VisionFamily = VisionFamily {
    gguf_tensors: &[
        ("adapter.linear_proj.linear_proj", "adapter.linear.linear"),
        ("adapter.linear_proj.norm1", "adapter.linear.norm1"),
        ("adapter.linear_proj.gate_proj", "adapter.linear.gate"),
        ("adapter.linear_proj.up_proj", "adapter.linear.dense_h_to_4h"),
        ("adapter.linear_proj.down_proj", "adapter.linear.dense_4h_to_h"),
    ],
    row_token: Some("<|begin_of_image|>"),
    ..VisionFamily::new("adapter", &[], read)
};

struct GlmEdge {
    vit: Vit,
    image_size: usize,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[MERGE])?;
    let image_size = preprocessor.tile_size(&checkpoint.vision, "image_size")?;
    Ok((Box::new(GlmEdge { vit: clip::read_siglip(checkpoint)?, image_size }), preprocessor))
}

impl Architecture for GlmEdge {
    fn layout(&self, out: &mut Layout, size: Size) {
        let [rows, cols] = out.letterbox(size, self.image_size, [0; 3]);
        out.write("", [1, rows * cols + 2], "");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = clip::siglip(&self.vit, weights, tile, Interpolation::Nearest)?;
        let adapter = weights.at("adapter");
        let x = cogvlm::glu(&adapter.at("linear_proj"), linear(&adapter.at("conv"), unfold(x, MERGE)?)?)?;
        tile.between_learned(&adapter, ["boi", "eoi"], x)
    }
}
