//! How an image is resized and cut into tiles, and which tokens take its place in the prompt.
//!
//! Families work out sizes in f64 and in Python's order, since a rounding can add a row of tiles.

use lanecast_media::image::{Filter, Frame, Size};
use lanecast_text::Passage;

use super::Preprocessor;
use super::preprocessor::MAX_EDGE;

/// Which of an image's tiles, and which of the rows that the encoder gives for it.
pub type TileRow = [usize; 2];

pub struct Layout<'a> {
    pub(super) preprocessor: &'a Preprocessor,
    /// How many images come before this one in the prompt, and how many that has.
    pub(super) index: usize,
    pub(super) images: usize,
    pub(super) sheets: Vec<Sheet>,
    /// Each run of rows takes the next of the image's embeddings.
    pub passages: Vec<Passage>,
    /// Where each of those comes from, unless they are all the rows of all tiles in their order.
    pub(super) arrangement: Option<Vec<TileRow>>,
}

/// A resized copy of an image, to be cut into equal tiles.
pub(super) struct Sheet {
    /// The earlier sheet that it is made from, in place of the image.
    pub source: Option<usize>,
    /// The corner and the size of what it shows of that, if not all.
    pub crop: Option<[Size; 2]>,
    pub size: Size,
    pub filter: Filter,
    pub frame: Frame,
    /// Empty for a sheet that only leads to others.
    pub grid: Size,
}

/// The tokens of a sheet's tiles, as one grid.
pub(super) struct Mosaic {
    /// How many tiles come before them.
    pub first_tile: usize,
    pub tiles: Size,
    /// The tokens of each, which follow so many `learned` rows.
    pub tokens: Size,
    pub learned: usize,
}

impl<'a> Layout<'a> {
    pub(super) fn new(preprocessor: &'a Preprocessor, index: usize, images: usize) -> Self {
        Self { preprocessor, index, images, sheets: Vec::new(), passages: Vec::new(), arrangement: None }
    }

    /// Adds a sheet with a `grid` of tiles of this `size`, and returns the rows and columns of each one's tokens.
    pub(super) fn tiles(&mut self, size: Size, grid: Size) -> Size {
        let unit = self.preprocessor.unit();
        let most = self.preprocessor.most_blocks();
        let wanted = size.map(|side| side / unit);
        let mut blocks = wanted.map(|count| count.max(1));
        let long = usize::from(blocks[1] > blocks[0]);
        blocks[1 - long] = blocks[1 - long].min(most);
        blocks[long] = blocks[long].min(most / blocks[1 - long]);
        let tile = if blocks == wanted { size } else { blocks.map(|count| count * unit) };
        self.step([tile[0] * grid[0], tile[1] * grid[1]]);
        self.last().grid = grid;
        blocks.map(|count| count * self.preprocessor.tokens_per_side)
    }

    /// As `tiles`, for the whole image as one.
    pub(super) fn whole(&mut self, size: Size) -> Size {
        self.tiles(size, [1, 1])
    }

    /// Adds a sheet with no tiles, and returns it as the `source` of others.
    pub(super) fn step(&mut self, size: Size) -> Option<usize> {
        let filter = self.preprocessor.filter;
        self.sheets.push(Sheet { source: None, crop: None, size, filter, frame: Frame::new(size), grid: [0, 0] });
        Some(self.sheets.len() - 1)
    }

    /// As `step`, for an image of `size` that is padded to a square. A thin one could be a gigabyte so, and shrinks.
    pub(super) fn squared(&mut self, size: Size, fill: [u8; 3], is_centred: bool) -> Option<usize> {
        let side = size[0].max(size[1]).min(MAX_EDGE);
        let sheet = self.step(fitted(size, side));
        self.last().frame = Frame { size: [side; 2], fill, is_centred };
        sheet
    }

    /// Adds a square tile, with all of an image of `size` at its centre.
    pub(super) fn letterbox(&mut self, size: Size, side: usize, fill: [u8; 3]) -> Size {
        let tokens = self.whole([side; 2]);
        self.last().size = fitted(size, side);
        self.last().frame.fill = fill;
        tokens
    }

    /// The sheet that was added last.
    pub(super) fn last(&mut self) -> &mut Sheet {
        let index = self.sheets.len() - 1;
        &mut self.sheets[index]
    }

    pub(super) fn text(&mut self, text: &str) {
        self.passages.push(Passage::Text(text.into()));
    }

    /// So many rows and columns of the image's tokens, between two texts.
    pub(super) fn write(&mut self, before: &str, tokens: Size, after: &str) {
        self.text(before);
        self.passages.push(Passage::Rows(tokens));
        self.text(after);
    }

    /// These rows, as one run of tokens.
    pub(super) fn arrange(&mut self, rows: Vec<TileRow>) {
        self.write("", [1, rows.len()], "");
        self.arrangement = Some(rows);
    }
}

impl Mosaic {
    /// The rows and columns of all tokens.
    pub fn size(&self) -> Size {
        [self.tiles[0] * self.tokens[0], self.tiles[1] * self.tokens[1]]
    }

    pub fn at(&self, [y, x]: Size) -> TileRow {
        let [rows, cols] = self.tokens;
        [self.first_tile + y / rows * self.tiles[1] + x / cols, self.learned + y % rows * cols + x % cols]
    }

    /// Line by line across all tiles, with a `newline` after each, and without some `margins`.
    pub fn lines(&self, [top, left]: Size, newline: TileRow) -> Vec<TileRow> {
        let [rows, cols] = self.size();
        (top..rows - top).flat_map(|y| (left..cols - left).map(move |x| self.at([y, x])).chain([newline])).collect()
    }
}

/// Row by row.
pub fn cells([rows, cols]: Size) -> impl Iterator<Item = Size> {
    (0..rows * cols).map(move |cell| [cell / cols, cell % cols])
}

pub fn floats(size: Size) -> [f64; 2] {
    size.map(|side| side as f64)
}

/// To the nearest multiple, with a tie going to the even one as in Python.
pub fn nearest(length: f64, unit: usize) -> usize {
    (length / unit as f64).round_ties_even() as usize * unit
}

/// In the same shape, with `side` as the longer one.
fn fitted(size: Size, side: usize) -> Size {
    let scale = side as f64 / size[0].max(size[1]) as f64;
    floats(size).map(|length| nearest(length * scale, 1).max(1))
}

/// Whole units, and an area within a range. `least_side` is how short a side may be at the first rounding.
pub fn smart_resize(size: Size, unit: usize, least_side: usize, [least, most]: [usize; 2]) -> Size {
    let sides = floats(size);
    let area = sides[0] * sides[1];
    let step = unit as f64;
    let rounded = sides.map(|side| nearest(side, unit).max(least_side));
    match rounded[0].saturating_mul(rounded[1]) {
        own if own > most => sides.map(|side| ((side / (area / most as f64).sqrt() / step) as usize).max(1) * unit),
        own if own < least => sides.map(|side| (side * (least as f64 / area).sqrt() / step).ceil() as usize * unit),
        _ => rounded,
    }
}
