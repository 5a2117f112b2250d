//! VisionPsy Nano, which has the encoder of Idefics3 and the tiles of nanoVLM: <https://arxiv.org/abs/2609.31746>

use lanecast_base::Result;
use lanecast_media::image::{Filter, Size};
use lanecast_nn::{Scope, Value};

use super::layout::{cells, floats};
use super::positions::Interpolation;
use super::preprocessor::MAX_MERGE;
use super::vit::Vit;
use super::{Architecture, Configured, Layout, Preprocessor, Tile, VisionCheckpoint, VisionFamily, clip, idefics3};

const OVERVIEW: &str = "<|global_image|>";

pub const VISIONPSY: VisionFamily = VisionFamily {
    defaults: &[("scale_factor", 4.0), ("longest_edge", 2048.0)],
    placeholder: "<|image|>",
    special_tokens: &[OVERVIEW],
    ..VisionFamily::new("visionpsy", &[], read)
};

struct VisionPsy {
    vit: Vit,
    scale_factor: usize,
    tile: usize,
    longest_edge: usize,
    /// The base model does, and Flash does not.
    upscales: bool,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    let keys = &checkpoint.config;
    let scale_factor = keys.count("scale_factor", MAX_MERGE)?;
    let preprocessor = Preprocessor::read(checkpoint, checkpoint.patch_size()?, &[scale_factor])?;
    let tile = preprocessor.tile_size(keys, "image_size")?;
    let model = VisionPsy {
        vit: clip::read_siglip(checkpoint)?,
        scale_factor,
        tile,
        longest_edge: idefics3::longest_edge(keys, tile)?,
        upscales: !keys.or("vision.preproc_no_upscale", false)?,
    };
    if !model.longest_edge.is_multiple_of(tile) {
        return Err(keys.invalid("longest_edge", &format!("a multiple of {tile}")));
    }
    Ok((Box::new(model), preprocessor))
}

impl Architecture for VisionPsy {
    /// The image is stretched to whole tiles. An overview of those comes first, unless there is only one.
    fn layout(&self, out: &mut Layout, size: Size) {
        let long = size[0].max(size[1]);
        let edge =
            if self.upscales { self.longest_edge } else { long.next_multiple_of(self.tile).min(self.longest_edge) };
        let scale = edge as f64 / long as f64;
        let tiles = |side: f64| {
            if side == long as f64 { edge / self.tile } else { (side * scale / self.tile as f64).ceil() as usize }
        };
        let grid = floats(size).map(tiles);
        let source = out.step(grid.map(|tiles| tiles * self.tile));
        if out.images > 1 {
            out.text(&format!("<image: {}>", out.index));
        }
        if grid != [1, 1] {
            let tokens = out.whole([self.tile; 2]);
            out.last().source = source;
            out.last().filter = Filter::Bilinear;
            out.write(OVERVIEW, tokens, "");
        }
        let tokens = out.tiles([self.tile; 2], grid);
        out.last().source = source;
        for cell in cells(grid) {
            out.write(&mark(cell), tokens, "");
        }
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let x = clip::siglip(&self.vit, weights, tile, Interpolation::Antialiased(Filter::Bilinear))?;
        idefics3::connector(weights, self.scale_factor, x)
    }

    fn further_tokens(&self) -> Vec<String> {
        cells([self.longest_edge / self.tile; 2]).map(mark).collect()
    }
}

fn mark([row, col]: Size) -> String {
    format!("<row_{}_col_{}>", row + 1, col + 1)
}
