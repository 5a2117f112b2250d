//! The half of Janus-Pro that understands images, which is SigLIP with an MLP: <https://arxiv.org/abs/2501.17811>

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Scope, Value, named_mlp};

use super::positions::Interpolation;
use super::preprocessor::CLIP;
use super::vit::Vit;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};

pub const JANUS: VisionFamily = VisionFamily {
    defaults: &[("num_attention_heads", 16.0), ("patch_size", 16.0), ("image_size", 384.0), ("min_size", 14.0)],
    statistics: CLIP,
    tensors: &[("out_proj", "projection_layer")],
    gguf_tensors: &[("aligner.fc1", "mm.0"), ("aligner.hidden_layers.0", "mm.1")],
    placeholder: "<image_placeholder>",
    around: ["", "\n"],
    special_tokens: &["<begin_of_image>", "<end_of_image>"],
    ..VisionFamily::new("janus_pro", &["janus"], read)
};

struct Janus {
    vit: Vit,
    image_size: usize,
    least_side: usize,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    checkpoint.vision.expect("depth", 2.0)?;
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[])?;
    let image_size = preprocessor.tile_size(&checkpoint.vision, "image_size")?;
    let least_side = checkpoint.processor.count("min_size", image_size)?;
    Ok((
        Box::new(Janus { vit: Vit::read(checkpoint, "layers", Activation::Gelu)?, image_size, least_side }),
        preprocessor,
    ))
}

impl Architecture for Janus {
    fn layout(&self, out: &mut Layout, size: Size) {
        let tokens = out.letterbox(size, self.image_size, out.preprocessor.mean_colour);
        out.last().size = out.last().size.map(|side| side.max(self.least_side));
        out.write("<begin_of_image>", tokens, "<end_of_image>");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = clip::siglip(&self.vit, weights, tile, Interpolation::Nearest)?;
        named_mlp(&weights.at("aligner"), ["fc1", "hidden_layers.0"], self.vit.activation, x)
    }
}
