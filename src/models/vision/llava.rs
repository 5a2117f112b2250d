//! LLaVA 1.5, <https://arxiv.org/abs/2310.03744>, and LLaVA-NeXT, which adds tiles.

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Scope, Value, concat, named_mlp};

use super::anyres::{AnyRes, NEWLINE};
use super::layout::floats;
use super::positions::Interpolation;
use super::preprocessor::{CLIP, MAX_EDGE};
use super::vit::Vit;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};

pub const LLAVA: VisionFamily = VisionFamily {
    defaults: &[("num_attention_heads", 12.0), ("patch_size", 32.0), ("image_size", 224.0), ("layer_norm_eps", 1e-5)],
    statistics: CLIP,
    around: ["", "\n"],
    ..VisionFamily::new("mlp", &["llava", "llava_next"], read)
};

/// What those with other projectors have too.
pub struct Tower {
    vit: Vit,
    /// It is CLIP's, and not SigLIP's.
    has_class: bool,
    /// Its features are those after so many layers, side by side.
    depths: Vec<usize>,
    pub image_size: usize,
}

struct Llava {
    tower: Tower,
    projector_activation: Activation,
    anyres: Option<AnyRes>,
    shortest_edge: usize,
    is_padded: bool,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { processor, size, .. } = checkpoint;
    let (tower, preprocessor) = Tower::read(checkpoint)?;
    let side = tower.image_size;
    let model = Llava {
        tower,
        projector_activation: checkpoint.projector_activation()?,
        anyres: AnyRes::is_used(checkpoint).then(|| AnyRes::read(checkpoint, side)).transpose()?,
        shortest_edge: if size.has("shortest_edge") { size.count("shortest_edge", MAX_EDGE)? } else { side },
        is_padded: processor.or("do_pad", false)?,
    };
    Ok((Box::new(model), preprocessor))
}

impl Architecture for Llava {
    /// Without tiles, it is the central square.
    fn layout(&self, out: &mut Layout, size: Size) {
        if let Some(anyres) = &self.anyres {
            let rows = anyres.rows(out, size);
            return out.arrange(rows);
        }
        let source = self.is_padded.then(|| out.squared(size, out.preprocessor.mean_colour, true)).flatten();
        let size = if self.is_padded { [1, 1] } else { size };
        let tokens = out.whole([self.tower.image_size; 2]);
        let shorter = size[0].min(size[1]) as f64;
        out.last().size = floats(size).map(|side| (self.shortest_edge as f64 * side / shorter) as usize);
        out.last().source = source;
        out.write("", tokens, "");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = self.tower.features(weights, tile)?;
        let x =
            named_mlp(&weights.at("multi_modal_projector"), ["linear_1", "linear_2"], self.projector_activation, x)?;
        if self.anyres.is_some() { tile.after_learned(weights, &[NEWLINE], x) } else { Ok(x) }
    }
}

impl Tower {
    pub fn read(checkpoint: &VisionCheckpoint) -> Result<(Self, Preprocessor)> {
        let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[])?;
        let has_class = checkpoint.weights.has("class_embedding");
        let usual_activation = if has_class { Activation::QuickGelu } else { Activation::TanhGelu };
        let mut vit = Vit::read(checkpoint, "layers", usual_activation)?;
        let depths = vit.feature_depths(checkpoint, -2.0, has_class)?;
        vit.layers = depths.iter().copied().max().unwrap_or(0);
        // SigLIP's 384 pixels are no whole number of patches, and the rest is dropped.
        let image_size = checkpoint.vision.count("image_size", preprocessor.longest_side())?;
        if image_size < preprocessor.patch {
            return Err(checkpoint.vision.invalid("image_size", "at least one patch"));
        }
        Ok((Self { vit, has_class, depths, image_size }, preprocessor))
    }

    pub fn features(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = match self.has_class {
            true => clip::embed_with_class(&self.vit, weights, tile)?,
            false => clip::embed(weights, tile, Interpolation::Nearest)?,
        };
        let states = self.vit.hidden_states(weights, x, &|weights, _, x| clip::layer(&self.vit, weights, tile, x))?;
        let patches =
            self.depths.iter().map(|&depth| states[depth].slice(1, usize::from(self.has_class), &tile.patches));
        concat(&patches.collect::<Result<Vec<_>>>()?, 2)
    }
}
