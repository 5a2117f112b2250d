//! Muse Glimmer, whose tower is the Perception Encoder with window attention: <https://arxiv.org/abs/2504.13181>

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Normalizer, Scope, Value, concat, linear, mlp};

use super::layout::{floats, nearest};
use super::positions::Interpolation;
use super::preprocessor::MAX_MERGE;
use super::qwen2_vl::MAX_WINDOW;
use super::rope::{PairOrder, Rope2d};
use super::vit::{Vit, unfold};
use super::windows::PatchWindows;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily};

pub const MUSE_GLIMMER: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 16.0),
        ("patch_size", 14.0),
        ("layer_norm_eps", 1e-5),
        ("max_image_tokens", 4096.0),
        ("resample", 1.0),
    ],
    tensors: &[
        ("patch_embedding", "patch_embedder.patch_embedding"),
        ("position_embedding", "patch_embedder.position_embedding_table"),
        ("layer_norm1", "norm1"),
        ("layer_norm2", "norm2"),
        ("self_attn", "attn"),
        ("out_proj", "proj"),
        ("post_layernorm", "ln_post"),
    ],
    gguf_tensors: &[("vision_adapter.fc1", "mm.0"), ("vision_adapter.fc2", "mm.1"), ("vision_projection", "mm.2")],
    placeholder: "<|patch|>",
    special_tokens: &["<|image_start|>", "<|image_end|>"],
    ..VisionFamily::new("muse-glimmer", &["muse_glimmer"], read)
};

struct MuseGlimmer {
    vit: Vit,
    rope: Rope2d,
    merge: usize,
    /// The side of a window in blocks, and whether each layer sees past it.
    window: usize,
    are_full: Vec<bool>,
    projector_activation: Activation,
    token_epsilon: f32,
    most_tokens: usize,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { config, vision, processor, weights, .. } = checkpoint;
    let keys =
        vision.clone().aliased(&[("spatial_merge_size", "merge_size")]).with_defaults(&[("spatial_merge_size", 2.0)]);
    let merge = keys.count("spatial_merge_size", MAX_MERGE)?;
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[merge])?;
    // A window is as large as the table of positions.
    let side = weights.matrix_sizes("position_embedding")?[0].isqrt();
    if side > MAX_WINDOW || !side.is_multiple_of(merge) {
        return Err(keys.unsupported("pos_emb_height"));
    }
    let vit = Vit::read(checkpoint, "layers", Activation::Gelu)?;
    let are_full = match keys.get::<Vec<String>>("layer_types")? {
        Some(types) if types.len() >= vit.layers => types.iter().map(|kind| kind == "full_attention").collect(),
        Some(_) => return Err(keys.invalid("layer_types", "one for each layer")),
        None => (1..=vit.layers).map(|count| count.is_multiple_of(4) || count == vit.layers).collect(),
    };
    let rope = Rope2d::read(checkpoint, PairOrder::ColumnsFirst)?;
    let model = MuseGlimmer {
        vit,
        rope: Rope2d { is_interleaved: weights.is_gguf(), origin: 1, ..rope },
        merge,
        window: side / merge,
        are_full,
        projector_activation: checkpoint.projector_activation()?,
        token_epsilon: config.at("text_config")?.positive("rms_norm_eps")?.unwrap_or(1e-5),
        most_tokens: processor.count("max_image_tokens", 1 << 24)?.min(preprocessor.most_blocks()),
    };
    Ok((Box::new(model), Preprocessor { window: Some(side / merge), ..preprocessor }))
}

impl Architecture for MuseGlimmer {
    /// Each side is rounded up or down to whole blocks, whichever keeps the shape best, and else up.
    fn layout(&self, out: &mut Layout, size: Size) {
        let unit = out.preprocessor.unit();
        let [mut down, mut across] = floats(size).map(|side| side / unit as f64);
        let ratio = across / down;
        if down * across > self.most_tokens as f64 {
            down = (self.most_tokens as f64 / ratio).sqrt();
            across = down * ratio;
        }
        let either = |exact: f64| [exact.ceil() as usize, exact.floor() as usize];
        let all = either(down).into_iter().flat_map(|rows| either(across).map(|cols| [rows, cols]));
        let error =
            |&[rows, cols]: &Size| (rows as f64 / cols as f64 - size[0] as f64 / size[1] as f64).abs().to_bits();
        let best = all.filter(|[rows, cols]| (1..=self.most_tokens).contains(&(rows * cols))).min_by_key(error);
        let blocks = best.unwrap_or([down, across].map(|exact| nearest(exact, 1).max(1)));
        let tokens = out.whole(blocks.map(|count| count * unit));
        out.write("<|image_start|>", tokens, "<|image_end|>");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        // A patch spans several frames, and an image is each of them. GGUF has the sum of their weights.
        let pixels = tile.pixels_in_order(true)?;
        let frames = weights.shape("patch_embedding")?[1..].iter().product::<usize>() / pixels.width();
        let x = linear(&weights.at("patch_embedding"), concat(&vec![pixels; frames.clamp(1, 16)], 2)?)?;
        let x = Interpolation::Swapped.add(&weights.at("position_embedding"), tile, x)?;
        let x = self.vit.norm.apply(&weights.at("ln_pre"), x)?;
        let windows = PatchWindows::new(tile, self.window, self.merge)?;
        let x = self.vit.run_with_rope(weights, tile, self.rope, &|at| (!self.are_full[at]).then_some(&windows), x)?;
        let x = unfold(self.vit.norm.apply(&weights.at("post_layernorm"), x)?, self.merge)?;
        let x = self.projector_activation.apply(mlp(&weights.at("vision_adapter"), self.projector_activation, x)?)?;
        Normalizer::Rms(self.token_epsilon).plain(linear(&weights.at("vision_projection"), x)?)
    }
}
