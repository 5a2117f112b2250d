//! MiniCPM-V up to 4.5, and MiniCPM-o. Learned queries attend to a slice's patches: <https://arxiv.org/abs/2408.01800>

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Expr, Math, dims};
use lanecast_media::image::Size;
use lanecast_nn::{Attention, Heads, Scope, Value, layer_norm, linear, numbers, tabulate};

use super::positions::Interpolation;
use super::slices::Slices;
use super::vit::Vit;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};

const HEAD_WIDTH: usize = 128;

pub const RESAMPLER: VisionFamily = VisionFamily {
    defaults: &[("max_slice_nums", 9.0)],
    placeholder: "(<image>./</image>)",
    around: ["", "\n"],
    row_token: Some("<unk>"),
    special_tokens: &["<image>", "</image>", "<slice>", "</slice>"],
    ..VisionFamily::new("resampler", &[], read)
};

struct Resampler {
    vit: Vit,
    slices: Slices,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[])?;
    let [queries, _] = checkpoint.weights.matrix_sizes("resampler.query")?;
    // llama.cpp calls MiniCPM-V 2.5 so.
    let is_old = checkpoint.config.or("minicpmv_version", 2usize)? == 2;
    let mut slices = Slices::read(&checkpoint.processor, &preprocessor)?;
    slices.tokens = Some(queries);
    slices.is_nested = is_old;
    slices.numbers_images = !is_old;
    Ok((Box::new(Resampler { vit: clip::read_siglip(checkpoint)?, slices }), preprocessor))
}

impl Architecture for Resampler {
    fn layout(&self, out: &mut Layout, size: Size) {
        self.slices.layout(out, size);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = clip::siglip(&self.vit, weights, tile, Interpolation::Nearest)?;
        let weights = weights.at("resampler");
        weights.ignore("pos_embed_k");
        let norm = |name, x| layer_norm(&weights.at(name), x, 1e-6);
        let values = norm("ln_kv", linear(&weights.at("kv"), x)?)?;
        let width = values.width();
        let learned = weights.table("query", width)?;
        let queries = norm("ln_q", tabulate(DType::F32, &dims![&tile.batch, learned.size(0), width], learned.expr())?)?;

        let heads = Heads::dividing(width, width / HEAD_WIDTH)?;
        let project = |name, x| linear(&weights.at("attn").at(name), x)?.split_heads(heads.queries);
        let memory = [project("k", values + sinusoids(tile, width)?)?, project("v", values)?];
        let attended = Attention::new(heads).attend(project("q", queries)?, memory)?.join_heads()?;
        linear(&weights.at("proj"), norm("ln_post", linear(&weights.at("attn.out"), attended)?)?)
    }
}

/// Its quarters are the sines and the cosines of a patch's column, and those of its row.
fn sinusoids(tile: &Tile, width: usize) -> Result<Expr> {
    ensure!(width.is_multiple_of(HEAD_WIDTH), InvalidModel, "a resampler of {width} has no whole heads");
    let quarter = width / 4;
    let frequencies = (0..quarter).map(|step| (1e4f64.powf(-(step as f64) / quarter as f64) as f32).into());
    let frequencies = numbers(DType::F32, &[quarter], frequencies.collect())?;
    let places = tile.input("places", DType::F32, &dims![&tile.patches, 2], |patches| {
        patches.order.iter().flat_map(|&[row, col]| [col as f32, row as f32]).collect()
    })?;
    let part = Expr::index(2) / quarter as i32;
    let angle = places.at([Expr::index(1), &part / 2]) * frequencies.at([Expr::index(2) % quarter as i32]);
    Ok((part % 2).select(angle.cos(), angle.sin()))
}
