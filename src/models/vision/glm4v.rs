//! GLM-4.1V and its successors, <https://arxiv.org/abs/2507.01006>, and GLM-OCR, which has QK-norm and no table of
//! positions.

use lanecast_base::Result;
use lanecast_io::format::ModelFile;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Scope, Value, gated_mlp, layer_norm, linear};

use super::layout::floats;
use super::positions::Interpolation;
use super::qwen2_vl::{QWEN2_VL, Qwen2Vl, embed};
use super::vit::unfold;
use super::{Architecture, Configured, Layout, Tile, VisionCheckpoint, VisionFamily};
use crate::InputEmbeddings;

/// Its processor counts an image's pixels once for each frame of a patch.
const FRAMES: usize = 2;

pub const GLM4V: VisionFamily = VisionFamily {
    projector_type: "glm4v",
    model_types: &["glm4v", "glm4v_moe", "glm_ocr"],
    read,
    defaults: &[
        ("num_attention_heads", 12.0),
        ("patch_size", 14.0),
        ("spatial_merge_size", 2.0),
        ("layer_norm_eps", 1e-5),
        ("shortest_edge", 12_544.0),
        ("longest_edge", 9_633_792.0),
    ],
    tensors: &[("layer_norm1", "norm1"), ("layer_norm2", "norm2"), ("self_attn", "attn"), ("out_proj", "proj")],
    gguf_tensors: &[
        ("post_conv_layernorm", "norm_embd"),
        ("downsample", "mm.patch_merger"),
        ("merger.proj", "mm.model.fc"),
        ("merger.post_projection_norm", "mm.post_norm"),
        ("merger.gate_proj", "mm.gate"),
        ("merger.up_proj", "mm.up"),
        ("merger.down_proj", "mm.down"),
    ],
    placeholder: "<|image|>",
    around: ["<|begin_of_image|>", "<|end_of_image|>"],
    special_tokens: &["<|begin_of_image|>", "<|end_of_image|>"],
    ..QWEN2_VL
};

struct Glm4v(Qwen2Vl);

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let (base, preprocessor) = Qwen2Vl::read(checkpoint, Activation::Silu)?;
    let pixels = preprocessor.areas_of_frames(checkpoint, FRAMES)?;
    Ok((Box::new(Glm4v(Qwen2Vl { vit: base.vit.with_rms_norms(), pixels, ..base })), preprocessor))
}

impl Architecture for Glm4v {
    /// A side that is shorter than a block first grows to one.
    fn layout(&self, out: &mut Layout, size: Size) {
        let scale = (out.preprocessor.unit() as f64 / size[0].min(size[1]) as f64).max(1.0);
        self.0.layout(out, floats(size).map(|side| (side * scale) as usize));
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let Qwen2Vl { vit, rope, merge, .. } = self.0;
        let mut x = embed(weights, tile)?;
        if weights.has("position_embedding") {
            x = vit.norm.apply(&weights.at("post_conv_layernorm"), x)?;
            x = Interpolation::Bicubic.add(&weights.at("position_embedding"), tile, x)?;
        }
        let x = vit.run_with_rope(weights, tile, rope, &|_| None, x)?;
        let x = linear(&weights.at("downsample"), unfold(vit.norm.apply(&weights.at("post_layernorm"), x)?, merge)?)?;
        let merger = weights.at("merger");
        let x = layer_norm(&merger.at("post_projection_norm"), linear(&merger.at("proj"), x)?, 1e-5)?;
        gated_mlp(&merger, vit.activation, Activation::Gelu.apply(x)?)
    }

    fn input_embeddings(&self, width: usize, decoder: &ModelFile) -> Result<InputEmbeddings> {
        self.0.input_embeddings(width, decoder)
    }
}
