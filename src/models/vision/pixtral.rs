//! Pixtral, <https://arxiv.org/abs/2410.07073>, and Mistral 3, which adds a patch merger. LightOnOCR has the same
//! encoder, and marks no lines.

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Scope, Value, linear, named_mlp, rms_norm};

use super::layout::floats;
use super::preprocessor::{CLIP, MAX_EDGE, MAX_MERGE};
use super::rope::{PairOrder, Rope2d};
use super::vit::{Vit, unfold};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily};

const MERGER: &str = "multi_modal_projector.patch_merger.merging_layer";

pub const PIXTRAL: VisionFamily = VisionFamily {
    defaults: &[("num_attention_heads", 16.0), ("patch_size", 16.0), ("image_size", 1024.0), ("layer_norm_eps", 1e-5)],
    statistics: CLIP,
    placeholder: "[IMG]",
    special_tokens: &["[IMG_BREAK]", "[IMG_END]"],
    ..VisionFamily::new("pixtral", &["mistral3", "pixtral"], read)
};

pub const LIGHTON_OCR: VisionFamily = VisionFamily {
    projector_type: "lightonocr",
    model_types: &["lighton_ocr"],
    tensors: &[("multi_modal_projector", "vision_projection")],
    placeholder: "<|image_pad|>",
    special_tokens: &[],
    ..PIXTRAL
};

struct Pixtral {
    vit: Vit,
    rope: Rope2d,
    merge: usize,
    merger_epsilon: f32,
    projector_activation: Activation,
    longest_edge: usize,
    marks_lines: bool,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { config, vision, size, weights, .. } = checkpoint;
    let merge = match config.has("spatial_merge_size") {
        true => config.count("spatial_merge_size", MAX_MERGE)?,
        false => 1 + usize::from(weights.has(MERGER)),
    };
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[merge])?;
    let longest_edge = match size.has("longest_edge") {
        true => size.count("longest_edge", MAX_EDGE)?,
        false => vision.count("image_size", MAX_EDGE)?,
    };
    let vit = Vit::read(checkpoint, "layers", Activation::Gelu)?.up_to_features(checkpoint, -1.0, false)?;
    let model = Pixtral {
        vit,
        // GGUF's converter reorders the rows as it does a Llama's.
        rope: Rope2d { is_interleaved: weights.is_gguf(), ..Rope2d::read(checkpoint, PairOrder::SharedOut)? },
        merge,
        merger_epsilon: config.at("text_config")?.positive("rms_norm_eps")?.unwrap_or(vit.epsilon),
        projector_activation: checkpoint.projector_activation()?,
        longest_edge: longest_edge.min(preprocessor.longest_side()),
        marks_lines: checkpoint.family.projector_type == PIXTRAL.projector_type,
    };
    Ok((Box::new(model), preprocessor))
}

impl Architecture for Pixtral {
    /// No longer than the longest edge, and then up to whole blocks. A token ends each line.
    fn layout(&self, out: &mut Layout, size: Size) {
        let ratio = (size[0].max(size[1]) as f64 / self.longest_edge as f64).max(1.0);
        let unit = out.preprocessor.unit();
        let [lines, cols] = out.whole(floats(size).map(|side| ((side / ratio) as usize).max(1).next_multiple_of(unit)));
        if !self.marks_lines {
            return out.write("", [lines, cols], "");
        }
        for line in 1..=lines {
            out.write("", [1, cols], if line < lines { "[IMG_BREAK]" } else { "[IMG_END]" });
        }
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = rms_norm(&weights.at("ln_pre"), tile.embed(&weights.at("patch_conv"))?, self.vit.epsilon)?;
        let mut x = self.vit.run(weights, x, &|weights, _, x| self.layer(weights, tile, x))?;
        let projector = weights.at("multi_modal_projector");
        if self.merge > 1 || weights.has(MERGER) {
            let normed = rms_norm(&projector.at("norm"), x, self.merger_epsilon)?;
            x = linear(&weights.at(MERGER), unfold(normed, self.merge)?)?;
        }
        named_mlp(&projector, ["linear_1", "linear_2"], self.projector_activation, x)
    }
}

impl Pixtral {
    fn layer(&self, weights: &Scope, tile: &Tile, x: Value) -> Result<Value> {
        let norm = |name, x| rms_norm(&weights.at(name), x, self.vit.epsilon);
        let attention = self.rope.attention(tile, self.vit.heads(&weights.at("attention"))?, None)?;
        let x = x + tile.attention(&weights.at("attention"), &attention, "o_proj", norm("attention_norm", x)?)?;
        Ok(x + tile.gated_mlp(&weights.at("feed_forward"), self.vit.activation, norm("ffn_norm", x)?)?)
    }
}
