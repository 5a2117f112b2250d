//! Qwen3-VL, <https://arxiv.org/abs/2511.21631>, whose tower Qwen3.5 has too.

use lanecast_base::Result;
use lanecast_io::format::ModelFile;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Scope, Value, concat, layer_norm, named_mlp};

use super::positions::Interpolation;
use super::qwen2_vl::{QWEN2_VL, Qwen2Vl, embed};
use super::vit::pixel_shuffle;
use super::{Architecture, Configured, Layout, Tile, VisionCheckpoint, VisionFamily};
use crate::InputEmbeddings;

const MLP: [&str; 2] = ["linear_fc1", "linear_fc2"];

pub const QWEN3_VL: VisionFamily = VisionFamily {
    projector_type: "qwen3vl_merger",
    model_types: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    read,
    defaults: &[
        ("num_attention_heads", 16.0),
        ("patch_size", 16.0),
        ("spatial_merge_size", 2.0),
        ("shortest_edge", 65_536.0),
        ("longest_edge", 16_777_216.0),
    ],
    statistics: [[0.5; 3]; 2],
    ..QWEN2_VL
};

struct Qwen3Vl {
    base: Qwen2Vl,
    /// The features after these layers are added to the decoder's stream, after its first layers in turn.
    deepstack: Vec<usize>,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let keys = &checkpoint.vision;
    let (base, preprocessor) = Qwen2Vl::read(checkpoint, Activation::TanhGelu)?;
    let flags: Vec<bool> = keys.or("vision.is_deepstack_layers", Vec::new())?;
    let deepstack = keys.or("deepstack_visual_indexes", Vec::from_iter((0..flags.len()).filter(|&at| flags[at])))?;
    for layer in &deepstack {
        base.vit.check_depth(layer.saturating_add(1))?;
    }
    Ok((Box::new(Qwen3Vl { base, deepstack }), preprocessor))
}

impl Architecture for Qwen3Vl {
    fn layout(&self, out: &mut Layout, size: Size) {
        self.base.layout(out, size);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let Qwen2Vl { vit, merge, .. } = self.base;
        let norm = |weights: &Scope, name, x| layer_norm(&weights.at(name), x, vit.epsilon);
        let x = Interpolation::AlignCorners.add(&weights.at("pos_embed"), tile, embed(weights, tile)?)?;
        let states = vit.hidden_states(weights, x, &|weights, _, x| {
            let x = x + self.base.attention(&weights.at("attn"), tile, None, norm(weights, "norm1", x)?)?;
            Ok(x + tile.mlp(&weights.at("mlp"), MLP, vit.activation, norm(weights, "norm2", x)?)?)
        })?;

        let merger = weights.at("merger");
        let x = pixel_shuffle(norm(&merger, "norm", states[vit.layers])?, merge)?;
        let mut features = vec![named_mlp(&merger, MLP, Activation::Gelu, x)?];
        for (index, &layer) in self.deepstack.iter().enumerate() {
            // GGUF numbers these mergers by their layers.
            let merger = weights.at("deepstack_merger_list").index(if weights.is_gguf() { layer } else { index });
            let x = norm(&merger, "norm", pixel_shuffle(states[layer + 1], merge)?)?;
            features.push(named_mlp(&merger, MLP, Activation::Gelu, x)?);
        }
        concat(&features, 2)
    }

    fn input_embeddings(&self, width: usize, decoder: &ModelFile) -> Result<InputEmbeddings> {
        let count = self.deepstack.len();
        Ok(InputEmbeddings {
            layers: (1..=count).collect(),
            ..self.base.input_embeddings(width / (count + 1), decoder)?
        })
    }
}
