//! The tiles of LLaVA-NeXT: an image is padded to the canvas that suits it best.
//! <https://llava-vl.github.io/blog/2024-01-30-llava-next/>

use std::cmp::Reverse;

use lanecast_base::Result;
use lanecast_media::image::Size;

use super::checkpoint::numbers;
use super::layout::{Mosaic, TileRow, cells, floats};
use super::preprocessor::most_tiles;
use super::{Layout, VisionCheckpoint};

const KEY: &str = "image_grid_pinpoints";

/// The one learned row that goes before each tile's tokens.
pub const NEWLINE: &str = "image_newline";

pub struct AnyRes {
    tile: usize,
    canvases: Vec<Size>,
}

impl AnyRes {
    pub fn is_used(checkpoint: &VisionCheckpoint) -> bool {
        checkpoint.processor.has(KEY) || checkpoint.config.has(KEY)
    }

    pub fn read(checkpoint: &VisionCheckpoint, tile: usize) -> Result<Self> {
        let keys = if checkpoint.processor.has(KEY) { &checkpoint.processor } else { &checkpoint.config };
        let sides = numbers(keys, KEY)?;
        let most = most_tiles(tile).isqrt();
        if sides.len() < 2 || !sides.iter().all(|&side| (1..=most).any(|tiles| side == (tiles * tile) as f64)) {
            return Err(keys.invalid(KEY, &format!("sizes of 1 to {most} tiles of {tile}")));
        }
        // GGUF has the width first.
        let upright = |&[a, b]: &[f64; 2]| if keys.is_gguf() { [b, a] } else { [a, b] }.map(|side| side as usize);
        Ok(Self { tile, canvases: sides.as_chunks().0.iter().map(upright).collect() })
    }

    /// An overview, and then the lines of tokens across all tiles, without those that show only padding.
    pub fn rows(&self, out: &mut Layout, size: Size) -> Vec<TileRow> {
        let Some([canvas, fitted]) = best_canvas(size, &self.canvases) else { return Vec::new() };
        let tokens = out.whole([self.tile; 2]);
        let overview = Mosaic { first_tile: 0, tiles: [1, 1], tokens, learned: 1 };
        let tiles = Mosaic { first_tile: 1, tiles: canvas.map(|side| side / self.tile), ..overview };
        out.tiles([self.tile; 2], tiles.tiles);
        out.last().size = fitted;
        cells(tokens).map(|cell| overview.at(cell)).chain(tiles.lines(margins(size, tiles.size()), [0, 0])).collect()
    }
}

/// The canvas that keeps the most pixels, and of equals the smallest. With the image's size on it.
fn best_canvas(size: Size, canvases: &[Size]) -> Option<[Size; 2]> {
    let sides @ [height, width] = floats(size);
    let scales = |canvas: Size| [canvas[0] as f64 / height, canvas[1] as f64 / width];
    let rank = |&canvas: &Size| {
        let scale = scales(canvas)[0].min(scales(canvas)[1]);
        let kept = sides.map(|side| (side * scale) as usize).iter().product::<usize>().min(size[0] * size[1]);
        (Reverse(kept), canvas[0] * canvas[1] - kept)
    };
    let canvas = canvases.iter().copied().min_by_key(rank)?;
    let [down, across] = scales(canvas);
    let short = usize::from(across >= down);
    let mut fitted = canvas;
    fitted[short] = ((sides[short] * down.min(across)).ceil() as usize).min(canvas[short]);
    Some([canvas, fitted])
}

/// How many rows and columns at each edge of a `grid` of tokens show only the canvas.
fn margins(size: Size, grid: Size) -> Size {
    let [sides, cells] = [size, grid].map(floats);
    let short = usize::from(sides[1] / sides[0] <= cells[1] / cells[0]);
    let shown = sides[short] * (cells[1 - short] / sides[1 - short]);
    let mut margins = [0, 0];
    margins[short] = grid[short].saturating_sub(((shown * 1e7).round() / 1e7) as usize) / 2;
    margins
}
