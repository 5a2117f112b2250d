//! HunyuanOCR: <https://arxiv.org/abs/2511.19575>

use lanecast_base::Result;
use lanecast_io::format::ModelFile;
use lanecast_media::image::{Filter, Size};
use lanecast_nn::{Activation, Scope, Value, linear, rms_norm};
use lanecast_text::Passage;

use super::layout::{Mosaic, smart_resize};
use super::positions::Interpolation;
use super::preprocessor::{CLIP, MAX_MERGE};
use super::vit::{Vit, unfold};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};
use crate::InputEmbeddings;

const IMAGE: &str = "<｜hy_place▁holder▁no▁102｜>";
const AROUND: [&str; 2] = ["<｜hy_place▁holder▁no▁100｜>", "<｜hy_place▁holder▁no▁101｜>"];

pub const HUNYUAN: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 16.0),
        ("patch_size", 16.0),
        ("spatial_merge_size", 2.0),
        ("layer_norm_eps", 1e-5),
        ("shortest_edge", 262_144.0),
        ("longest_edge", 4_194_304.0),
    ],
    statistics: CLIP,
    tensors: &[
        ("layer_norm1", "input_layernorm"),
        ("layer_norm2", "post_attention_layernorm"),
        ("out_proj", "o_proj"),
        ("fc1", "dense_h_to_4h"),
        ("fc2", "dense_4h_to_h"),
    ],
    gguf_tensors: &[
        ("perceive.before_rms", "mm.pre_norm"),
        ("perceive.proj.#", "mm.#"),
        ("perceive.mlp", "mm.model.fc"),
        ("perceive.after_rms", "mm.post_norm"),
        ("perceive.image_newline", "image_newline"),
        ("perceive.image_begin", "mm.image_begin"),
        ("perceive.image_end", "mm.image_end"),
    ],
    placeholder: IMAGE,
    around: AROUND,
    special_tokens: &[IMAGE, AROUND[0], AROUND[1]],
    ..VisionFamily::new("hunyuanvl", &["hunyuan_vl"], read)
};

struct Hunyuan {
    vit: Vit,
    merge: usize,
    areas: [usize; 2],
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let keys = &checkpoint.vision;
    if keys.get::<String>("interpolate_mode")?.is_some_and(|mode| mode != "bilinear") {
        return Err(keys.unsupported("interpolate_mode"));
    }
    let merge = keys.count("spatial_merge_size", MAX_MERGE)?;
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[merge])?;
    let vit = Vit::read(checkpoint, "layers", Activation::Gelu)?;
    let model = Hunyuan { vit, merge, areas: preprocessor.areas(checkpoint)? };
    // Its processor names another filter, and does not use it.
    Ok((Box::new(model), Preprocessor { filter: Filter::Bicubic, ..preprocessor }))
}

impl Architecture for Hunyuan {
    /// Learned rows begin and end an image, and each of its lines ends in one. The first two have positions as text.
    fn layout(&self, out: &mut Layout, size: Size) {
        let tokens @ [lines, cols] = out.whole(smart_resize(size, out.preprocessor.unit(), 0, self.areas));
        out.passages.extend([Passage::Given(IMAGE), Passage::Rows([lines, cols + 1]), Passage::Given(IMAGE)]);
        let [begin, end, newline] = [0, 1, 2].map(|row| [0, row]);
        let grid = Mosaic { first_tile: 0, tiles: [1, 1], tokens, learned: 3 };
        out.arrangement = Some([vec![begin], grid.lines([0, 0], newline), vec![end]].concat());
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = tile.embed(&weights.at("patch_embedding"))?;
        // GGUF's converter drops the table's first row, which is a class token's.
        let table = weights.table("position_embedding", x.width())?;
        let x = Interpolation::Bilinear.add_from(table, usize::from(!weights.is_gguf()), tile, x)?;
        let x = clip::run(&self.vit, weights, tile, x)?;

        let weights = weights.at("perceive");
        weights.ignore("image_sep");
        let x = unfold(rms_norm(&weights.at("before_rms"), x, self.vit.epsilon)?, self.merge)?;
        let x = linear(&weights.at("proj.2"), self.vit.activation.apply(linear(&weights.at("proj.0"), x)?)?)?;
        let x = linear(&weights.at("mlp"), tile.after_learned(&weights, &["image_newline"], x)?)?;
        let x = tile.after_learned(&weights, &["image_begin", "image_end"], x)?;
        rms_norm(&weights.at("after_rms"), x, self.vit.epsilon)
    }

    /// The decoder has M-RoPE.
    fn input_embeddings(&self, width: usize, _: &ModelFile) -> Result<InputEmbeddings> {
        Ok(InputEmbeddings::with_axes(width))
    }
}
