//! The closed set of operations. `infer` holds the shape rule of each.

use std::fmt;

use ndarray::{ArcArray, IxDyn};

use super::{Bindings, DType, Dim, Float, Formula, Reducer, Scalar};
use crate::weight::Weight;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Type {
    pub dtype: DType,
    pub shape: Vec<Dim>,
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// How a state is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    F32,
    /// Two to a word, which needs no optional GPU feature.
    F16,
}

impl Storage {
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
        }
    }
}

/// An element that the host knows, perhaps in terms of the symbols.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Number {
    Int(Dim),
    Float(Float),
}

pub type Numbers = ArcArray<Number, IxDyn>;

impl Number {
    pub fn dim(&self) -> Option<&Dim> {
        if let Self::Int(dim) = self { Some(dim) } else { None }
    }

    /// Its value, if that is the same in every run.
    pub fn scalar(&self) -> Option<Scalar> {
        match self {
            Self::Int(dim) => dim.as_int().map(Scalar::Int),
            Self::Float(value) => Some(Scalar::Float(*value)),
        }
    }

    pub fn at(&self, bindings: Bindings) -> Scalar {
        match self {
            Self::Int(dim) => Scalar::Int(dim.at(bindings)),
            Self::Float(value) => Scalar::Float(*value),
        }
    }
}

impl From<Scalar> for Number {
    fn from(value: Scalar) -> Self {
        match value {
            Scalar::Int(value) => Self::Int(Dim::int(value)),
            Scalar::Float(value) => Self::Float(value),
        }
    }
}

impl From<Dim> for Number {
    fn from(dim: Dim) -> Self {
        Self::Int(dim)
    }
}

impl From<f32> for Number {
    fn from(value: f32) -> Self {
        Self::Float(Float(value))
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

/// Over the last axis: LayerNorm if `centered`, else RMSNorm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Norm {
    pub epsilon: Float,
    pub centered: bool,
}

/// Output `o` meets input `o * stride + tap * dilation - padding` on each of three spatial axes.
/// If `transposed`, the two trade places.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    pub groups: usize,
    pub strides: [usize; 3],
    pub dilations: [usize; 3],
    pub padding: [Dim; 3],
    pub output: [Dim; 3],
    pub transposed: bool,
}

/// Query `i` stands at position `i + offset` among the keys. One that sees no key gives zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub scale: Float,
    /// Scores become `softcap * tanh(score / softcap)`, before the mask is added.
    pub softcap: Option<Float>,
    pub offset: Dim,
    /// How many keys before and after its position a query sees; `None` is all. Causal is none after.
    pub before: Option<usize>,
    pub after: Option<usize>,
    /// Which of `Extras` follow the queries, keys and values.
    pub extras: Extras<()>,
}

/// The optional inputs of an attention, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extras<T> {
    /// `[batch, 2]` of I32: for each row an offset, in place of the op's, and how many of its keys are valid.
    /// A query past those is padding, and stands at the last of them.
    pub rows: Option<T>,
    /// Added to the scores. It broadcasts to `[batch, heads, queries, keys]`; minus infinity hides a key.
    pub mask: Option<T>,
    /// `[heads]`: a score that joins the softmax and has no value.
    pub sinks: Option<T>,
}

impl<T> Extras<T> {
    pub const NONE: Self = Self { rows: None, mask: None, sinks: None };

    /// Hands out `inputs` to those that are present.
    pub fn take<U>(&self, inputs: impl IntoIterator<Item = U>) -> Extras<U> {
        let mut inputs = inputs.into_iter();
        let mut next = |present: &Option<T>| present.as_ref().and_then(|_| inputs.next());
        Extras { rows: next(&self.rows), mask: next(&self.mask), sinks: next(&self.sinks) }
    }
}

impl Attention {
    /// Every query sees every key.
    pub fn full(scale: f32) -> Self {
        Self { scale: Float(scale), softcap: None, offset: Dim::ZERO, before: None, after: None, extras: Extras::NONE }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Given by the caller as elements of `stored`, and kept until it is given again.
    Input {
        index: usize,
        ty: Type,
        stored: DType,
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
    /// Known on the host: shapes, scalars and the arithmetic on them.
    Literal {
        values: Numbers,
        dtype: DType,
    },

    /// The formula at each position of `ty`. Since it can load from anywhere, it also pads, tiles and gathers.
    Map {
        formula: Formula,
        ty: Type,
    },
    /// The formula at each position of `ty` followed by `over`, reduced over the latter.
    Reduce {
        formula: Formula,
        ty: Type,
        over: Vec<Dim>,
        reducer: Reducer,
    },
    /// Each element reduced with all before it on the last axis.
    Cumulate(Reducer),
    /// `data, indices, updates`: each update replaces, or is reduced into, the element of `data` with
    /// that row-major index. An index that is out of range is passed over.
    Scatter(Option<Reducer>),
    /// The I32 indices that put the last axis in order. Equal elements keep theirs.
    Sort {
        descending: bool,
    },
    /// `boxes, counts, limit, threshold`: greedy non-maximum suppression. Of each row of
    /// `[rows, boxes, 4]` corners, best first, it looks at the first `counts[row]`, and flags up to `limit`.
    Suppress,
    View(View),
    Concat {
        axis: usize,
    },
    /// `table, indices`: rows of a constant. A negative index counts from the end.
    Gather,
    /// `x, weight`: `x` times the transpose of a constant. If `gated`, the weight's rows are gate
    /// and up in turn, and each output is `silu(gate) * up`.
    MatMul {
        gated: bool,
    },
    /// `[.., m, k]` times `[.., k, n]`, with equal leading axes. Integers narrower than I32 give I32.
    BatchMatMul,
    /// `x, weight, bias?`, as `[batch, channels, d, h, w]` and `[outputs, channels / groups, d, h, w]`.
    /// Integers give I32.
    Conv(Box<Conv>),
    /// Over the last axis.
    Softmax {
        log: bool,
    },
    /// `x, gain?, bias?`
    Norm(Norm),
    /// `a, b, gain?, bias?` to the norm of `a + b`, and `a + b`.
    AddNorm(Norm),
    /// `x, cos, sin`, with tables that broadcast to `[batch, tokens, pairs]`. Pairs are neighbours if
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
    /// `q, k, v`, each `[batch, heads, tokens, width]`, and then the extras.
    Attention(Attention),
    /// `logits, settings, tokens`: draws the token at `position` and writes it over the first of
    /// `tokens`, where the next step finds it. See `Sampling`.
    Sample {
        position: Dim,
    },
}
