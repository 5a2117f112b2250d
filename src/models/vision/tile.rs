//! The inputs of an encoder's graph. Each is declared together with the function that fills it for a tile.
//!
//! All that follows from where a patch lies is worked out on the host. So the graph knows only how many blocks and
//! windows there are, and one plan serves all shapes.

use std::cell::{Cell, RefCell};

use bytemuck::Pod;
use lanecast_base::Result;
use lanecast_ir::{DType, Dim, dims};
use lanecast_media::image::{Image, Size};
use lanecast_nn::{Scope, Value, concat, input, linear};

use super::Preprocessor;
use super::layout::cells;

/// The floats in the largest value of a layer, which is half of what any GPU can bind.
pub const MAX_FLOATS: usize = 1 << 24;

/// An input's name, and what gives its words.
pub type TileFeed = (&'static str, Box<dyn Fn(&Patches) -> Vec<u32>>);

/// A batch of equal tiles, as the graph knows it.
pub struct Tile {
    pub batch: Dim,
    /// Of each.
    pub patches: Dim,
    pub windows: Dim,
    /// The side of a patch, in pixels.
    pub patch: usize,
    pub feeds: RefCell<Vec<TileFeed>>,
    /// The most floats that a layer makes of one patch.
    pub widest: Cell<usize>,
}

/// The same as the host knows it.
pub struct Patches<'a> {
    preprocessor: &'a Preprocessor,
    tiles: &'a [Cutout<'a>],
    /// How many rows and columns of patches each has.
    pub grid: Size,
    /// The row and column of each patch. Those of a block are side by side, so to merge them is to reshape.
    pub order: Vec<Size>,
}

/// Where a tile lies in its sheet.
pub struct Cutout<'a> {
    pub sheet: &'a Image,
    pub corner: Size,
    pub size: Size,
}

impl Tile {
    /// A model with windows takes one tile at a time, so one count serves for both.
    pub fn new(preprocessor: &Preprocessor, [blocks, count]: &[Dim; 2], widest: usize) -> Self {
        let has_windows = preprocessor.window.is_some();
        Self {
            batch: if has_windows { Dim::ONE } else { count.clone() },
            patches: blocks * preprocessor.merge().pow(2),
            windows: if has_windows { count.clone() } else { Dim::ONE },
            patch: preprocessor.patch,
            feeds: RefCell::default(),
            widest: widest.into(),
        }
    }

    /// An input of F32 or I32, which `feed` gives for each batch. It must not depend on the graph's sizes.
    pub fn input<T: Pod>(
        &self,
        name: &'static str,
        dtype: DType,
        shape: &[Dim],
        feed: impl Fn(&Patches) -> Vec<T> + 'static,
    ) -> Result<Value> {
        let mut feeds = self.feeds.borrow_mut();
        if feeds.iter().all(|(known, _)| *known != name) {
            feeds.push((name, Box::new(move |patches| bytemuck::cast_vec(feed(patches)))));
        }
        input(name, dtype, shape)
    }

    /// `[batch, patches, 3 * patch * patch]`, in the order that `embedding` takes: a convolution has a plane for each
    /// colour, and a linear layer has the colours innermost, except in GGUF.
    pub fn pixels(&self, embedding: &Scope) -> Result<Value> {
        self.pixels_in_order(embedding.is_gguf() || embedding.shape("weight")?.len() != 2)
    }

    /// As `pixels`, for an embedding that breaks that rule.
    pub fn pixels_in_order(&self, is_planar: bool) -> Result<Value> {
        let shape = dims![&self.batch, &self.patches, 3 * self.patch.pow(2)];
        self.input("pixel_values", DType::F32, &shape, move |patches| patches.pixels(is_planar))
    }

    /// A convolution whose stride is its size, as a matmul.
    pub fn embed(&self, embedding: &Scope) -> Result<Value> {
        linear(embedding, self.pixels(embedding)?)
    }

    /// Applies a block that treats rows alike, and makes `width` floats of each. It takes a few at a time if all at
    /// once would be over `MAX_FLOATS` anywhere in a layer. Then the sizes are not symbolic.
    pub fn in_parts<const N: usize>(
        &self,
        x: Value,
        width: usize,
        block: &dyn Fn(Value) -> Result<[Value; N]>,
    ) -> Result<[Value; N]> {
        self.widest.set(self.widest.get().max(width));
        let rows = x.size(1).fixed().unwrap_or(0);
        let most = (MAX_FLOATS / self.widest.get().max(1)).max(1);
        if rows <= most {
            return block(x);
        }
        let each = rows.div_ceil(rows.div_ceil(most));
        let parts = (0..rows).step_by(each).map(|first| block(x.slice(1, first, each.min(rows - first))?));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let mut results = parts[0];
        for (index, result) in results.iter_mut().enumerate() {
            *result = concat(&Vec::from_iter(parts.iter().map(|part| part[index])), 1)?;
        }
        Ok(results)
    }
}

impl<'a> Patches<'a> {
    /// Of one or more `tiles` of one size.
    pub fn new(preprocessor: &'a Preprocessor, tiles: &'a [Cutout<'a>]) -> Self {
        let size = tiles[0].size;
        let grid = size.map(|side| side / preprocessor.patch);
        let mut order: Vec<_> = cells(size.map(|side| side / preprocessor.unit())).collect();
        for &side in &preprocessor.merges {
            let members = |[y, x]: Size| cells([side; 2]).map(move |[dy, dx]| [y * side + dy, x * side + dx]);
            order = order.into_iter().flat_map(members).collect();
        }
        Self { preprocessor, tiles, grid, order }
    }

    /// How many rows and columns of blocks a tile has.
    pub fn blocks(&self) -> Size {
        self.grid.map(|side| side / self.preprocessor.merge())
    }

    /// Of a tile's blocks, and of its windows or else of tiles.
    pub fn counts(&self) -> [usize; 2] {
        let [rows, cols] = self.blocks();
        let windows = self.preprocessor.window.map(|side| rows.div_ceil(side) * cols.div_ceil(side));
        [rows * cols, windows.unwrap_or(self.tiles.len())]
    }

    fn pixels(&self, is_planar: bool) -> Vec<f32> {
        let &Preprocessor { patch: side, ref levels, .. } = self.preprocessor;
        let of_tile = |&Cutout { sheet, corner: [top, left], .. }: &Cutout| {
            let corners = Vec::from_iter(self.order.iter().map(|[row, col]| [top + row * side, left + col * side]));
            sheet.patches(&corners, side, levels, is_planar)
        };
        self.tiles.iter().map(of_tile).collect::<Vec<_>>().concat()
    }
}
