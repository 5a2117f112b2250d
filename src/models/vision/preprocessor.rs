//! What all image processors have in common, and the limits that keep an image from becoming an enormous grid.

use lanecast_base::{Result, ensure};
use lanecast_media::image::Filter;
use lanecast_nn::Keys;

use super::checkpoint::VisionCheckpoint;

/// Of a square that is one tile, or that an image is first resized to.
pub const MAX_EDGE: usize = 4096;
pub const MAX_TILES: usize = 256;
pub const MAX_MERGE: usize = 64;

/// In one tile. An image that its processor would give more is made smaller.
const MAX_PATCHES: usize = 1 << 14;

/// Of the largest square that all the tiles of an image may fill.
const MAX_CANVAS: usize = 2 * MAX_EDGE;

/// Means and standard deviations.
pub const CLIP: [[f64; 3]; 2] = [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]];
pub const UNNORMALIZED: [[f64; 3]; 2] = [[0.0; 3], [1.0; 3]];

/// A *block* is the square of patches that the projector merges, mostly into one token.
pub struct Preprocessor {
    pub filter: Filter,
    /// For each colour, what the encoder takes for each of its bytes.
    pub levels: [Vec<f32>; 3],
    /// What some processors pad with.
    pub mean_colour: [u8; 3],
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// How many patches each merge joins on a side, the last merge first.
    pub merges: Vec<usize>,
    /// Of a block.
    pub tokens_per_side: usize,
    /// The side in blocks of the windows that attention keeps to.
    pub window: Option<usize>,
    /// A plan for so many serves most tiles.
    pub usual_blocks: usize,
    /// Its tiles are squares of a few sizes, and each has a graph that knows that size.
    pub has_fixed_tiles: bool,
}

impl Preprocessor {
    pub fn read(checkpoint: &VisionCheckpoint, patch: usize, merges: &[usize]) -> Result<Self> {
        let keys = &checkpoint.processor;
        keys.refuse("do_resize", false)?;
        let filter = match keys.or::<usize>("resample", 3)? {
            1 => Filter::Lanczos,
            2 => Filter::Bilinear,
            3 => Filter::Bicubic,
            _ => return Err(keys.unsupported("resample")),
        };
        let [mean, deviation] = statistics(keys, checkpoint.family.statistics)?;
        let levels = [0, 1, 2].map(|colour| {
            (0..256).map(|byte| ((f64::from(byte) / 255.0 - mean[colour]) / deviation[colour]) as f32).collect()
        });
        let own = Self {
            filter,
            levels,
            mean_colour: mean.map(|mean| (mean * 255.0) as u8),
            patch,
            merges: merges.into(),
            tokens_per_side: 1,
            window: None,
            usual_blocks: 64,
            has_fixed_tiles: false,
        };
        let merge = own.merge();
        ensure!(
            (1..=MAX_MERGE).contains(&merge),
            InvalidModel,
            "the vision encoder cannot merge {merge} by {merge} patches"
        );
        ensure!(own.most_blocks() > 0, InvalidModel, "the vision encoder has blocks of {} pixels", own.unit());
        Ok(own)
    }

    /// For a model whose tiles are mostly squares of this `side`, and never of another shape.
    pub fn with_fixed_tiles(self, side: usize) -> Self {
        Self { usual_blocks: (side / self.unit()).max(1).pow(2), has_fixed_tiles: true, ..self }
    }

    /// The side of a block, in patches.
    pub fn merge(&self) -> usize {
        self.merges.iter().product()
    }

    /// The side of a block, in pixels.
    pub fn unit(&self) -> usize {
        self.patch * self.merge()
    }

    /// In one tile. Gemma 4's large patches would be gigabytes with a limit on their number alone.
    pub fn most_blocks(&self) -> usize {
        (MAX_PATCHES / self.merge().pow(2)).min((MAX_EDGE / self.unit()).pow(2))
    }

    /// Of a square tile, in pixels.
    pub fn longest_side(&self) -> usize {
        self.most_blocks().isqrt() * self.unit()
    }

    /// Reads the least and the most pixels of an image that keeps its shape.
    pub fn areas(&self, checkpoint: &VisionCheckpoint) -> Result<[usize; 2]> {
        self.areas_of_frames(checkpoint, 1)
    }

    /// As `areas`, for a processor that counts each pixel in several `frames`.
    pub fn areas_of_frames(&self, checkpoint: &VisionCheckpoint, frames: usize) -> Result<[usize; 2]> {
        let VisionCheckpoint { processor, size, .. } = checkpoint;
        // Newer processors keep these areas under the names of edges.
        let area =
            |key, edge, most| if processor.has(key) { processor.count(key, most) } else { size.count(edge, most) };
        let most = area("max_pixels", "longest_edge", 1 << 30)?;
        let least = area("min_pixels", "shortest_edge", most)?;
        Ok([least, most].map(|pixels| pixels.div_ceil(frames).min(self.most_blocks() * self.unit().pow(2))))
    }

    /// Reads the side of a square tile.
    pub fn tile_size(&self, keys: &Keys, key: &str) -> Result<usize> {
        let side = keys.count(key, self.longest_side())?;
        if !side.is_multiple_of(self.unit()) {
            return Err(keys.invalid(key, &format!("a multiple of {}", self.unit())));
        }
        Ok(side)
    }
}

/// How many tiles with this side an image may have.
pub fn most_tiles(side: usize) -> usize {
    (MAX_CANVAS / side).pow(2).min(MAX_TILES)
}

/// Reads two counts, of which the first is at most the second, and that at most `limit`.
pub fn range(keys: &Keys, [least, most]: [&str; 2], limit: usize) -> Result<[usize; 2]> {
    let most = keys.count(most, limit)?;
    Ok([keys.count(least, most)?, most])
}

pub fn statistics(keys: &Keys, usual: [[f64; 3]; 2]) -> Result<[[f64; 3]; 2]> {
    if !keys.or("do_normalize", true)? {
        return Ok(UNNORMALIZED);
    }
    if !keys.has("image_mean") {
        return Ok(usual);
    }
    let read = |key: &str, least: f64| {
        let numbers = <[f64; 3]>::try_from(keys.need::<Vec<f64>>(key)?).ok();
        let in_range = numbers.filter(|all| all.iter().all(|number| (least..1e6).contains(number)));
        in_range.ok_or_else(|| keys.invalid(key, "three numbers"))
    };
    Ok([read("image_mean", f64::MIN)?, read("image_std", 1e-6)?])
}
