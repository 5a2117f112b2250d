//! MoonViT, the encoder of Kimi-VL, <https://arxiv.org/abs/2504.07491>, and of Kimi K2.5.

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Normalizer, Scope, Value, layer_norm, named_mlp};

use super::checkpoint::numbers;
use super::layout::floats;
use super::positions::Interpolation;
use super::preprocessor::MAX_MERGE;
use super::rope::{PairOrder, Rope2d};
use super::vit::{Vit, pixel_shuffle};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily};

/// In patches.
const LONGEST_SIDE: usize = 512;

pub const KIMI_K25: VisionFamily = VisionFamily {
    defaults: &[("num_attention_heads", 16.0), ("patch_size", 14.0), ("scale_factor", 2.0), ("max_patches", 16_384.0)],
    tensors: &[
        ("position_embedding", "patch_embed.pos_emb"),
        ("layer_norm1", "norm0"),
        ("layer_norm2", "norm1"),
        ("self_attn.qkv", "wqkv"),
        ("self_attn.out_proj", "wo"),
        ("mlp.fc1", "mlp.fc0"),
        ("mlp.fc2", "mlp.fc1"),
        ("post_layernorm", "final_layernorm"),
        ("multi_modal_projector.norm", "mm_projector.pre_norm"),
        ("multi_modal_projector.linear_1", "mm_projector.proj.0"),
        ("multi_modal_projector.linear_2", "mm_projector.proj.2"),
    ],
    placeholder: "<|media_pad|>",
    around: ["<|media_begin|>image<|media_content|>", "<|media_end|>\n"],
    ..VisionFamily::new("kimik25", &["kimi_k25"], read)
};

pub const KIMI_VL: VisionFamily = VisionFamily {
    projector_type: "kimivl",
    model_types: &[],
    defaults: &[("scale_factor", 2.0), ("max_patches", 4096.0)],
    around: ["<|media_start|>image<|media_content|>", "<|media_end|>"],
    ..KIMI_K25
};

struct MoonVit {
    vit: Vit,
    rope: Rope2d,
    merge: usize,
    projector_epsilon: f32,
    most_patches: usize,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { config, vision, processor, weights, family, .. } = checkpoint;
    let merge = match numbers(vision, "merge_kernel_size")?[..] {
        [] => vision.count("scale_factor", MAX_MERGE)?,
        [down, across] if down == across && down <= MAX_MERGE as f64 => down as usize,
        _ => return Err(vision.unsupported("merge_kernel_size")),
    };
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[merge])?;
    let most_patches = match processor.has("max_pixels") {
        true => (processor.count("max_pixels", 1 << 30)? / preprocessor.patch.pow(2)).max(1),
        false => processor.at("media_proc_cfg")?.or("in_patch_limit", processor.count("max_patches", 1 << 24)?)?,
    };
    // GGUF's converter sorts the rows of K2.5 by axis, and leaves those of Kimi-VL.
    let is_sorted = weights.is_gguf() && family.projector_type == KIMI_K25.projector_type;
    let order = if is_sorted { PairOrder::ColumnsFirst } else { PairOrder::InTurn };
    // The published configuration gives the tower's keys a prefix.
    let keys = vision.clone().aliased(&[("num_attention_heads", "vt_num_attention_heads")]);
    let mut vit = Vit::read_from(&keys, weights, "blocks", Activation::TanhGelu)?;
    vit.norm = Normalizer::Layer(1e-5);
    let model = MoonVit {
        vit,
        rope: Rope2d { is_interleaved: true, ..Rope2d::read(checkpoint, order)? },
        merge,
        projector_epsilon: config.positive("projection_layer_norm_eps")?.unwrap_or(1e-5),
        most_patches,
    };
    Ok((Box::new(model), preprocessor))
}

impl Architecture for MoonVit {
    /// Only a large image is resized. It is then padded to whole blocks.
    fn layout(&self, out: &mut Layout, size: Size) {
        let Preprocessor { patch, .. } = *out.preprocessor;
        let [down, across] = size.map(|side| (side / patch).max(1) as f64);
        let by_area = (self.most_patches as f64 / (down * across)).sqrt();
        let scale = by_area.min((LONGEST_SIDE * patch) as f64 / size[0].max(size[1]) as f64).min(1.0);
        let scaled = floats(size).map(|side| ((side * scale) as usize).max(1));
        let padded = scaled.map(|side| side.next_multiple_of(out.preprocessor.unit()));
        let tokens = out.whole(padded);
        let sheet = out.last();
        // Past the limit of a tile, it is stretched to that.
        if sheet.size == padded {
            sheet.size = scaled;
            sheet.frame.is_centred = false;
        }
        out.write("", tokens, "");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        weights.ignore("patch_embed.pos_emb.time_weight");
        let x = tile.embed(&weights.at("patch_embed.proj"))?;
        let x = Interpolation::Bicubic.add(&weights.at("position_embedding"), tile, x)?;
        let x = self.vit.run_with_rope(weights, tile, self.rope, &|_| None, x)?;
        let x = self.vit.norm.apply(&weights.at("post_layernorm"), x)?;
        let projector = weights.at("multi_modal_projector");
        let x = pixel_shuffle(layer_norm(&projector.at("norm"), x, self.projector_epsilon)?, self.merge)?;
        named_mlp(&projector, ["linear_1", "linear_2"], Activation::Gelu, x)
    }
}
