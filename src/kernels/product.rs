//! The kernels that read weights by units: products and lookups.

use super::builder::Kernel;
use super::{Count, Dispatch, Epilogue, Path, Shape, Target, Tensor, VECTOR_TOKENS, WeightPart, wgsl};
use crate::encoding::UNIT;
use crate::graph::{self, Dim};

pub struct Product<'a> {
    pub form: graph::Product,
    pub path: Path,
    /// `[tokens, cols]`, or a row for each of y's.
    pub x: &'a Tensor,
    /// The bias and the gain, of which the form tells.
    pub vectors: &'a [Tensor],
    /// The largest magnitude in each row of x, after any gain. The matrix path needs them.
    pub peaks: Option<&'a Tensor>,
    pub routing: Option<Routing<'a>>,
    /// `[tokens, outputs]`, or with experts a row for each choice.
    pub y: &'a Tensor,
    pub epilogue: Option<&'a Epilogue<'a>>,
}

#[derive(Clone, Copy)]
pub struct Routing<'a> {
    pub experts: usize,
    /// How many rows of y there are for one of x.
    pub choices: usize,
    /// On the vector path, each row's expert. On the others, what `group` has made of those.
    pub table: &'a Tensor,
}

impl Product<'_> {
    /// Writes the part's share of the outputs.
    pub fn dispatch(&self, target: &Target, part: &WeightPart) -> Dispatch {
        if self.path == Path::Vector { self.by_vectors(target, part) } else { self.by_tiles(target, part) }
    }

    fn by_vectors(&self, target: &Target, part: &WeightPart) -> Dispatch {
        let (slots, cols, height) = (&self.y.shape[0], part.cols, self.height(part));
        let (name, body, Shape { rows, units }, batch) = match self.routing.is_some() || slots.at(target.bounds) <= 1 {
            true => ("matvec", wgsl!("matvec"), target.shape(height.saturating_mul(cols)), 1),
            false => ("matbatch", wgsl!("matbatch"), Shape { rows: 2, units: 4 }, VECTOR_TOKENS),
        };
        let threads = cols.div_ceil(units as usize * UNIT).next_power_of_two().clamp(32, 128) as u32;
        let read =
            self.routing.map_or(part.bytes(part.rows.len()), |it| slots * part.bytes(part.rows.len() / it.experts));
        self.common(Kernel::new(name, threads, body), part)
            .code(wgsl!("lib/dots"))
            .constant("ROWS", rows as usize)
            .constant("BATCH", batch)
            .reductions(target)
            .reads(read)
            .work(rows as usize * batch * cols)
            .launch([Count::groups(height, rows), Count::groups(slots, batch as u32), 1.into()])
    }

    fn by_tiles(&self, target: &Target, part: &WeightPart) -> Dispatch {
        let (slots, height) = (&self.y.shape[0], Dim::from(self.height(part)));
        let (tokens, experts) = self.routing.map_or((slots.clone(), 1), |it| (&it.table.shape[1] - 1, it.experts));
        let (kernel, side) = match (self.path, self.peaks) {
            (Path::Matrix(units), Some(peaks)) => {
                (Kernel::new("matmul_matrix", 128, wgsl!("matmul_matrix")).matrix_units(units).read("peaks", peaks), 64)
            }
            _ => {
                let side = target.tile_side([&height, &tokens, &experts.into()], &part.cols.into());
                (Kernel::new("matmul", 128, wgsl!("matmul")).constant("SIDE", side as usize), side)
            }
        };
        // The grid has room for every token in every expert, so only a share of its tiles have work.
        let [filled, room] =
            [slots + side as usize * experts, &tokens * experts].map(|count| count.at(target.bounds).max(1));
        let work = Dim::int(i64::from(side * side) * part.cols as i64 * filled.min(room) / room);
        let grid = [Count::groups(height, side), Count::groups(tokens, side), experts.into()];
        self.common(kernel, part).reads(part.bytes(part.rows.len())).work(work).launch(grid)
    }

    /// The rows that a grid must cover: of one expert, or of the part.
    fn height(&self, part: &WeightPart) -> usize {
        if self.routing.is_some() { self.y.width() * self.rows_per_output() } else { part.rows.len() }
    }

    fn rows_per_output(&self) -> usize {
        if self.form.gate.is_some() { 2 } else { 1 }
    }

    fn common(&self, kernel: Kernel, part: &WeightPart) -> Kernel {
        let (graph::Product { gate, biased, norm }, rows) = (self.form, &part.rows);
        let (kernel, gain) = match self.vectors.last().filter(|_| norm.is_some()) {
            Some(gain) => (kernel.variant("normed").read_quads("gain", gain), " * gain4(col)"),
            None => (kernel, ""),
        };
        let kernel = match gate {
            None => kernel,
            Some(graph::Gate::Silu) => kernel.variant("gated"),
            Some(graph::Gate::TanhGelu) => kernel.variant("gelu_gated"),
        };
        let (kernel, bias) = match self.vectors.first().filter(|_| biased) {
            Some(bias) => {
                (kernel.variant("biased").read("bias", &bias.slice(0, rows.start, rows.len())), " + bias(row)")
            }
            None => (kernel, ""),
        };
        let (y, first_row) = match (self.routing, self.rows_per_output()) {
            (Some(_), _) => (self.y.clone(), rows.start),
            (None, per) => (self.y.slice(1, rows.start / per, rows.len() / per), 0),
        };
        self.with_routing(kernel)
            .fixed_indices()
            .units(part)
            .library(wgsl!("lib/scalar"))
            .code(wgsl!("lib/product"))
            .code(&format!("fn gained(col: u32, four: vec4f) -> vec4f {{ return four{gain}; }}"))
            .code(&format!("fn biased(row: u32, sum: f32) -> f32 {{ return sum{bias}; }}"))
            .constant("GATED", gate.is_some())
            .constant("GELU", gate == Some(graph::Gate::TanhGelu))
            .constant("NORMED", norm.is_some())
            .constant("EPSILON", norm.map_or(1.0, |epsilon| epsilon.0))
            .parameter("height", self.height(part))
            .parameter("first_row", first_row)
            .read_quads("x", self.x)
            .result(&y, self.epilogue)
    }

    /// Provides a slot's expert, and an expert's slots.
    fn with_routing(&self, kernel: Kernel) -> Kernel {
        let kernel =
            self.routing.into_iter().fold(kernel, |kernel, it| kernel.variant("experts").read("routes", it.table));
        let [expert, count, slot] = match (self.routing, self.path) {
            (None, _) => ["0u", "p.slots", "index"],
            (Some(_), Path::Vector) => ["u32(routes(slot))", "0u", "0u"],
            (Some(_), _) => ["0u", "u32(routes(expert, 0u))", "u32(routes(expert, 1u + index))"],
        };
        kernel.parameter("slots", &self.y.shape[0]).constant("CHOICES", self.routing.map_or(1, |it| it.choices)).code(
            &format!(
                "fn expert_of(slot: u32) -> u32 {{ return {expert}; }}\n\
             fn slot_count(expert: u32) -> u32 {{ return {count}; }}\n\
             fn slot_at(expert: u32, index: u32) -> u32 {{ return {slot}; }}"
            ),
        )
    }
}

/// `indices` is `[tokens]` and `y` is `[tokens, cols]`. The whole weight has `all_rows`.
pub fn gather(part: &WeightPart, all_rows: &Dim, indices: &Tensor, y: &Tensor) -> Dispatch {
    const THREADS: u32 = 32;
    let low_word = if indices.element.bytes() == 8 { ".x" } else { "" };
    Kernel::new("gather", THREADS, wgsl!("gather"))
        .units(part)
        .parameter("first_row", part.rows.start)
        .reads(&indices.shape[0] * part.bytes(1))
        .parameter("all_rows", all_rows)
        .read("indices", indices)
        .code(&format!("fn row_of(token: u32) -> i32 {{ return i32(indices(token){low_word}); }}"))
        .write("y", y)
        .launch([Count::groups(part.cols.div_ceil(UNIT), THREADS), (&indices.shape[0]).into(), 1.into()])
}
