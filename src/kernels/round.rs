//! Quantizes activations to int8 or f16, for the matmuls that take them so.

use lanecast_io::encoding::UNIT;
use lanecast_ir::Float;

use super::builder::Kernel;
use super::minify::matrix_wgsl;
use super::{Dispatch, Rounding, Target, TensorView, wgsl};

/// An RMSNorm's epsilon and norm weight.
pub type InputNorm<'a> = Option<(Float, &'a TensorView)>;

impl Rounding {
    /// The type in which a matmul reads its activations, and the words of one.
    pub(super) fn piece(self) -> (&'static str, usize) {
        if self == Self::F16 { ("vec4h", 2) } else { ("vec4u", 4) }
    }

    /// How many words a row of that many columns becomes.
    pub fn words(self, cols: usize) -> usize {
        match self {
            Self::None => cols,
            Self::Int8 => 12 * cols.div_ceil(UNIT),
            Self::F16 => 18 * cols.div_ceil(UNIT),
            Self::Matrix { parts, .. } => 32 * steps(cols, parts) + 4,
        }
    }
}

/// Of two units each, or of one in two parts.
fn steps(cols: usize, parts: usize) -> usize {
    (cols.div_ceil(UNIT) * parts).div_ceil(2)
}

/// `x` is `[rows, cols]`, and `y` has rows of `Rounding::words`.
pub fn round(target: &Target, rounding: Rounding, norm: InputNorm, x: &TensorView, y: &TensorView) -> Dispatch {
    let cols = x.width();
    let threads = |cols_each: usize| cols.div_ceil(cols_each).next_power_of_two().clamp(32, 256) as u32;
    let kernel = match rounding {
        Rounding::Matrix { parts, .. } => Kernel::new("round_matrix", threads(8), matrix_wgsl!("round_matrix"))
            .matrix_layout(cols, parts)
            .write_pieces(y, ("vec2u", 2)),
        _ => Kernel::new("round", threads(UNIT), wgsl!("round")).operands(rounding).write_pieces(y, rounding.piece()),
    };
    kernel
        .input_norm(norm)
        .fixed_indices()
        .reductions(target)
        .library(wgsl!("lib/scalar"))
        .library(wgsl!("lib/peaks"))
        .code(wgsl!("lib/rounding"))
        .constant("COLS", cols)
        .read_quads("x", x)
        .launch([(&x.shape[0]).into(), 1.into(), 1.into()])
}

impl Kernel {
    /// Provides `Operand` and `rounded`, for int8 or f16.
    pub(super) fn operands(self, rounding: Rounding) -> Self {
        let kernel = self.library(wgsl!("lib/peaks"));
        match rounding {
            Rounding::Int8 => kernel.variant("int8").code(wgsl!("lib/operands_int8")),
            _ => kernel.variant("halves").with_f16().code(wgsl!("lib/operands_f16")),
        }
    }

    /// Provides the layout of activations for matrix units.
    pub(super) fn matrix_layout(self, cols: usize, parts: usize) -> Self {
        self.constant("STEPS", steps(cols, parts)).constant("PARTS", parts)
    }

    /// Provides `NORMED`, `EPSILON` and `weighted`.
    pub(super) fn input_norm(self, norm: InputNorm) -> Self {
        let (kernel, norm_weight) = match norm {
            Some((_, norm_weight)) => {
                (self.variant("normed").read_quads("norm_weight", norm_weight), " * norm_weight4(col)")
            }
            None => (self, ""),
        };
        kernel
            .constant("NORMED", norm.is_some())
            .constant("EPSILON", norm.map_or(1.0, |(epsilon, _)| epsilon.0))
            .code(&format!("fn weighted(col: u32, four: vec4f) -> vec4f {{ return four{norm_weight}; }}"))
    }
}
