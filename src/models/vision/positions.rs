//! Learned position embeddings, and how their table is resized to a tile.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Expr, Reducer, dims};
use lanecast_media::image::{Filter, Size};
use lanecast_nn::{Scope, Value, concat, reduce, tabulate};

use super::tile::{Patches, Tile};

/// How the entries on an axis of a learned table are spread over the patches.
#[derive(Clone, Copy, PartialEq)]
pub enum Interpolation {
    /// Each patch has its own.
    None,
    /// A patch takes the one that it starts in.
    Nearest,
    /// Bilinear, from corner to corner.
    AlignCorners,
    /// As torch has these two by default.
    Bilinear,
    Bicubic,
    /// As an image is resized.
    Antialiased(Filter),
    /// Bilinear, on a square as long as the tile's longer side.
    Cropped,
    /// Bilinear with zeros around the table. The patches are counted off on a grid whose sides are swapped.
    Swapped,
}

impl Interpolation {
    /// How many of `side` entries a patch may take from.
    fn taps(self, side: usize) -> usize {
        match self {
            Self::None | Self::Nearest => 1,
            Self::AlignCorners | Self::Bilinear | Self::Cropped | Self::Swapped => 2,
            Self::Bicubic => 4,
            Self::Antialiased(_) => side,
        }
    }

    /// For one `place` of `length`, each tap's entry among `side`, and its weight.
    pub fn entries(self, side: usize, length: usize, place: usize) -> impl Iterator<Item = (usize, f32)> {
        let centre = (place as f64 + 0.5) * side as f64 / length as f64 - 0.5;
        let around = |exact: f64| (exact.floor() as isize, exact - exact.floor());
        let linear = |(first, part): (isize, f64)| (first, vec![1.0 - part, part]);
        let (first, weights) = match self {
            Self::None => (place as isize, vec![1.0]),
            Self::Nearest => ((place * side / length) as isize, vec![1.0]),
            Self::AlignCorners => linear(around((place * (side - 1)) as f64 / (length - 1).max(1) as f64)),
            Self::Bilinear | Self::Cropped | Self::Swapped => linear(around(centre)),
            Self::Bicubic => {
                let (second, part) = around(centre);
                (second - 1, [1.0 + part, part, 1.0 - part, 2.0 - part].map(cubic).into())
            }
            Self::Antialiased(filter) => {
                let (first, weights) = filter.shares(side, length, place);
                (first as isize, weights)
            }
        };
        (0..self.taps(side)).map(move |tap| {
            let wanted = first + tap as isize;
            let entry = wanted.clamp(0, side as isize - 1);
            let weight = weights.get(tap).filter(|_| entry == wanted || self != Self::Swapped);
            (entry as usize, weight.map_or(0.0, |&weight| weight as f32))
        })
    }

    /// The same for each patch and axis.
    fn of_patches(self, patches: &Patches, side: usize) -> (Vec<i32>, Vec<f32>) {
        let [rows, cols] = patches.grid;
        let axes = |&[row, col]: &Size| match self {
            Self::Cropped => [row, col].map(|place| (place, rows.max(cols))),
            Self::Swapped => [((row * cols + col) / rows, cols), ((row * cols + col) % rows, rows)],
            _ => [(row, rows), (col, cols)],
        };
        let all = patches.order.iter().flat_map(axes).flat_map(|(place, length)| self.entries(side, length, place));
        all.map(|(entry, weight)| (entry as i32, weight)).unzip()
    }

    /// `[patches, 2, taps]`: each patch's entries among the table's rows, and among its columns.
    pub fn position_ids(self, tile: &Tile, side: usize) -> Result<Value> {
        let shape = dims![&tile.patches, 2, self.taps(side)];
        tile.input("position_ids", DType::I32, &shape, move |patches| self.of_patches(patches, side).0)
    }

    /// Adds the position embeddings of a square table.
    pub fn add(self, embedding: &Scope, tile: &Tile, x: Value) -> Result<Value> {
        self.add_from(embedding.table("", x.width())?, 0, tile, x)
    }

    /// As `add`, and puts a class token first, whose position the table starts with.
    pub fn add_with_class(self, embedding: &Scope, class: &Scope, tile: &Tile, x: Value) -> Result<Value> {
        let table = embedding.table("", x.width())?;
        let x = self.add_from(table, 1, tile, x)?;
        let sum = class.constant("", &[x.width()])?.expr() + table.pick(0, 0)?;
        concat(&[tabulate(DType::F32, &dims![&tile.batch, 1, x.width()], sum)?, x], 1)
    }

    /// As `add`, where the square starts at row `first` of the `table`.
    pub fn add_from(self, table: Value, first: usize, tile: &Tile, x: Value) -> Result<Value> {
        let rows = table.size(0).fixed().unwrap_or(0);
        let side = rows.isqrt().clamp(1, 1 << 15);
        ensure!(rows == first + side * side, InvalidModel, "the vision encoder's {rows} positions are no square");
        let ids = self.position_ids(tile, side)?;
        let [_, patch, col, down, across] = &std::array::from_fn(Expr::index);
        let of = |taps: Value, axis: i32, tap: &Expr| taps.at([patch, &axis.into(), tap]);
        let entry = |down: &Expr, across: &Expr| {
            table.at([&(of(ids, 0, down) * side as i32 + of(ids, 1, across) + first as i32), col])
        };
        let taps = self.taps(side);
        if taps == 1 {
            return Ok(x + entry(&0.into(), &0.into()));
        }
        let feed = move |patches: &Patches| self.of_patches(patches, side).1;
        let weights = tile.input("position_weights", DType::F32, &ids.shape(), feed)?;
        let term = entry(down, across) * of(weights, 0, down) * of(weights, 1, across);
        Ok(x + reduce(Reducer::Sum, &dims![1, &tile.patches, x.width()], &dims![taps, taps], term)?)
    }
}

/// Keys' cubic convolution, with torch's constant.
fn cubic(distance: f64) -> f64 {
    const A: f64 = -0.75;
    match distance {
        x if x <= 1.0 => ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0,
        x => ((x - 5.0) * x + 8.0) * x * A - 4.0 * A,
    }
}
