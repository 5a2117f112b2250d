//! Granite 4 Vision. Q-Formers, <https://arxiv.org/abs/2301.12597>, take features from several layers of the tower to
//! several of the decoder. Its tiles are those of LLaVA-NeXT.

use lanecast_base::{Result, ensure, error, sort};
use lanecast_io::format::{Content, ModelFile};
use lanecast_ir::{Expr, Reducer, dims};
use lanecast_media::image::Size;
use lanecast_nn::{Scope, Value, concat, layer_norm, linear, reduce};

use super::anyres::{AnyRes, NEWLINE};
use super::checkpoint::numbers;
use super::positions::Interpolation;
use super::vit::{Vit, check_feature_strategy, windows};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};
use crate::InputEmbeddings;
use crate::qformer::QFormer;

const QFORMER: QFormer = QFormer { head_width: 64, epsilon: 1e-12 };

pub const GRANITE: VisionFamily = VisionFamily {
    defaults: &[("num_attention_heads", 12.0), ("patch_size", 16.0), ("image_size", 224.0)],
    around: ["", "\n"],
    ..VisionFamily::new("granite4_vision", &["granite4_vision"], read)
};

struct GraniteVision {
    vit: Vit,
    /// In the order of their targets.
    projectors: Vec<Projector>,
    /// A Q-Former makes a square of queries of each square window of patches. These are their sides.
    window: usize,
    queries: usize,
    tile: usize,
    anyres: AnyRes,
}

struct Projector {
    /// What the names of its tensors start with.
    scope: String,
    /// How many layers its features have passed.
    depth: usize,
    /// It asks with this one of each four patches, or else with their mean.
    offset: Option<usize>,
    /// The decoder's layer that its result comes before, if the encoder's file says.
    target: Option<usize>,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    check_feature_strategy(checkpoint, false)?;
    let vit = clip::read_siglip(checkpoint)?;
    let projectors = projectors(checkpoint, &vit)?;
    let side = |name| checkpoint.weights.at(&projectors[0].scope).matrix_sizes(name).map(|[rows, _]| rows.isqrt());
    let window = side("image_positions")?;
    let queries = side("query")?;
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[window])?;
    let tile = preprocessor.tile_size(&checkpoint.vision, "image_size")?;
    let model = GraniteVision { vit, projectors, window, queries, tile, anyres: AnyRes::read(checkpoint, tile)? };
    Ok((Box::new(model), Preprocessor { tokens_per_side: queries, ..preprocessor }))
}

fn projectors(checkpoint: &VisionCheckpoint, vit: &Vit) -> Result<Vec<Projector>> {
    let keys = &checkpoint.config;
    let mut all = Vec::new();
    let mut add = |list: &str, index: usize, depth: usize, offset, target| {
        vit.check_depth(depth)
            .map(|depth| all.push(Projector { scope: format!("{list}.{index}"), depth, offset, target }))
    };
    if keys.is_gguf() {
        let offsets = numbers(keys, "vision.projector.spatial_offsets")?;
        for (index, (layer, offset)) in numbers(keys, "vision_feature_layer")?.into_iter().zip(offsets).enumerate() {
            add("proj_blk", index, (layer + 1.0) as usize, (offset >= 0.0).then_some(offset as usize), None)?;
        }
    } else {
        for (index, &[layer, target]) in numbers(keys, "deepstack_layer_map")?.as_chunks().0.iter().enumerate() {
            add("layerwise_projectors", index, vit.depth(layer), None, Some(target as usize))?;
        }
        let depth = vit.depth(keys.or("spatial_vision_layer", -1.0)?);
        for (index, target) in keys.or("spatial_target_layers", vec![12, 15, 18, 21])?.into_iter().enumerate() {
            add("spatial_projectors", index, depth, Some(index), Some(target))?;
        }
        sort::by_key(&mut all, |projector| projector.target);
    }
    let starts_at_input = all.first().is_some_and(|first| first.target.unwrap_or(0) == 0);
    let is_valid = starts_at_input && all.iter().all(|projector| projector.offset < Some(4));
    ensure!(is_valid, UnsupportedArchitecture, "Granite's projectors must start at layer 0, with offsets up to 3");
    Ok(all)
}

impl Architecture for GraniteVision {
    fn layout(&self, out: &mut Layout, size: Size) {
        // A tile's tokens come window by window, after the newline.
        let window = self.queries;
        let across = self.tile / out.preprocessor.unit();
        let in_windows = |token: usize| {
            let [y, x] = [token / (across * window), token % (across * window)];
            1 + (y / window * across + x / window) * window * window + y % window * window + x % window
        };
        let rows = self.anyres.rows(out, size).into_iter();
        out.arrange(rows.map(|[tile, row]| [tile, row.checked_sub(1).map_or(0, in_windows)]).collect());
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = clip::embed(weights, tile, Interpolation::Nearest)?;
        let states = self.vit.hidden_states(weights, x, &|weights, _, x| clip::layer(&self.vit, weights, tile, x))?;
        let features = self.projectors.iter().map(|projector| {
            let tokens = self.resample(&weights.at(&projector.scope), projector.offset, states[projector.depth])?;
            tile.after_learned(weights, &[NEWLINE], tile.rows(tokens)?)
        });
        concat(&features.collect::<Result<Vec<_>>>()?, 2)
    }

    fn input_embeddings(&self, width: usize, decoder: &ModelFile) -> Result<InputEmbeddings> {
        let target = |index: usize| -> Result<Option<usize>> {
            let Content::Gguf(gguf) = &decoder.content else { return Ok(self.projectors[index].target) };
            let projector_of_layer = gguf.metadata.numbers("granite.deepstack_mapping")?.unwrap_or_default();
            Ok(projector_of_layer.iter().position(|&projector| projector == index as f64))
        };
        let untold =
            || error!(InvalidModel, "{} does not say which of its layers take the encoder's features", decoder.path);
        let layers =
            (1..self.projectors.len()).map(|index| target(index)?.ok_or_else(untold)).collect::<Result<_>>()?;
        Ok(InputEmbeddings { layers, are_scaled: true, ..InputEmbeddings::plain(width / self.projectors.len()) })
    }
}

impl GraniteVision {
    /// In each window, learned queries attend to each other and to the patches. The result is window by window.
    fn resample(&self, weights: &Scope, offset: Option<usize>, x: Value) -> Result<Value> {
        let step = self.window / self.queries;
        let fits = self.window == self.queries * step && (offset.is_none() || step == 2);
        let is_single = !weights.has("qformer.encoder.layer.1.attention.attention.query");
        ensure!(fits && is_single, UnsupportedArchitecture, "a Q-Former must have one layer, and halve its window");
        let width = x.width();
        let windows = windows(layer_norm(&weights.at("norm"), x, 1e-6)?, self.window)?;
        let queries = self.downsample(windows, offset)? + weights.table("query", width)?;
        let patches = windows + weights.table("image_positions", width)?;

        let queries = layer_norm(&weights.at("qformer.layernorm"), queries, QFORMER.epsilon)?;
        linear(&weights.at("out_linear"), QFORMER.layer(&weights.at("qformer.encoder.layer.0"), queries, patches)?)
    }

    /// For each query, the mean of the patches that it covers, or the one at `offset`.
    fn downsample(&self, windows: Value, offset: Option<usize>) -> Result<Value> {
        let step = self.window / self.queries;
        let shape = dims![windows.size(0), self.queries.pow(2), windows.width()];
        let over = dims![if offset.is_some() { 1 } else { step * step }];
        let [side, queries, step] = [self.window, self.queries, step].map(|size| size as i32);
        let [window, query, col, member] = &std::array::from_fn(Expr::index);
        let member = offset.map_or(member.clone(), |offset| (offset as i32).into());
        let patch = (query / queries * step + &member / step) * side + query % queries * step + &member % step;
        reduce(Reducer::Mean, &shape, &over, windows.at([window, &patch, col]))
    }
}
