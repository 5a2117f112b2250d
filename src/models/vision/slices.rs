//! The slices of MiniCPM-V, which each keep an image's shape: <https://arxiv.org/abs/2408.01800>

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_nn::Keys;

use super::layout::{cells, floats, nearest};
use super::preprocessor::most_tiles;
use super::{Layout, Preprocessor};

const SLICE: [&str; 2] = ["<slice>", "</slice>"];

pub struct Slices {
    /// A slice has about as many pixels as a square of this.
    resolution: usize,
    most_slices: usize,
    pub numbers_images: bool,
    /// Each slice is marked as an image, and all of them together as a slice.
    pub is_nested: bool,
    /// Of each, if that does not follow from its size.
    pub tokens: Option<usize>,
}

impl Slices {
    pub fn read(processor: &Keys, preprocessor: &Preprocessor) -> Result<Self> {
        let resolution = processor.count("scale_resolution", preprocessor.longest_side())?;
        let most_slices = match processor.or("slice_mode", true)? {
            true => processor.count("max_slice_nums", most_tiles(resolution.max(preprocessor.unit())))?,
            false => 1,
        };
        let numbers_images = processor.or("use_image_id", true)?;
        Ok(Self { resolution, most_slices, numbers_images, is_nested: false, tokens: None })
    }

    /// An overview, and then slices.
    pub fn layout(&self, out: &mut Layout, size: Size) {
        let cut = |out: &mut Layout, grid| {
            let tokens = out.tiles(self.slice_size(size, grid, out.preprocessor.unit()), grid);
            self.tokens.map_or(tokens, |count| [1, count])
        };
        if self.numbers_images {
            out.text(&format!("<image_id>{}</image_id>", out.index));
        }
        let tokens = cut(out, [1, 1]);
        out.write("<image>", tokens, "</image>");
        let Some(grid) = self.slices(size) else { return };
        let tokens = cut(out, grid);
        let [all, each] = if self.is_nested { [SLICE, ["<image>", "</image>"]] } else { [["", ""], SLICE] };
        out.text(all[0]);
        for [row, col] in cells(grid) {
            out.text(if row > 0 && col == 0 { "\n" } else { "" });
            out.write(each[0], tokens, each[1]);
        }
        out.text(all[1]);
    }

    /// The grid, unless the image is no larger than one slice.
    fn slices(&self, size: Size) -> Option<Size> {
        let [height, width] = floats(size);
        let wanted = ((height * width / (self.resolution as f64).powi(2)).ceil() as usize).min(self.most_slices);
        let mut best = [1, 1];
        let mut least_error = f64::INFINITY;
        for count in (wanted.max(3) - 1)..=(wanted + 1).min(self.most_slices) {
            for rows in (1..=count).filter(|&rows| count.is_multiple_of(rows)) {
                let error = ((width / height).ln() - ((count / rows) as f64 / rows as f64).ln()).abs();
                if error < least_error || error == least_error && rows > best[0] {
                    best = [rows, count / rows];
                    least_error = error;
                }
            }
        }
        (wanted > 1).then_some(best)
    }

    fn slice_size(&self, size: Size, grid: Size, unit: usize) -> Size {
        let [height, width] = [0, 1].map(|axis| (nearest(size[axis] as f64, grid[axis]) / grid[axis]).max(1) as f64);
        let scaled = (self.resolution as f64 / (width / height).sqrt()).trunc();
        [scaled, (scaled * (width / height)).trunc()].map(|side| nearest(side, unit).max(unit))
    }
}
