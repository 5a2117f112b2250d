//! dots.ocr, which is Qwen2-VL with RMSNorms and gated MLPs: <https://arxiv.org/abs/2512.02498>

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Normalizer, Scope, Value};

use super::qwen2_vl::{QWEN2_VL, Qwen2Vl};
use super::{Architecture, Configured, Layout, Tile, VisionCheckpoint, VisionFamily};

pub const DOTS_OCR: VisionFamily = VisionFamily {
    projector_type: "dots_ocr",
    model_types: &["dots_ocr"],
    read,
    defaults: &[
        ("num_attention_heads", 12.0),
        ("patch_size", 14.0),
        ("spatial_merge_size", 2.0),
        ("layer_norm_eps", 1e-5),
        ("shortest_edge", 3136.0),
        ("longest_edge", 11_289_600.0),
    ],
    tensors: &[
        ("patch_embedding", "patch_embed.patchifier.proj"),
        ("ln_pre", "patch_embed.patchifier.norm"),
        ("layer_norm1", "norm1"),
        ("layer_norm2", "norm2"),
        ("self_attn", "attn"),
        ("out_proj", "proj"),
        ("gate_proj", "fc1"),
        ("down_proj", "fc2"),
        ("up_proj", "fc3"),
    ],
    gguf_tensors: &[("post_trunk_norm", "mm.post_norm"), ("merger.ln_q", "mm.input_norm")],
    placeholder: "<|imgpad|>",
    around: ["<|img|>", "<|endofimg|>"],
    special_tokens: &["<|img|>", "<|endofimg|>"],
    ..QWEN2_VL
};

struct DotsOcr(Qwen2Vl);

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let (base, preprocessor) = Qwen2Vl::read(checkpoint, Activation::Silu)?;
    Ok((Box::new(DotsOcr(Qwen2Vl { vit: base.vit.with_rms_norms(), ..base })), preprocessor))
}

impl Architecture for DotsOcr {
    fn layout(&self, out: &mut Layout, size: Size) {
        self.0.layout(out, size);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let Qwen2Vl { vit, rope, .. } = self.0;
        let x = vit.norm.apply(&weights.at("ln_pre"), tile.embed(&weights.at("patch_embedding"))?)?;
        let x = vit.run_with_rope(weights, tile, rope, &|_| None, x)?;
        let x = vit.norm.apply(&weights.at("post_trunk_norm"), x)?;
        self.0.merger(&weights.at("merger"), Normalizer::Layer(1e-6), x)
    }
}
