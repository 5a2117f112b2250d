//! MiMo-V2.5. Most layers of its Qwen2.5-VL tower see a band of patches, along the rows or along the columns.

use lanecast_base::Result;
use lanecast_ir::{DType, Expr, dims};
use lanecast_media::image::Size;
use lanecast_nn::{Activation, Angles, Attention, Normalizer, Scope, Value, tabulate};

use super::checkpoint::numbers;
use super::layout::cells;
use super::qwen2_vl::{QWEN2_VL, Qwen2Vl, embed};
use super::tile::Patches;
use super::{Architecture, Configured, Layout, Tile, VisionCheckpoint, VisionFamily};

pub const MIMO: VisionFamily = VisionFamily { projector_type: "mimovl", model_types: &[], read, ..QWEN2_VL };

struct Mimo {
    base: Qwen2Vl,
    /// How many patches one sees on each side.
    radius: usize,
    bands: Vec<Band>,
}

#[derive(Clone, Copy, PartialEq)]
enum Band {
    None,
    Rows,
    Columns,
}

fn read(checkpoint: &VisionCheckpoint) -> Result<Configured> {
    const KEY: &str = "vision.wa_pattern_mode";
    let keys = &checkpoint.vision;
    let (base, preprocessor) = Qwen2Vl::read(checkpoint, Activation::Silu)?;
    let band = |mode: f64| [Band::None, Band::Rows, Band::Columns].get((mode + 1.0) as usize).copied();
    let bands = numbers(keys, KEY)?.into_iter().map(band).collect::<Option<Vec<_>>>();
    let bands = bands.filter(|bands| bands.len() >= base.vit.layers);
    let model = Mimo {
        base: Qwen2Vl { vit: base.vit.with_rms_norms(), ..base },
        radius: keys.count("window_size", 1 << 24)?,
        bands: bands.ok_or_else(|| keys.invalid(KEY, "-1, 0 or 1 for each layer"))?,
    };
    Ok((Box::new(model), preprocessor))
}

impl Architecture for Mimo {
    fn layout(&self, out: &mut Layout, size: Size) {
        self.base.layout(out, size);
    }

    fn forward(&self, weights: &Scope, tile: &Tile) -> Result<Value> {
        let vit = &self.base.vit;
        let x = vit.run(weights, embed(weights, tile)?, &|weights, index, x| {
            vit.layer(weights, tile, x, &|weights, x| self.attention(weights, tile, self.bands[index], x))
        })?;
        self.base.merger(&weights.at("merger"), Normalizer::Layer(1e-6), x)
    }
}

impl Mimo {
    fn attention(&self, weights: &Scope, tile: &Tile, band: Band, x: Value) -> Result<Value> {
        let reorder = |x: Value, back: bool| {
            if band != Band::Columns {
                return Ok(x);
            }
            let orders = tile.input("by_columns", DType::I32, &dims![2, &tile.patches], by_columns)?;
            let source = orders.at([i32::from(back).into(), Expr::index(1)]);
            tabulate(DType::F32, &x.shape(), x.at([0.into(), source, Expr::index(2)]))
        };
        let heads = self.base.vit.heads(weights)?;
        let [cos, sin] = self.base.rope.tables(tile, heads)?;
        let mut attention = Attention::new(heads).rope(Angles::new(reorder(cos, false)?, reorder(sin, false)?));
        match band {
            Band::None => weights.ignore("sinks"),
            _ => attention = attention.radius(self.radius).sinks(weights.constant("sinks", &[heads.queries])?),
        }
        reorder(tile.attention(weights, &attention, "out_proj", reorder(x, false)?)?, true)
    }
}

/// The patches with their blocks taken column by column, and then the place of each patch in that order.
fn by_columns(patches: &Patches) -> Vec<i32> {
    let [rows, cols] = patches.blocks();
    let per_block = patches.order.len() / (rows * cols);
    let there = cells([cols, rows]).map(|[col, row]| row * cols + col);
    let back = cells([rows, cols]).map(|[row, col]| col * rows + row);
    there.chain(back).flat_map(|block| block * per_block..(block + 1) * per_block).map(|patch| patch as i32).collect()
}
