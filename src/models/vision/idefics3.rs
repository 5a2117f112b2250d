//! Idefics3, <https://arxiv.org/abs/2408.12637>, and SmolVLM, <https://arxiv.org/abs/2504.05299>

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::{Keys, Scope, Value, linear};

use super::layout::cells;
use super::positions::Interpolation;
use super::preprocessor::{MAX_EDGE, MAX_MERGE, MAX_TILES};
use super::vit::{Vit, pixel_shuffle};
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip};

const AROUND: &str = "<fake_token_around_image>";

pub const IDEFICS3: VisionFamily = VisionFamily {
    defaults: &[
        ("num_attention_heads", 16.0),
        ("patch_size", 32.0),
        ("scale_factor", 2.0),
        ("image_size", 364.0),
        ("longest_edge", 1456.0),
        ("resample", 1.0),
    ],
    special_tokens: &[AROUND],
    ..VisionFamily::new("idefics3", &["idefics3", "smolvlm"], read)
};

struct Idefics3 {
    vit: Vit,
    scale_factor: usize,
    tile: usize,
    longest_edge: usize,
    splits: bool,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let VisionCheckpoint { config, vision, processor, size, .. } = checkpoint;
    let scale_factor = config.count("scale_factor", MAX_MERGE)?;
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[scale_factor])?;
    let tile = match processor.has("max_image_size") {
        true => preprocessor.tile_size(&processor.at("max_image_size")?, "longest_edge")?,
        false => preprocessor.tile_size(vision, "image_size")?,
    };
    let longest_edge = longest_edge(size, tile)?;
    let splits = processor.or("do_image_splitting", true)?;
    let model = Idefics3 { vit: clip::read_siglip(checkpoint)?, scale_factor, tile, longest_edge, splits };
    Ok((Box::new(model), preprocessor))
}

impl Architecture for Idefics3 {
    /// Tiles, and then an overview. It resizes up to four times, each from the last.
    fn layout(&self, out: &mut Layout, size: Size) {
        let first = with_longest_edge(size, self.longest_edge, 2);
        out.step(first);
        let whole_tiles = first[0].max(first[1]).next_multiple_of(self.tile);
        let grid = with_longest_edge(first, whole_tiles, 1).map(|side| side.div_ceil(self.tile));
        if self.splits && grid != [1, 1] {
            let tokens = out.tiles([self.tile; 2], grid);
            for [row, col] in cells(grid) {
                let end = if col + 1 == grid[1] { "\n" } else { "" };
                out.write(&format!("{AROUND}<row_{}_col_{}>", row + 1, col + 1), tokens, end);
            }
            out.text("\n");
        }
        let tokens = out.whole([self.tile; 2]);
        out.write(&format!("{AROUND}<global-img>"), tokens, AROUND);
        out.sheets.iter_mut().enumerate().for_each(|(index, sheet)| sheet.source = index.checked_sub(1));
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        connector(weights, self.scale_factor, clip::siglip(&self.vit, weights, tile, Interpolation::Nearest)?)
    }
}

pub fn connector(weights: &Scope, scale_factor: usize, x: Value) -> Result<Value> {
    linear(&weights.at("connector.modality_projection.proj"), pixel_shuffle(x, scale_factor)?)
}

/// Reads what the longer side of an image is stretched to.
pub fn longest_edge(keys: &Keys, tile: usize) -> Result<usize> {
    let edge = keys.count("longest_edge", MAX_EDGE)?;
    if edge < tile || edge.div_ceil(tile).pow(2) > MAX_TILES {
        return Err(keys.invalid("longest_edge", &format!("from one tile of {tile} to {} of them", MAX_TILES.isqrt())));
    }
    Ok(edge)
}

/// The longer side becomes `edge`, and the other its share, up to a multiple of `unit`.
fn with_longest_edge(size: Size, edge: usize, unit: usize) -> Size {
    let ratio = size[1] as f64 / size[0] as f64;
    let other = |length: f64| (length as usize).next_multiple_of(unit).max(1);
    if ratio >= 1.0 { [other(edge as f64 / ratio), edge] } else { [edge, other(edge as f64 * ratio)] }
}
