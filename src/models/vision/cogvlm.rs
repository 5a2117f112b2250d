//! CogVLM, <https://arxiv.org/abs/2311.03079>, whose tower is EVA-CLIP with a norm after each block.

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Scope, Value, gated_mlp, layer_norm, linear};
use lanecast_text::Passage;

use super::positions::Interpolation;
use super::preprocessor::CLIP;
use super::vit::Vit;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};

pub const COGVLM: VisionFamily = VisionFamily {
    statistics: CLIP,
    gguf_tensors: &[
        ("linear_proj.linear_proj", "mm.model.fc"),
        ("linear_proj.norm1", "mm.post_fc_norm"),
        ("linear_proj.gate_proj", "mm.gate"),
        ("linear_proj.up_proj", "mm.up"),
        ("linear_proj.down_proj", "mm.down"),
    ],
    row_token: Some("<unk>"),
    special_tokens: &["<unk>"],
    ..VisionFamily::new("cogvlm", &[], read)
};

struct CogVlm {
    vit: Vit,
    image_size: usize,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[])?;
    let image_size = preprocessor.tile_size(&checkpoint.vision, "image_size")?;
    Ok((Box::new(CogVlm { vit: Vit::read(checkpoint, "layers", Activation::Gelu)?, image_size }), preprocessor))
}

impl Architecture for CogVlm {
    /// The decoder takes the first row and the patches with its weights for images, and the last row as text.
    fn layout(&self, out: &mut Layout, _: Size) {
        let tokens = out.whole([self.image_size; 2]);
        out.passages.extend([Passage::Rows([1, 1]), Passage::Rows(tokens), Passage::Given("<unk>")]);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = tile.embed(&weights.at("patch_embedding"))?;
        let class = weights.at("class_embedding");
        let x = Interpolation::Nearest.add_with_class(&weights.at("position_embedding"), &class, tile, x)?;
        let x = self.vit.run(weights, x, &|weights, _, x| {
            let norm = |name, x| self.vit.norm.apply(&weights.at(name), x);
            let x = x + norm("layer_norm1", clip::attention(&self.vit, &weights.at("self_attn"), tile, x)?)?;
            Ok(x + norm("layer_norm2", tile.mlp(&weights.at("mlp"), ["fc1", "fc2"], self.vit.activation, x)?)?)
        })?;
        let x = glu(&weights.at("linear_proj"), x.slice(1, 1, &tile.patches)?)?;
        tile.between_learned(weights, ["boi", "eoi"], x)
    }
}

/// The projector, which GLM-Edge has too.
pub fn glu(weights: &Scope, x: Value) -> Result<Value> {
    let x = layer_norm(&weights.at("norm1"), linear(&weights.at("linear_proj"), x)?, 1e-5)?;
    gated_mlp(weights, Activation::Silu, Activation::Gelu.apply(x)?)
}
