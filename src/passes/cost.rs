//! Whether the fusions that can lose are worth it. No other code weighs a device or a width.

use crate::graph::{Binary, Graph, Op, Step, Term, Unary, Value};

/// As much of a device as the model tells apart.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Hardware {
    DiscreteGpu,
    /// Integrated, emulated or, as in a browser, not told.
    #[default]
    Other,
}

/// Whether products with `rows` outputs in all should do the RMSNorm of their input, `width` wide.
///
/// That saves a dispatch in which one workgroup walks the whole width, and costs each of the products'
/// workgroups a second reduction. The limits follow what others have published, not measurements of these
/// kernels: a loss on Apple's GPUs, and on an H200 a loss at a width of 896 and a gain from 1,536.
pub fn norm_belongs_in_products(hardware: Hardware, width: usize, rows: usize) -> bool {
    // A feed-forward block has up to this many rows for each column. A vocabulary has far more.
    const MAX_ROWS_PER_COLUMN: usize = 12;
    hardware == Hardware::DiscreteGpu && width >= 1536 && rows <= MAX_ROWS_PER_COLUMN * width
}

/// Whether computing a Map again for each reader beats a dispatch that stores it: it is short, plain
/// arithmetic on positions and constants.
pub fn is_cheaper_than_a_read(graph: &Graph, map: Value) -> bool {
    const MAX_STEPS: usize = 32;
    let Op::Map { formula, .. } = graph.op(map) else { return false };
    let is_plain = |step: &Step| match step.term {
        Term::Unary(op, _) => matches!(op, Unary::Neg | Unary::Abs),
        Term::Binary(op, ..) => {
            op != Binary::Pow && !(matches!(op, Binary::Div | Binary::Rem) && step.dtype.bytes() == 8)
        }
        _ => true,
    };
    let is_constant = |&input: &Value| matches!(graph.op(graph.base(input)), Op::Constant { .. } | Op::Literal { .. });
    formula.steps().len() <= MAX_STEPS
        && formula.steps().iter().all(is_plain)
        && graph.inputs(map).iter().all(is_constant)
}
