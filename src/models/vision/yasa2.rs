//! Reka Edge, whose tower is ConvNeXt V2: <https://arxiv.org/abs/2301.00808>

use lanecast_base::Result;
use lanecast_ir::{Math, Reducer};
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Convolution, Scope, Value, layer_norm, linear, map, named_mlp};

use super::grid::{convolve, pool, side};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily};

/// The most tokens on a side.
const SIDE: usize = 8;

pub const YASA2: VisionFamily = VisionFamily {
    placeholder: "<REKA_IMG_TOKEN>",
    special_tokens: &["<image>", "</image>"],
    ..VisionFamily::new("yasa2", &[], read)
};

struct Yasa2 {
    epsilon: f32,
    image_size: usize,
    /// How many of the last stage's cells on a side become one token.
    pooling: usize,
    tokens: usize,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[])?;
    let image_size = preprocessor.tile_size(&checkpoint.vision, "image_size")?;
    let halvings = checkpoint.weights.list("stage").into_iter().filter(|stage| stage.has("down.conv"));
    let cells = halvings.fold(image_size / preprocessor.patch, |cells, _| cells / 2);
    let pooling = (cells / SIDE).max(1);
    let model = Yasa2 { epsilon: checkpoint.epsilon()?, image_size, pooling, tokens: cells / pooling };
    Ok((Box::new(model), preprocessor.with_fixed_tiles(image_size)))
}

impl Architecture for Yasa2 {
    fn layout(&self, out: &mut Layout, _: Size) {
        out.whole([self.image_size; 2]);
        out.write("<image>", [self.tokens; 2], "</image>");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let mut x = layer_norm(&weights.at("patch_ln"), tile.embed(&weights.at("patch_embedding"))?, self.epsilon)?;
        for stage in weights.list("stage") {
            if stage.has("down.conv") {
                let normed = layer_norm(&stage.at("down.ln"), x, self.epsilon)?;
                x = convolve(&stage.at("down.conv"), Convolution { stride: 2, ..Convolution::PLAIN }, normed)?;
            }
            for block in stage.list("blk") {
                x = x + self.block(&block, x)?;
            }
        }
        if let Some(positions) = weights.optional("vision_pos_embed", &[side(x).pow(2), x.width()])? {
            x = x + positions;
        }
        named_mlp(&weights.at("mm"), ["0", "2"], Activation::Gelu, pool(x, self.pooling)?)
    }
}

impl Yasa2 {
    fn block(&self, weights: &Scope, x: Value) -> Result<Value> {
        let x = convolve(&weights.at("dw"), Convolution { padding: 3, ..Convolution::PLAIN }, x)?;
        let x = Activation::Gelu.apply(linear(&weights.at("pw1"), layer_norm(&weights.at("ln"), x, self.epsilon)?)?)?;
        // Global response normalization: a channel grows by how strong it is beside the others.
        let strength = map(x.over(&[1], Reducer::Sum, Math::squared)?.sqrt())?;
        let [weight, bias] = ["grn.weight", "grn.bias"].map(|name| weights.constant(name, &[x.width()]));
        let factor = map(strength.expr() / (strength.mean(2)?.expr() + 1e-6) * weight? + 1.0)?;
        linear(&weights.at("pw2"), map(x.expr() * factor + bias?)?)
    }
}
