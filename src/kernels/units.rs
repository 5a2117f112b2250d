//! Gives a kernel the units of a weight, whatever its formats.

use super::builder::Kernel;
use super::{BufferId, wgsl};
use crate::encoding::{Conversion, Encoding, NBits, UNIT, Zeros};
use crate::graph::Dim;
use crate::weight::Packing;

/// As many rows of a repacked weight as fit in one binding.
#[derive(Clone, Debug)]
pub struct WeightPart {
    pub rows: std::ops::Range<usize>,
    pub cols: usize,
    pub packing: Packing,
    pub buffer: BufferId,
    /// It holds `encoding::GRIDS`, if a format needs them.
    pub grids: Option<BufferId>,
}

impl WeightPart {
    /// Of that many rows, on average.
    pub(super) fn bytes(&self, rows: usize) -> Dim {
        Dim::int((self.packing.bytes * rows as u64 / self.rows.len() as u64).cast_signed())
    }
}

macro_rules! decoders {
    ($($name:literal)*) => { [$(($name, wgsl!("units/", $name))),*] };
}

const DECODERS: [(&str, &str); 28] = decoders!(
    "f32" "half" "nbits" "q4_0" "q4_1" "q5_0" "q5_1" "q8_0" "q2_k" "q3_k" "q4_k" "q5_k" "q6_k" "iq1_s" "iq1_m" "iq2_xxs"
    "iq2_xs" "iq2_s" "iq3_xxs" "iq3_s" "iq4_nl" "iq4_xs" "tq1_0" "tq2_0" "mxfp4" "nvfp4" "q1_0" "q2_0"
);

impl Kernel {
    /// Provides `unit(row, index)`, `COLS`, `UNITS` and `p.rows`.
    pub fn units(self, part: &WeightPart) -> Self {
        let Packing { members, in_turn, .. } = &part.packing;
        let names: Vec<_> = members.iter().map(|member| format!("{:?}", member.encoding).to_lowercase()).collect();
        let mut kernel = self
            .variant(&names.join("+"))
            .code(wgsl!("lib/unit"))
            .constant("COLS", part.cols)
            .constant("UNITS", part.cols.div_ceil(UNIT))
            .parameter("rows", part.rows.len())
            .array("planes", "vec4u", part.buffer, false);
        if let Some(grids) = part.grids {
            kernel = kernel.code(wgsl!("lib/grids")).array("grids", "u32", grids, false);
        }
        let (mut body, mut first) = (String::new(), 0);
        for (index, member) in members.iter().enumerate().rev() {
            let (decoder, mut arguments) = call(member.encoding);
            for (plane, start) in member.starts.iter().enumerate() {
                kernel = kernel.parameter(&format!("plane{index}_{plane}"), (start / 16) as usize);
                arguments += &format!(", p.plane{index}_{plane}");
            }
            if !member.encoding.is_float() {
                kernel = kernel.library(wgsl!("lib/codes"));
            }
            kernel = DECODERS
                .iter()
                .filter(|(name, _)| *name == decoder)
                .fold(kernel, |kernel, (_, code)| kernel.library(code));
            let (is_own, row) = match index {
                _ if *in_turn => ("any_row % 2u == 1u".into(), "any_row / 2u".into()),
                0 => (String::new(), "any_row".into()),
                _ => {
                    first += member.rows.len();
                    kernel = kernel.parameter(&format!("member{index}"), part.rows.len() - first);
                    (format!("any_row >= p.member{index}"), format!("any_row - p.member{index}"))
                }
            };
            let decode = format!("let row = {row}; return unit_{decoder}({arguments});");
            body += &if index == 0 { decode } else { format!("if {is_own} {{ {decode} }} ") };
        }
        kernel.code(&format!("fn unit(any_row: u32, index: u32) -> Unit {{ {body} }}"))
    }
}

/// A decoder's name, and its arguments before the planes.
fn call(encoding: Encoding) -> (String, String) {
    match encoding {
        Encoding::F32 | Encoding::Raw(_) => ("f32".into(), "row, index".into()),
        Encoding::F16 | Encoding::BF16 => ("half".into(), format!("row, index, {}", encoding == Encoding::BF16)),
        Encoding::Blocks(format) => {
            let grid = format.grid.map(|start| format!(", {}u", start / 4)).unwrap_or_default();
            (format.name.to_lowercase(), format!("row * UNITS + index{grid}"))
        }
        Encoding::NBits(NBits { bits, block, signed, scales, zeros, .. }) => {
            let kind = |floats: Conversion| format!("{floats:?}");
            let (zeros, zero) = match zeros {
                Zeros::Constant(zero) => ("CONSTANT".into(), zero),
                Zeros::Packed => ("PACKED".into(), 0),
                Zeros::Floats(floats) => (kind(floats), 0),
            };
            let blocks = format!("Blocks({bits}u, {block}u, {signed}, {}, {zeros}, {zero}.0)", kind(scales));
            ("nbits".into(), format!("row, index, {blocks}"))
        }
    }
}
