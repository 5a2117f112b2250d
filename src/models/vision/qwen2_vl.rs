//! Qwen2-VL, <https://arxiv.org/abs/2409.12191>, and Qwen2.5-VL, <https://arxiv.org/abs/2502.13923>, whose tower
//! Qwen2.5-Omni and EXAONE 4.5 have too.

use lanecast_base::Result;
use lanecast_io::format::ModelFile;
use lanecast_ir::{DType, dims};
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Normalizer, Scope, Value, linear, named_mlp, tabulate};

use super::layout::smart_resize;
use super::preprocessor::{CLIP, MAX_MERGE};
use super::rope::{PairOrder, Rope2d};
use super::vit::{Vit, pixel_shuffle};
use super::windows::PatchWindows;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily};
use crate::InputEmbeddings;

/// In patches.
pub const MAX_WINDOW: usize = 64;

pub const QWEN2_VL: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 16.0),
        ("patch_size", 14.0),
        ("spatial_merge_size", 2.0),
        ("window_size", 112.0),
        ("shortest_edge", 3136.0),
        ("longest_edge", 12_845_056.0),
    ],
    statistics: CLIP,
    placeholder: "<|image_pad|>",
    around: ["<|vision_start|>", "<|vision_end|>"],
    special_tokens: &["<|vision_start|>", "<|vision_end|>"],
    ..VisionFamily::new("qwen2vl_merger", &["qwen2_vl"], read)
};

pub const QWEN2_5_VL: VisionFamily =
    VisionFamily { projector_type: "qwen2.5vl_merger", model_types: &["qwen2_5_vl"], read: read_2_5, ..QWEN2_VL };

pub const QWEN2_5_OMNI: VisionFamily = VisionFamily {
    projector_type: "qwen2.5o",
    model_types: &["qwen2_5_omni", "qwen2_5_omni_thinker"],
    tensors: &[("q_proj", "q"), ("k_proj", "k"), ("v_proj", "v")],
    placeholder: "<|IMAGE|>",
    around: ["<|vision_bos|>", "<|vision_eos|>"],
    special_tokens: &["<|vision_bos|>", "<|vision_eos|>"],
    ..QWEN2_5_VL
};

/// Its keys and values have fewer heads.
pub const EXAONE4_5: VisionFamily = VisionFamily {
    projector_type: "exaone4_5",
    model_types: &["exaone4_5"],
    around: ["<vision>", "</vision>"],
    special_tokens: &["<vision>", "</vision>"],
    ..QWEN2_5_VL
};

/// What the later ones build on too.
pub struct Qwen2Vl {
    pub vit: Vit,
    pub merge: usize,
    pub rope: Rope2d,
    /// The least and the most.
    pub pixels: [usize; 2],
}

/// It has RMSNorms, gated MLPs, and window attention in most layers.
struct Qwen25Vl {
    base: Qwen2Vl,
    /// The side of a window in blocks, and the layers that see past it.
    window: usize,
    full_layers: Vec<usize>,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let (model, preprocessor) = Qwen2Vl::read(checkpoint, Activation::QuickGelu)?;
    Ok((Box::new(model), preprocessor))
}

fn read_2_5(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let keys = &checkpoint.vision;
    let (base, preprocessor) = Qwen2Vl::read(checkpoint, Activation::Silu)?;
    let window = (keys.count("window_size", MAX_WINDOW * preprocessor.patch)? / preprocessor.unit()).max(1);
    let full_layers = if keys.has("vision.n_wa_pattern") {
        let period = keys.count("vision.n_wa_pattern", 1 << 26)?;
        (period - 1..base.vit.layers).step_by(period).collect()
    } else {
        keys.or("fullatt_block_indexes", vec![7, 15, 23, 31])?
    };
    Ok((Box::new(Qwen25Vl { base, window, full_layers }), Preprocessor { window: Some(window), ..preprocessor }))
}

impl Qwen2Vl {
    pub fn read(checkpoint: &VisionCheckpoint, usual_activation: Activation) -> Result<(Self, Preprocessor)> {
        Self::around(checkpoint, Vit::read(checkpoint, "blocks", usual_activation)?, PairOrder::RowsFirst)
    }

    /// Its merging and its sizes, for another tower.
    pub fn around(checkpoint: &VisionCheckpoint, vit: Vit, order: PairOrder) -> Result<(Self, Preprocessor)> {
        let merge = checkpoint.vision.count("spatial_merge_size", MAX_MERGE)?;
        let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[merge])?;
        let pixels = preprocessor.areas(checkpoint)?;
        Ok((Self { vit, merge, rope: Rope2d::read(checkpoint, order)?, pixels }, preprocessor))
    }

    /// On all patches, or within `windows`.
    pub fn attention(&self, weights: &Scope, tile: &Tile, windows: Option<&PatchWindows>, x: Value) -> Result<Value> {
        let attention = self.rope.attention(tile, self.vit.heads(weights)?, windows)?;
        let attend = |x| tile.attention(weights, &attention, "proj", x);
        windows.map_or_else(|| attend(x), |windows| windows.scatter(attend(windows.gather(x)?)?))
    }

    pub fn merger(&self, weights: &Scope, norm: Normalizer, x: Value) -> Result<Value> {
        let x = pixel_shuffle(norm.apply(&weights.at("ln_q"), x)?, self.merge)?;
        named_mlp(&weights.at("mlp"), ["0", "2"], Activation::Gelu, x)
    }
}

impl Architecture for Qwen2Vl {
    fn layout(&self, out: &mut Layout, size: Size) {
        let tokens = out.whole(smart_resize(size, out.preprocessor.unit(), 0, self.pixels));
        out.write("", tokens, "");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let norm = Normalizer::Layer(self.vit.epsilon);
        let x = self.vit.run(weights, embed(weights, tile)?, &|weights, _, x| {
            let x = x + self.attention(&weights.at("attn"), tile, None, norm.apply(&weights.at("norm1"), x)?)?;
            let normed = norm.apply(&weights.at("norm2"), x)?;
            Ok(x + tile.mlp(&weights.at("mlp"), ["fc1", "fc2"], self.vit.activation, normed)?)
        })?;
        self.merger(&weights.at("merger"), norm, x)
    }

    /// The decoder has M-RoPE.
    fn input_embeddings(&self, width: usize, _: &ModelFile) -> Result<InputEmbeddings> {
        Ok(InputEmbeddings::with_axes(width))
    }
}

impl Architecture for Qwen25Vl {
    fn layout(&self, out: &mut Layout, size: Size) {
        self.base.layout(out, size);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let Self { base, window, full_layers } = self;
        let norm = Normalizer::Rms(base.vit.epsilon);
        let windows = PatchWindows::new(tile, *window, base.merge)?;
        let x = base.vit.run(weights, embed(weights, tile)?, &|weights, index, x| {
            let windows = (!full_layers.contains(&index)).then_some(&windows);
            let x = x + base.attention(&weights.at("attn"), tile, windows, norm.apply(&weights.at("norm1"), x)?)?;
            Ok(x + tile.gated_mlp(&weights.at("mlp"), base.vit.activation, norm.apply(&weights.at("norm2"), x)?)?)
        })?;
        base.merger(&weights.at("merger"), norm, x)
    }

    fn input_embeddings(&self, width: usize, decoder: &ModelFile) -> Result<InputEmbeddings> {
        self.base.input_embeddings(width, decoder)
    }
}

/// A patch spans two frames of a video, and an image is both. GGUF has a tensor for each.
pub fn embed(weights: &Scope, tile: &Tile) -> Result<Value> {
    let weights = weights.at("patch_embed.proj");
    let pixels = tile.pixels(&weights)?;
    if let [_, _, frames @ 1..=16, _, _] = weights.shape("weight")?[..] {
        let area = tile.patch.pow(2);
        let planes = pixels.reshape(&dims![&tile.patches, 3, 1, area])?;
        let video = tabulate(DType::F32, &dims![&tile.patches, 3, frames, area], planes.expr())?;
        return linear(&weights, video.reshape(&dims![1, &tile.patches, 3 * frames * area])?);
    }
    Ok(linear(&weights, pixels)? + linear(&weights.at("weight.1"), pixels)?)
}
