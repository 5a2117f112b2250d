//! Phi-4-reasoning-vision, which is SigLIP 2 at an image's own size, with the projector of LLaVA.

use lanecast_base::Result;
use lanecast_media::image::{Filter, Size};
use lanecast_nn::{Activation, Scope, Value, named_mlp};

use super::layout::smart_resize;
use super::positions::Interpolation;
use super::vit::Vit;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};

pub const PHI4: VisionFamily = VisionFamily { defaults: &[("resample", 2.0)], ..VisionFamily::new("phi4", &[], read) };

struct Phi4 {
    vit: Vit,
    areas: [usize; 2],
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[])?;
    Ok((Box::new(Phi4 { vit: clip::read_siglip(checkpoint)?, areas: preprocessor.areas(checkpoint)? }), preprocessor))
}

impl Architecture for Phi4 {
    fn layout(&self, out: &mut Layout, size: Size) {
        let unit = out.preprocessor.unit();
        let tokens = out.whole(smart_resize(size, unit, unit, self.areas));
        out.write("", tokens, "");
    }

    /// An mmproj has only the layers that run.
    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = clip::embed(weights, tile, Interpolation::Antialiased(Filter::Bilinear))?;
        named_mlp(&weights.at("mm"), ["0", "2"], Activation::Gelu, clip::run(&self.vit, weights, tile, x)?)
    }
}
