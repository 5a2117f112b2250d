//! The closed set of operations. `infer` holds the shape rule of each.

use std::fmt;
use std::hash::{Hash, Hasher};

use ndarray::ArrayD;

use super::{Dim, Expr};
use crate::weight::Weight;

/// What a value means. How a device stores it is the plan's business.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    F16,
    BF16,
    I32,
    I64,
}

impl DType {
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Type {
    pub dtype: DType,
    pub shape: Vec<Dim>,
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{:?}", self.dtype, self.shape)
    }
}

/// How the elements of a buffer are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    F32,
    /// Two to a word, which needs no optional GPU feature.
    F16,
}

/// A float attribute, compared by its bits.
#[derive(Clone, Copy, Debug)]
pub struct Float(pub f32);

impl PartialEq for Float {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Float {}

impl Hash for Float {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// The same elements, or some of them, in another arrangement.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum View {
    Reshape(Vec<Dim>),
    Transpose(Vec<usize>),
    Slice { axis: usize, start: Dim, length: Dim },
    Expand(Vec<Dim>),
}

/// The axis of `[batch, heads, tokens, width]` along which a state grows.
pub const TOKEN_AXIS: usize = 2;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Given by the caller, and kept until it is given again.
    Input {
        index: usize,
        ty: Type,
    },
    /// What `Graph::updates[index]` was after the last step, cut to the first `past` tokens.
    State {
        index: usize,
        ty: Type,
        storage: Storage,
    },
    Constant {
        weight: Weight,
        ty: Type,
    },
    /// Integers known on the host: shapes and the arithmetic on them.
    Literal {
        values: ArrayD<Dim>,
        dtype: DType,
    },

    /// Elementwise over inputs that broadcast together.
    Map {
        expr: Expr,
        dtype: DType,
    },
    View(View),
    Concat {
        axis: usize,
    },
    /// `table, indices`: rows of a constant.
    Gather,
    /// `x, weight`: `x` times the transpose of a constant. If `gated`, the weight's rows are gate
    /// and up in turn, and each output is `silu(gate) * up`.
    MatMul {
        gated: bool,
    },
    /// `x, gain`: RMSNorm over the last axis.
    Norm {
        epsilon: Float,
    },
    /// `a, b, gain` to the norm of `a + b`, and `a + b`.
    AddNorm {
        epsilon: Float,
    },
    /// `x, cos, sin`, with a row of the tables for each token. Pairs are neighbours if
    /// `interleaved`, else half the rotated width apart; elements past that width pass through.
    Rope {
        interleaved: bool,
    },
    /// `state, x`: their concatenation along the tokens, written in place.
    Append,
    /// `q, k, v, cos, sin, keys, values` to `rope(q)`, `append(keys, rope(k))`, `append(values, v)`.
    RopeAppend {
        interleaved: bool,
    },
    /// `q, k, v`, each `[batch, heads, tokens, width]`. With an offset, query `i` sees key `j`
    /// when `j <= i + offset`; without one it sees all.
    Attention {
        scale: Float,
        causal_offset: Option<Dim>,
    },
    /// `logits, settings, tokens`: draws the token at `position` and writes it over the first of
    /// `tokens`, where the next step finds it. See `Sampling`.
    Sample {
        position: Dim,
    },
}
