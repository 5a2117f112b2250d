//! The kernels of a backward pass: the product with a weight that is not transposed, and flash attention's gradients.

use lanecast_ir::{Dim, dims};

use super::builder::Kernel;
use super::minify::matrix_wgsl;
use super::{AttentionKernel, Count, Dispatch, MatMulKernel, Rounding, Target, TensorView, WeightPart, wgsl};

/// The columns of a tile of the result, and the rows of a weight in one step of its depth.
const TILE: usize = 64;

impl MatMulKernel<'_> {
    /// Among how many workgroups `transposed` shares the rows of a matrix: enough to fill a GPU, and to bound a loop.
    pub fn splits(&self, target: &Target, part: &WeightPart, height: usize) -> usize {
        const ENOUGH_WORKGROUPS: usize = 256;
        let tiles = self.y.shape[0].upper_bound(target.bounds).div_ceil(TILE) * part.cols.div_ceil(TILE);
        let depth = height.min(part.rows.len());
        (ENOUGH_WORKGROUPS / tiles).min(depth / 1024).max(depth.div_ceil(1 << 14))
    }

    /// `x` times the part itself, where a matrix has `height` rows. Each split writes its own share of the sums to
    /// `partial`, which is `[splits, vectors, cols]`.
    pub fn transposed(&self, target: &Target, part: &WeightPart, height: usize, partial: &TensorView) -> Dispatch {
        let vectors = &self.y.shape[0];
        let splits = partial.size(0);
        let (tokens, experts) = self.routing.map_or((vectors.clone(), 1), |it| (&it.table.shape[1] - 1, it.experts));
        let (kernel, tile_vectors) = match self.rounding {
            Rounding::Matrix { units, .. } => {
                let tile_vectors = target.matrix_tile_vectors([&(part.cols * splits).into(), &tokens], experts);
                let kernel = Kernel::new("transposed_matrix", 128, matrix_wgsl!("transposed_matrix"))
                    .matrix_tiles(units, tile_vectors)
                    .matrix_layout(height, 1)
                    .read_pieces(self.x, self.rounding.piece());
                (kernel, tile_vectors)
            }
            _ => {
                let kernel = Kernel::new("transposed", 128, wgsl!("transposed")).code(wgsl!("lib/accumulate"));
                (kernel.read_quads("x", self.x), TILE)
            }
        };
        let grid = [
            Count::groups(tokens, tile_vectors as u32),
            Count::groups(part.cols, TILE as u32),
            (experts * splits).into(),
        ];
        self.with_routing(kernel)
            .fixed_indices()
            .units(part)
            .code(wgsl!("lib/matmul"))
            .code(wgsl!("lib/transposed"))
            .parameter("height", height)
            .parameter("first_row", part.rows.start)
            .parameter("splits", splits)
            .write("y", partial)
            .reads(part.bytes(part.rows.len()))
            .work(tile_vectors * TILE * height.min(part.rows.len()).div_ceil(splits))
            .launch(grid)
    }
}

impl AttentionKernel<'_> {
    /// Writes the gradients of the queries, keys and values. `scratch` allocates a tensor of a shape.
    pub fn gradients(
        &self,
        target: &Target,
        dy: &TensorView,
        [dq, dk, dv]: [&TensorView; 3],
        scratch: impl FnOnce(Vec<Dim>) -> TensorView,
    ) -> Vec<Dispatch> {
        /// Of the other side, that one workgroup goes through. Some drivers end longer loops early.
        const MAX_ELEMENTS: usize = 1 << 19;
        let Self { q, k, v, .. } = *self;
        let totals = scratch(dims![&q.shape[0], q.size(1), &q.shape[2], 2]);
        let widths = k.width() + v.width();
        let mut dispatches = Vec::new();
        for (pass, (name, out)) in
            [("totals", &totals), ("queries", dq), ("keys", dk), ("values", dv)].iter().enumerate()
        {
            let others = if pass < 2 { &k.shape[2] } else { &q.shape[2] };
            let spans = (others.upper_bound(target.bounds) * widths.max(256)).div_ceil(MAX_ELEMENTS).max(1);
            let slabs = out.width().div_ceil(TILE).min(2);
            let kernel = || {
                let kernel = self.with_memory(self.kernel("attention_gradient", 128, wgsl!("attention_gradient")));
                let kernel = kernel.variant(name).read_quads("k", k).read_quads("dy", dy).write("out", out);
                let kernel = match pass {
                    0 => self.by_head(kernel.read_quads("y", self.y), "sinks", self.extras.sinks).read("totals", out),
                    _ => self.by_head(kernel, "sinks", None).code(NO_Y).read("totals", &totals),
                };
                kernel
                    .code(wgsl!("lib/accumulate"))
                    .read("so_far", out)
                    .constant("PASS", pass)
                    .constant("SINKS", self.extras.sinks.is_some())
                    .constant("HEADS", q.size(1))
                    .constant("SLABS", slabs)
                    .parameter("rounds", Count::groups(others, 32 * spans as u32))
                    .work(others * (TILE * (widths + slabs * TILE)).div_ceil(spans))
            };
            let grid = [
                (&q.shape[0] * q.size(1)).into(),
                Count::groups(&out.shape[2], TILE as u32),
                Count::groups(out.width(), (slabs * TILE) as u32),
            ];
            dispatches.extend((0..spans).map(|span| kernel().parameter("span", span).launch(grid.clone())));
        }
        dispatches
    }
}

const NO_Y: &str = "fn y4(batch: u32, head: u32, query: u32, col: u32) -> vec4f { return vec4f(); }";
