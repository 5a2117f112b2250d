//! The kernels that read weights by units: products and lookups.

use std::ops::Range;

use super::builder::Kernel;
use super::{BufferId, Count, Dispatch, Epilogue, Target, Tensor, wgsl};
use crate::encoding::{Encoding, UNIT};
use crate::graph::{self, Dim};

/// As many rows of a repacked weight as fit in one binding.
#[derive(Clone, Debug)]
pub struct WeightPart {
    pub rows: Range<usize>,
    pub cols: usize,
    pub encoding: Encoding,
    pub codes: BufferId,
    /// Floats have no side plane.
    pub side: Option<BufferId>,
}

pub struct Product<'a> {
    pub form: graph::Product,
    /// `[tokens, cols]`
    pub x: &'a Tensor,
    /// The bias and the gain, of which the form tells.
    pub vectors: &'a [Tensor],
    /// `[tokens, outputs]`
    pub y: &'a Tensor,
    pub epilogue: Option<&'a Epilogue<'a>>,
}

impl Product<'_> {
    /// Writes the part's share of the outputs.
    pub fn dispatch(&self, target: &Target, part: &WeightPart) -> Dispatch {
        let (tokens, rows) = (&self.x.shape[0], part.rows.len());
        if target.is_vector(tokens) {
            // At most four units for each thread, so that a long row's loads overlap.
            let threads = part.cols.div_ceil(4 * UNIT).next_power_of_two().clamp(32, 128) as u32;
            let kernel = self.common(Kernel::new("matvec", threads, wgsl!("matvec")), part).reductions(target);
            kernel.launch([Count::groups(rows, 4), tokens.into(), 1.into()])
        } else {
            let kernel = self.common(Kernel::new("matmul", 128, wgsl!("matmul")), part).parameter("tokens", tokens);
            kernel.launch([Count::groups(rows, 64), Count::groups(tokens, 64), 1.into()])
        }
    }

    fn common(&self, kernel: Kernel, part: &WeightPart) -> Kernel {
        let (graph::Product { gated, biased, norm }, rows) = (self.form, &part.rows);
        let (kernel, gain) = match self.vectors.last().filter(|_| norm.is_some()) {
            Some(gain) => (kernel.variant("normed").read_quads("gain", gain), " * gain4(col)"),
            None => (kernel, ""),
        };
        let kernel = if gated { kernel.variant("gated") } else { kernel };
        let (kernel, bias) = match self.vectors.first().filter(|_| biased) {
            Some(bias) => {
                (kernel.variant("biased").read("bias", &bias.slice(0, rows.start, rows.len())), " + bias(row)")
            }
            None => (kernel, ""),
        };
        let rows_per_output = if gated { 2 } else { 1 };
        with_weight(kernel, part)
            .library(wgsl!("lib/scalar"))
            .code(wgsl!("lib/product"))
            .code(&format!("fn gained(col: u32, quad: vec4f) -> vec4f {{ return quad{gain}; }}"))
            .code(&format!("fn biased(row: u32, sum: f32) -> f32 {{ return sum{bias}; }}"))
            .constant("GATED", gated)
            .constant("NORMED", norm.is_some())
            .constant("EPSILON", norm.map_or(0.0, |epsilon| epsilon.0))
            .read_quads("x", self.x)
            .result(&self.y.slice(1, rows.start / rows_per_output, rows.len() / rows_per_output), self.epilogue)
    }
}

/// `indices` is `[tokens]` and `y` is `[tokens, cols]`. The whole weight has `all_rows`.
pub fn gather(part: &WeightPart, all_rows: &Dim, indices: &Tensor, y: &Tensor) -> Dispatch {
    const THREADS: u32 = 32;
    let low_word = if indices.element.bytes() == 8 { ".x" } else { "" };
    with_weight(Kernel::new("gather", THREADS, wgsl!("gather")), part)
        .parameter("first_row", part.rows.start)
        .parameter("all_rows", all_rows)
        .read("indices", indices)
        .code(&format!("fn row_of(token: u32) -> i32 {{ return i32(indices(token){low_word}); }}"))
        .write("y", y)
        .launch([Count::groups(part.cols.div_ceil(UNIT), THREADS), (&indices.shape[0]).into(), 1.into()])
}

/// Binds the planes, and provides `unit(row, index)`, `COLS`, `UNITS` and `p.rows`.
fn with_weight(kernel: Kernel, part: &WeightPart) -> Kernel {
    let mut kernel = kernel
        .code(wgsl!("lib/unit"))
        .constant("COLS", part.cols)
        .constant("UNITS", part.cols.div_ceil(UNIT))
        .parameter("rows", part.rows.len())
        .array("codes", "vec4u", part.codes, false);
    if let Some(side) = part.side {
        let side_words = part.encoding.plane_bytes(part.cols)[1] / 4;
        kernel = kernel.code(wgsl!("lib/codes")).constant("SIDE_WORDS", side_words).array("side", "u32", side, false);
    }
    match part.encoding {
        Encoding::F32 | Encoding::Raw(_) => kernel.variant("f32").code(wgsl!("units/f32")),
        Encoding::F16 => kernel.variant("f16").code(wgsl!("units/half")).constant("BF16", false),
        Encoding::BF16 => kernel.variant("bf16").code(wgsl!("units/half")).constant("BF16", true),
        Encoding::Q4_0 => kernel.variant("q4_0").code(wgsl!("units/q4_0")),
        Encoding::Q5_0 => kernel.variant("q5_0").code(wgsl!("units/q5_0")),
        Encoding::Q8_0 => kernel.variant("q8_0").code(wgsl!("units/q8_0")),
        Encoding::Q4_K => kernel.variant("q4_k").code(wgsl!("units/q4_k")),
        Encoding::Q6_K => kernel.variant("q6_k").code(wgsl!("units/q6_k")),
        Encoding::NBits(layout) => kernel
            .variant("nbits")
            .code(wgsl!("units/nbits"))
            .constant("BLOCK", layout.block)
            .constant("BLOCKS", part.cols.div_ceil(layout.block))
            .constant("HALF_SCALES", layout.half_scales)
            .constant("ZERO_POINTS", layout.zero_points),
    }
}
