//! RoPE on two axes: some of a head's pairs turn with a patch's row, and some with its column.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Expr, Math, dims};
use lanecast_media::image::Size;
use lanecast_nn::{Angles, Attention, Heads, Value, tabulate};

use super::checkpoint::VisionCheckpoint;
use super::tile::{Patches, Tile};
use super::windows::PatchWindows;

/// Which pairs turn with which axis.
#[derive(Clone, Copy, PartialEq)]
pub enum PairOrder {
    RowsFirst,
    ColumnsFirst,
    /// As `RowsFirst`, but the halves take the even and the odd frequencies, and not both the same.
    SharedOut,
    /// A column's pair and a row's, in turn.
    InTurn,
    /// A third for time, which stands still in an image, one for rows and one for columns.
    Thirds,
}

#[derive(Clone, Copy)]
pub struct Rope2d {
    pub base: f64,
    pub order: PairOrder,
    /// Whether a pair's columns are neighbours.
    pub is_interleaved: bool,
    /// The number of the first row, and of the first column.
    pub origin: usize,
    /// A class token follows the patches, and does not turn.
    pub has_class: bool,
}

impl Rope2d {
    pub fn read(checkpoint: &VisionCheckpoint, order: PairOrder) -> Result<Self> {
        let vision = &checkpoint.vision;
        let base = vision.at("rope_parameters")?.positive("rope_theta")?.or(vision.positive("rope_theta")?);
        Ok(Self { base: base.unwrap_or(1e4).into(), order, is_interleaved: false, origin: 0, has_class: false })
    }

    /// How many pairs of a head of `width` turn with each axis.
    pub fn pairs_per_axis(self, width: usize) -> usize {
        width / 2 / self.axes()
    }

    /// The cosines and the sines, each `[1, patches, pairs]`.
    pub fn tables(self, tile: &Tile, Heads { width, .. }: Heads) -> Result<[Value; 2]> {
        let pairs = self.pairs_per_axis(width);
        let fits = pairs > 0 && (width.is_multiple_of(4) || self.order == PairOrder::Thirds);
        ensure!(fits, InvalidModel, "vision heads of {width} cannot be rotated on two axes");
        let shape = dims![2, 1, &tile.patches + usize::from(self.has_class), pairs * self.axes()];
        let both = tile.input("rope", DType::F32, &shape, move |patches| self.waves(patches, pairs))?;
        Ok([both.pick(0, 0)?, both.pick(0, 1)?])
    }

    /// On all patches, or on those that `windows` has gathered.
    pub fn attention(self, tile: &Tile, heads: Heads, windows: Option<&PatchWindows>) -> Result<Attention> {
        let [cos, sin] = self.tables(tile, heads)?;
        let gathered = |table| windows.map_or(Ok(table), |windows| windows.gather(table));
        let angles = Angles::new(gathered(cos)?, gathered(sin)?).interleaved(self.is_interleaved);
        Ok(Attention::new(heads).rope(angles).lengths(windows.map(|windows| windows.lengths)))
    }

    fn axes(self) -> usize {
        if self.order == PairOrder::Thirds { 3 } else { 2 }
    }

    /// All the cosines, and then all the sines, of so many `pairs` for each axis.
    fn waves(self, patches: &Patches, pairs: usize) -> Vec<f32> {
        let turns = Vec::from_iter((0..pairs * self.axes()).map(|pair| self.turn(pair, pairs)));
        let places = patches.order.iter().map(|at| at.map(|place| place + self.origin));
        let mut angles = Vec::new();
        for at in places.chain(self.has_class.then_some(Size::default())) {
            angles.extend(turns.iter().map(|&(axis, frequency)| at[axis] as f32 * frequency));
        }
        angles.iter().map(|angle| angle.cos()).chain(angles.iter().map(|angle| angle.sin())).collect()
    }

    /// The axis that a pair turns with, and its frequency.
    fn turn(self, pair: usize, pairs: usize) -> (usize, f32) {
        let part = pair / pairs;
        let step = (pair % pairs) as f64;
        let (axis, step) = match self.order {
            PairOrder::RowsFirst => (part, step),
            PairOrder::ColumnsFirst => (1 - part, step),
            PairOrder::SharedOut => (part, step + 0.5 * part as f64),
            PairOrder::InTurn => (1 - pair % 2, (pair / 2) as f64),
            PairOrder::Thirds if part == 0 => return (0, 0.0),
            PairOrder::Thirds => (part - 1, step),
        };
        (axis, self.base.powf(-step / pairs as f64) as f32)
    }
}

/// For heads that start with some `parts`, each of which turns as a head of its own with so many `pairs`. It brings all
/// their first halves to the front. After that it is plain RoPE, and the scores are the same.
pub fn join_halves(heads: Value, parts: usize, pairs: usize) -> Result<Value> {
    let [parts, pairs] = [parts, pairs].map(|count| count as i32);
    let mut at = Expr::position(4);
    let half = &at[3] / pairs;
    let moved = (&half % parts * 2 + &half / parts) * pairs + &at[3] % pairs;
    at[3] = half.greater_or_equal(2 * parts).select(&at[3], moved);
    tabulate(DType::F32, &heads.shape(), heads.at(at))
}
