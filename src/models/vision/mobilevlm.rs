//! MobileVLM, <https://arxiv.org/abs/2312.16886>, and its second version, <https://arxiv.org/abs/2402.03766>. They are
//! LLaVA with a lightweight downsample projector (LDP), which leaves a quarter of the tokens.

use lanecast_base::Result;
use lanecast_ir::Math;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Convolution, Scope, Value, layer_norm, linear, map, named_mlp};

use super::grid::{convolve, pool};
use super::llava::{LLAVA, Tower};
use super::{Architecture, Configured, Layout, Tile, VisionCheckpoint, VisionFamily};

const SAME: Convolution = Convolution { padding: 1, ..Convolution::PLAIN };

pub const LDP: VisionFamily = VisionFamily { projector_type: "ldp", model_types: &[], read, ..LLAVA };
pub const LDP_V2: VisionFamily = VisionFamily { projector_type: "ldpv2", ..LDP };

struct MobileVlm {
    tower: Tower,
    is_second: bool,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let (tower, preprocessor) = Tower::read(checkpoint)?;
    let preprocessor = preprocessor.with_fixed_tiles(tower.image_size);
    let is_second = checkpoint.family.projector_type == LDP_V2.projector_type;
    Ok((Box::new(MobileVlm { tower, is_second }), preprocessor))
}

impl Architecture for MobileVlm {
    fn layout(&self, out: &mut Layout, size: Size) {
        let source = out.squared(size, out.preprocessor.mean_colour, true);
        let patches = out.whole([self.tower.image_size; 2]);
        out.last().source = source;
        out.write("", patches.map(|count| if self.is_second { count / 2 } else { count.div_ceil(2) }), "");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = self.tower.features(weights, tile)?;
        let weights = weights.at("mm.model");
        if self.is_second {
            let x = pool(named_mlp(&weights.at("mlp"), ["0", "2"], Activation::Gelu, x)?, 2)?;
            return Ok(x + convolve(&weights.at("peg.0"), SAME, x)?);
        }
        let x = named_mlp(&weights.at("mlp"), ["1", "3"], Activation::Gelu, x)?;
        let x = x + block(&weights.at("mb_block.1.block"), SAME, x)?;
        block(&weights.at("mb_block.2.block"), Convolution::HALVING, x)
    }
}

/// That of MobileNetV3, with LayerNorms: a depthwise convolution, squeeze and excitation, and a pointwise one.
fn block(weights: &Scope, convolution: Convolution, x: Value) -> Result<Value> {
    let hard_sigmoid = |x: Value| (x.expr() / 6.0 + 0.5).limited(0.0, 1.0);
    let x = layer_norm(&weights.at("0.1"), convolve(&weights.at("0.0"), convolution, x)?, 1e-5)?;
    let x = map(hard_sigmoid(x) * x)?;
    let gate = named_mlp(&weights.at("1"), ["fc1", "fc2"], Activation::Relu, x.mean(1)?)?;
    layer_norm(&weights.at("2.1"), linear(&weights.at("2.0"), x * hard_sigmoid(gate))?, 1e-5)
}
