//! Step3-VL, <https://arxiv.org/abs/2601.09668>, and Step 3.7. Their tower is the Perception Encoder.

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Convolution, Scope, Value, linear};

use super::grid::convolve;
use super::layout::{cells, floats};
use super::positions::Interpolation;
use super::preprocessor::{CLIP, MAX_EDGE, MAX_TILES};
use super::rope::{PairOrder, Rope2d};
use super::vit::Vit;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};

/// How many patches on a side become one token.
const STRIDE: usize = 4;

pub const STEP3: VisionFamily = VisionFamily {
    defaults: &[
        ("patch_size", 14.0),
        ("image_size", 728.0),
        ("layer_norm_eps", 1e-5),
        ("longest_edge", 3024.0),
        ("resample", 2.0),
    ],
    statistics: CLIP,
    tensors: &[
        ("patch_embedding", "conv1"),
        ("position_embedding", "positional_embedding"),
        ("layers", "resblocks"),
        ("layer_norm1", "ln_1"),
        ("layer_norm2", "ln_2"),
        ("self_attn.qkv.weight", "attn.in_proj_weight"),
        ("self_attn.qkv.bias", "attn.in_proj_bias"),
        ("self_attn", "attn"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("lambda_1", "ls_1.gamma"),
        ("lambda_2", "ls_2.gamma"),
    ],
    gguf_tensors: &[("vit_downsampler1", "mm.0"), ("vit_downsampler2", "mm.1"), ("vit_large_projector", "mm.model.fc")],
    placeholder: "<im_patch>",
    special_tokens: &["<im_start>", "<im_end>", "<patch_start>", "<patch_end>", "<patch_newline>"],
    ..VisionFamily::new("step3vl", &["step3p7", "step_robotics"], read)
};

struct Step3 {
    vit: Vit,
    rope: Rope2d,
    /// The sides of the overview and of a crop.
    overview: usize,
    crop: usize,
    longest_edge: usize,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { vision, size, weights, .. } = checkpoint;
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[])?;
    let overview = preprocessor.tile_size(vision, "image_size")?;
    let keys =
        vision.clone().aliased(&[("num_attention_heads", "heads")]).with_defaults(&[("num_attention_heads", 16.0)]);
    let model = Step3 {
        vit: Vit::read_from(&keys, weights, "layers", Activation::QuickGelu)?,
        rope: Rope2d { is_interleaved: true, ..Rope2d::read(checkpoint, PairOrder::ColumnsFirst)? },
        overview,
        // No file has it. The published models have 504 to 728.
        crop: (overview / preprocessor.patch * 9).div_ceil(13) * preprocessor.patch,
        longest_edge: size.count("longest_edge", MAX_EDGE)?,
    };
    Ok((Box::new(model), preprocessor.with_fixed_tiles(overview)))
}

impl Architecture for Step3 {
    /// Square crops of a large or long image, and then an overview.
    fn layout(&self, out: &mut Layout, mut size: Size) {
        let patch = out.preprocessor.patch;
        let tokens = |side: usize| [(side / patch).div_ceil(STRIDE); 2];
        let long = size[0].max(size[1]);
        let short = size[0].min(size[1]);
        let is_thin = short < 32 && long > 4 * short;
        let source = is_thin.then(|| out.squared(size, [0; 3], false)).flatten();
        if is_thin {
            size = [long; 2];
        }
        let scale = (self.longest_edge as f64 / long as f64).min(1.0);
        let size = floats(size).map(|side| ((side * scale) as usize).max(1));

        if let Some(window) = self.window(size) {
            let has_rest = |side: usize| (side % window) as f64 > 0.2 * window as f64;
            let grid = size.map(|side| (side / window + usize::from(has_rest(side))).clamp(1, MAX_TILES));
            let whole = out.step(grid.map(|count| count * window));
            out.last().source = source;
            for cell @ [row, col] in cells(grid) {
                out.whole([self.crop; 2]);
                out.last().source = whole;
                out.last().crop = Some([cell.map(|index| index * window), [window; 2]]);
                out.write("<patch_start>", tokens(self.crop), "<patch_end>");
                out.text(if col + 1 == grid[1] && row + 1 < grid[0] { "<patch_newline>" } else { "" });
            }
        }
        let capped = out.step(size);
        out.last().source = source;
        out.whole([self.overview; 2]);
        out.last().source = capped;
        out.write("<im_start>", tokens(self.overview), "<im_end>");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = self.vit.norm.apply(&weights.at("ln_pre"), clip::embed(weights, tile, Interpolation::Bilinear)?)?;
        let x = self.vit.run_with_rope(weights, tile, self.rope, &|_| None, x)?;
        let x = convolve(&weights.at("vit_downsampler1"), Convolution::HALVING, x)?;
        linear(&weights.at("vit_large_projector"), convolve(&weights.at("vit_downsampler2"), Convolution::HALVING, x)?)
    }
}

impl Step3 {
    /// How many of an image's pixels a crop has on a side, if it is cropped.
    fn window(&self, size: Size) -> Option<usize> {
        let long = size[0].max(size[1]);
        let short = size[0].min(size[1]);
        if long <= self.overview {
            return (2 * long > 3 * short).then_some(short);
        }
        Some(if long > 4 * short { short.min(self.crop) } else { self.crop })
    }
}
