//! Youtu-VL, which is SigLIP 2 with the RoPE and the windows of Qwen2.5-VL: <https://arxiv.org/abs/2601.19798>

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Normalizer, Scope, Value, linear};

use super::layout::floats;
use super::qwen2_vl::{MAX_WINDOW, QWEN2_VL, Qwen2Vl};
use super::windows::PatchWindows;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily};

pub const YOUTU: VisionFamily = VisionFamily {
    projector_type: "youtuvl",
    model_types: &[],
    read,
    defaults: &[("spatial_merge_size", 2.0), ("shortest_edge", 1.0), ("longest_edge", 64e6), ("resample", 2.0)],
    gguf_tensors: &[("merger.ln_q", "mm.input_norm")],
    ..QWEN2_VL
};

struct Youtu {
    base: Qwen2Vl,
    /// The side of a window in blocks, and the layers that see past it.
    window: usize,
    full_layers: Vec<usize>,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let keys = &checkpoint.vision;
    let (base, preprocessor) = Qwen2Vl::read(checkpoint, Activation::TanhGelu)?;
    let window = (keys.count("window_size", MAX_WINDOW * preprocessor.patch)? / preprocessor.unit()).max(1);
    let model = Youtu { base, window, full_layers: keys.need("vision.wa_layer_indexes")? };
    Ok((Box::new(model), Preprocessor { window: Some(window), ..preprocessor }))
}

impl Architecture for Youtu {
    /// Stretched to whole blocks. A large image shrinks in steps of a fiftieth, until it fits.
    fn layout(&self, out: &mut Layout, size: Size) {
        let unit = out.preprocessor.unit();
        let scaled = |scale: f64| floats(size).map(|side| ((side * scale / unit as f64).ceil() as usize).max(1) * unit);
        let mut scale = 1.0;
        while scale > 0.03 && scaled(scale).iter().product::<usize>() > self.base.pixels[1] {
            scale -= 0.02;
        }
        let tokens = out.whole(scaled(scale));
        out.write("", tokens, "");
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let Qwen2Vl { vit, rope, merge, .. } = self.base;
        let x = linear(&weights.at("patch_embedding"), tile.pixels_in_order(false)?)?;
        let windows = PatchWindows::new(tile, self.window, merge)?;
        let x =
            vit.run_with_rope(weights, tile, rope, &|at| (!self.full_layers.contains(&at)).then_some(&windows), x)?;
        let x = vit.norm.apply(&weights.at("post_layernorm"), x)?;
        self.base.merger(&weights.at("merger"), Normalizer::Rms(1e-6), x)
    }
}
