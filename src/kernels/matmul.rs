//! The kernels that read weights by units: matmuls and lookups.

use lanecast_io::encoding::{Encoding, UNIT};
use lanecast_ir::{Dim, Gate, Symbol};

use super::builder::Kernel;
use super::minify::matrix_wgsl;
use super::slots::ONLY_SLOT;
use super::{
    Count, Dispatch, Epilogue, InputNorm, MatVecShape, MatrixUnits, RopeKernel, Rounding, Target, TensorView,
    WeightPart, wgsl,
};

/// The tokens that share a thread's weights in `matbatch`.
const BATCH: usize = 4;

/// The tiled kernels go through a whole row in one loop, which some drivers would end early past this many columns.
pub const MAX_TILED_COLS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct MatMulKernel<'a> {
    /// `[tokens, cols]`, or a row for each of y's; or what `round` has made of that.
    pub x: &'a TensorView,
    pub rounding: Rounding,
    /// Only the vector kernels do one, of an x that is not rounded.
    pub norm: InputNorm<'a>,
    pub is_tiled: bool,
    pub bias: Option<&'a TensorView>,
    pub gate: Option<Gate>,
    pub routing: Option<ExpertRouting<'a>>,
    /// `[tokens, outputs]`, or with experts a row for each choice.
    pub y: &'a TensorView,
    pub epilogue: Option<&'a Epilogue<'a>>,
}

#[derive(Clone, Copy)]
pub struct ExpertRouting<'a> {
    pub experts: usize,
    /// How many rows of y there are for one of x.
    pub choices: usize,
    /// For the vector kernel, each row's expert. For the tiled ones, what `group` has made of those.
    pub table: &'a TensorView,
}

impl MatMulKernel<'_> {
    /// Writes the part's share of the outputs.
    pub fn dispatch(&self, target: &Target, part: &WeightPart) -> Dispatch {
        let (kernel, grid) = if self.is_tiled { self.by_tiles(target, part) } else { self.by_vectors(target, part) };
        let rows = &part.rows;
        let y = match (self.routing, self.rows_per_output()) {
            (Some(_), _) => self.y.clone(),
            (None, per) => self.y.slice(1, rows.start / per, rows.len() / per),
        };
        let kernel = kernel.code(wgsl!("lib/store")).constant("GATED", self.gate.is_some());
        kernel.constant("GELU", self.gate == Some(Gate::TanhGelu)).result(&y, self.epilogue).launch(grid)
    }

    /// For a few tokens' queries, keys and values, of a weight in one part. It does the work of
    /// `RopeKernel::rope_append`. The rows of x may be those of a whole batch, while `to` is one sequence's.
    pub fn rotated(&self, target: &Target, part: &WeightPart, rotation: &RopeKernel, to: [&TensorView; 3]) -> Dispatch {
        let (kernel, grid) = self.by_vectors(target, part);
        let kernel = kernel
            .variant("rotated")
            .code(wgsl!("lib/store_rotated"))
            .code(ONLY_SLOT)
            .parameter("first_token", Symbol::RowsBefore)
            .parameter("end_token", &to[0].shape[2] + Symbol::RowsBefore);
        rotation.with_caches(kernel, to).launch(grid)
    }

    fn by_vectors(&self, target: &Target, part: &WeightPart) -> (Kernel, [Count; 3]) {
        let vectors = &self.y.shape[0];
        let cols = part.cols;
        let height = self.height(part);
        let is_single = self.routing.is_some() || vectors.at(target.bounds) <= 1;
        let (name, batch, max_threads) = if is_single { ("matvec", 1, 256) } else { ("matbatch", BATCH, 128) };
        let MatVecShape { groups, units } = target.shape(height.saturating_mul(cols));
        let along = cols.div_ceil(units * UNIT).next_multiple_of(8).clamp(8, max_threads / groups);
        let groups = groups.max(32 / along.next_power_of_two());
        let kernel = Kernel::new(name, (groups * along) as u32, wgsl!("matvec")).input_norm(self.norm);
        let kernel = match self.rounding {
            Rounding::Int8 => self.on_operands(kernel, part),
            _ => kernel
                .code(wgsl!("lib/dot4"))
                .code(wgsl!("lib/dots"))
                .constant("QUANTIZED", !part.formats().all(Encoding::is_float))
                .read_sixteens("x", self.x),
        };
        let sweeps: String =
            (0..part.formats().count()).map(|it| format!("sweep({it}u, rows, vectors, start);")).collect();
        let read =
            self.routing.map_or(part.bytes(part.rows.len()), |it| vectors * part.bytes(part.rows.len() / it.experts));
        let kernel = self
            .common(kernel, part)
            .code(&format!("fn sweep_members(rows: vec4u, vectors: vec4u, start: u32) {{ {sweeps} }}"))
            .constant("GROUPS", groups)
            .constant("BATCH", batch)
            .reads(read)
            .work(4 * groups * batch * cols);
        (kernel, [Count::groups(vectors, batch as u32), Count::groups(height, 4 * groups as u32), 1.into()])
    }

    fn by_tiles(&self, target: &Target, part: &WeightPart) -> (Kernel, [Count; 3]) {
        let vectors = &self.y.shape[0];
        let height = Dim::from(self.height(part));
        let (tokens, experts) = self.routing.map_or((vectors.clone(), 1), |it| (&it.table.shape[1] - 1, it.experts));
        let (kernel, [tile_vectors, tile_rows]) = match self.rounding {
            Rounding::Matrix { units, parts } => {
                let tile_vectors = target.matrix_tile_vectors([&height, &tokens], experts);
                let kernel = Kernel::new("matmul_matrix", 128, matrix_wgsl!("matmul_matrix"))
                    .matrix_tiles(units, tile_vectors)
                    .matrix_layout(part.cols, parts)
                    .read_pieces(self.x, self.rounding.piece());
                (kernel, [tile_vectors, 64])
            }
            Rounding::Int8 | Rounding::F16 => {
                (self.on_operands(Kernel::new("matmul", 128, wgsl!("matmul_rounded")), part), [64; 2])
            }
            Rounding::None => {
                let side = target.tile_side([&height, &tokens, &experts.into()], &part.cols.into()) as usize;
                let kernel = Kernel::new("matmul", 128, wgsl!("matmul")).code(wgsl!("lib/accumulate"));
                (kernel.constant("SIDE", side).read_quads("x", self.x), [side; 2])
            }
        };
        // The grid has room for every token in every expert, so only a share of its tiles have work.
        let [filled, room] =
            [vectors + tile_vectors * experts, &tokens * experts].map(|count| count.at(target.bounds).max(1));
        let work = Dim::int((tile_vectors * tile_rows * part.cols) as i64 * filled.min(room) / room);
        let grid =
            [Count::groups(tokens, tile_vectors as u32), Count::groups(height, tile_rows as u32), experts.into()];
        (self.common(kernel, part).reads(part.bytes(part.rows.len())).work(work), grid)
    }

    fn on_operands(&self, kernel: Kernel, part: &WeightPart) -> Kernel {
        let kernel =
            kernel.operands(self.rounding).code(wgsl!("lib/dots_rounded")).read_pieces(self.x, self.rounding.piece());
        match self.rounding {
            Rounding::Int8 => kernel
                .code(wgsl!("lib/dots_int8"))
                .constant("SCALE_PER_HALF", part.formats().any(Encoding::has_scale_per_half)),
            _ => kernel.code(wgsl!("lib/dots_f16")),
        }
    }

    /// The rows that a grid must cover: of one expert, or of the part.
    fn height(&self, part: &WeightPart) -> usize {
        if self.routing.is_some() { self.y.width() * self.rows_per_output() } else { part.rows.len() }
    }

    fn rows_per_output(&self) -> usize {
        if self.gate.is_some() { 2 } else { 1 }
    }

    fn common(&self, kernel: Kernel, part: &WeightPart) -> Kernel {
        let rows = &part.rows;
        let kernel = match self.gate {
            None => kernel,
            Some(Gate::Silu) => kernel.variant("gated"),
            Some(Gate::TanhGelu) => kernel.variant("gelu_gated"),
        };
        let (kernel, bias) = match self.bias {
            Some(bias) => {
                (kernel.variant("biased").read("bias", &bias.slice(0, rows.start, rows.len())), " + bias(row)")
            }
            None => (kernel, ""),
        };
        self.with_routing(kernel)
            .fixed_indices()
            .units(part)
            .code(wgsl!("lib/matmul"))
            .code(&format!("fn biased(row: u32, sum: f32) -> f32 {{ return sum{bias}; }}"))
            .parameter("height", self.height(part))
            .parameter("first_row", self.routing.map_or(0, |_| rows.start))
    }

    /// Provides a vector's expert, and an expert's vectors.
    pub(super) fn with_routing(&self, kernel: Kernel) -> Kernel {
        let kernel =
            self.routing.into_iter().fold(kernel, |kernel, it| kernel.variant("experts").read("routes", it.table));
        let [expert, count, vector] = match (self.routing, self.is_tiled) {
            (None, _) => ["0u", "p.vectors", "index"],
            (Some(_), false) => ["u32(routes(vector))", "0u", "0u"],
            (Some(_), true) => ["0u", "u32(routes(expert, 0u))", "u32(routes(expert, 1u + index))"],
        };
        kernel.parameter("vectors", &self.y.shape[0]).constant("CHOICES", self.routing.map_or(1, |it| it.choices)).code(
            &format!(
                "fn expert_of(vector: u32) -> u32 {{ return {expert}; }}\n\
             fn vector_count(expert: u32) -> u32 {{ return {count}; }}\n\
             fn vector_at(expert: u32, index: u32) -> u32 {{ return {vector}; }}"
            ),
        )
    }
}

impl Kernel {
    /// Provides what `lib/matrix_sums.wgsl` tells.
    pub(super) fn matrix_tiles(self, units: MatrixUnits, vectors: usize) -> Self {
        self.matrix_units(units).constant("VECTORS", vectors).code(matrix_wgsl!("lib/matrix_sums"))
    }
}

/// `indices` is `[tokens]` and `y` is `[tokens, cols]`. The whole weight has `all_rows`.
pub fn gather(part: &WeightPart, all_rows: &Dim, indices: &TensorView, y: &TensorView) -> Dispatch {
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
