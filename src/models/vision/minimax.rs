//! MiniMax M3, whose tower is CLIP with RoPE on three axes, at an image's own size.

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Angles, Attention, Scope, Value, linear, named_mlp};

use super::layout::smart_resize;
use super::preprocessor::CLIP;
use super::qwen2_vl::{Qwen2Vl, embed};
use super::rope::{PairOrder, join_halves};
use super::vit::{Vit, pixel_shuffle, split_heads};
use super::{Architecture, Configured, Layout, Tile, VisionCheckpoint, VisionFamily};

const MLP: [&str; 2] = ["linear_1", "linear_2"];
const AROUND: [&str; 2] = ["]<]start of image[>[", "]<]end of image[>["];

pub const MINIMAX_M3: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 16.0),
        ("patch_size", 14.0),
        ("spatial_merge_size", 2.0),
        ("layer_norm_eps", 1e-5),
        ("shortest_edge", 3136.0),
        ("longest_edge", 451_584.0),
    ],
    statistics: CLIP,
    tensors: &[("patch_embed.proj", "patch_embedding")],
    gguf_tensors: &[("patch_merge_mlp.linear_1", "mm.merger.fc1"), ("patch_merge_mlp.linear_2", "mm.merger.fc2")],
    placeholder: "]<]image[>[",
    special_tokens: &AROUND,
    ..VisionFamily::new("minimax_m3", &["minimax_m3_vl"], read)
};

struct MiniMax(Qwen2Vl);

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let (base, preprocessor) =
        Qwen2Vl::around(checkpoint, Vit::read(checkpoint, "layers", Activation::Gelu)?, PairOrder::Thirds)?;
    Ok((Box::new(MiniMax(base)), preprocessor))
}

impl Architecture for MiniMax {
    fn layout(&self, out: &mut Layout, size: Size) {
        let tokens = out.whole(smart_resize(size, out.preprocessor.unit(), 0, self.0.pixels));
        out.write(AROUND[0], tokens, AROUND[1]);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = self.0.vit.norm.apply(&weights.at("pre_layrnorm"), embed(weights, tile)?)?;
        let x = self.0.vit.run(weights, x, &|weights, _, x| {
            self.0.vit.layer(weights, tile, x, &|weights, x| self.attention(weights, tile, x))
        })?;
        let x = named_mlp(&weights.at("multi_modal_projector"), MLP, Activation::Gelu, x)?;
        named_mlp(&weights.at("patch_merge_mlp"), MLP, Activation::Gelu, pixel_shuffle(x, self.0.merge)?)
    }
}

impl MiniMax {
    fn attention(&self, weights: &Scope, tile: &Tile, x: Value) -> Result<Value> {
        let heads = self.0.vit.heads(weights)?;
        let [cos, sin] = self.0.rope.tables(tile, heads)?;
        // GGUF's converter sorts the rows by axis.
        let pairs = self.0.rope.pairs_per_axis(heads.width);
        let rotate = |x| Angles::new(cos, sin).rotate(if weights.is_gguf() { join_halves(x, 3, pairs)? } else { x });
        let [q, k, v] = split_heads(heads, tile.qkv(weights, heads, x)?)?;
        linear(&weights.at("out_proj"), Attention::new(heads).attend(rotate(q)?, [rotate(k)?, v])?.join_heads()?)
    }
}
