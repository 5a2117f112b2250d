//! The kernels that read weights by units: products and lookups.

use std::ops::Range;

use super::builder::Kernel;
use super::{BufferId, Count, Dispatch, Target, Tensor, wgsl};
use crate::encoding::{Encoding, UNIT};
use crate::graph::Dim;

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

/// `x` is `[tokens, cols]` and `y` is `[tokens, outputs]`, of which this writes the part's share.
pub fn product(target: &Target, part: &WeightPart, gated: bool, x: &Tensor, y: &Tensor) -> Dispatch {
    let (tokens, rows) = (&x.shape[0], part.rows.len());
    let rows_per_output = if gated { 2 } else { 1 };
    let y = y.slice(1, part.rows.start / rows_per_output, rows / rows_per_output);
    let common = |kernel: Kernel| {
        let kernel = if gated { kernel.variant("gated") } else { kernel };
        let libraries = with_weight(kernel, part).library(wgsl!("lib/scalar")).code(wgsl!("lib/product"));
        libraries.constant("GATED", gated).read_quads("x", x).write("y", &y)
    };
    if target.is_vector(tokens) {
        // At most four units for each thread, so that a long row's loads overlap.
        let threads = part.cols.div_ceil(4 * UNIT).next_power_of_two().clamp(32, 128) as u32;
        let kernel = common(Kernel::new("matvec", threads, wgsl!("matvec"))).reductions(target);
        kernel.launch([Count::groups(rows, 4), tokens.into(), 1.into()])
    } else {
        let kernel = common(Kernel::new("matmul", 128, wgsl!("matmul"))).parameter("tokens", tokens);
        kernel.launch([Count::groups(rows, 64), Count::groups(tokens, 64), 1.into()])
    }
}

/// `indices` is `[tokens]` and `y` is `[tokens, cols]`. The whole weight has `all_rows`.
pub fn gather(part: &WeightPart, all_rows: &Dim, indices: &Tensor, y: &Tensor) -> Dispatch {
    const THREADS: u32 = 32;
    let low_word = if indices.element.bytes() == 8 { ".x" } else { "" };
    with_weight(Kernel::new("gather", THREADS, wgsl!("gather")), part)
        .constant("COLS", part.cols)
        .parameter("first_row", part.rows.start)
        .parameter("all_rows", all_rows)
        .read("indices", indices)
        .code(&format!("fn row_of(token: u32) -> i32 {{ return i32(indices(token){low_word}); }}"))
        .write("y", y)
        .launch([Count::groups(part.cols.div_ceil(UNIT), THREADS), (&indices.shape[0]).into(), 1.into()])
}

/// Binds the planes, and provides `unit(row, index)`, `UNITS` and `p.rows`.
fn with_weight(kernel: Kernel, part: &WeightPart) -> Kernel {
    let mut kernel = kernel
        .code(wgsl!("lib/unit"))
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
