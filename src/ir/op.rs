//! The closed set of operations. `infer` holds the shape rule of each.

use std::fmt;

use lanecast_io::weight::Weight;
use ndarray::{ArcArray, IxDyn};

use super::{
    AttentionForm, Bindings, Conv, DType, Dim, Float, Formula, GradientOp, LinearAttention, MatMul, Name, Norm, RareOp,
    Recurrence, Reducer, Rope, Scalar, WithEpilogue,
};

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

/// How a KV cache is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    F32,
    /// Two to a word, which needs no optional GPU feature.
    F16,
    BF16,
    /// Each 32 columns are an f32 scale and signed codes of this many bits, 8 or 4.
    Codes(usize),
}

impl Storage {
    /// Whether a GPU may round the activations of a graph with such a cache.
    pub fn is_coarse(self) -> bool {
        matches!(self, Self::F16 | Self::Codes(_))
    }

    /// What it is read as.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::Codes(_) => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
        }
    }
}

/// An element that the host knows, perhaps in terms of the symbols.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Number {
    Int(Dim),
    Float(Float),
    Double(u64),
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
            Self::Double(bits) => Some(Scalar::Double(*bits)),
        }
    }

    pub fn at(&self, bindings: Bindings) -> Scalar {
        match self {
            Self::Int(dim) => Scalar::Int(dim.at(bindings)),
            Self::Float(value) => Scalar::Float(*value),
            Self::Double(bits) => Scalar::Double(*bits),
        }
    }
}

impl From<Scalar> for Number {
    fn from(value: Scalar) -> Self {
        match value {
            Scalar::Int(value) => Self::Int(Dim::int(value)),
            Scalar::Float(value) => Self::Float(value),
            Scalar::Double(bits) => Self::Double(bits),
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
    Slice {
        axis: usize,
        start: Dim,
        length: Dim,
    },
    Expand(Vec<Dim>),
    /// Floats as F32, which is how they are computed anyway.
    Widen,
}

/// The axis of `[batch, heads, tokens, width]` along which a state grows.
pub const TOKEN_AXIS: usize = 2;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Given by the caller as elements of `stored`, and kept until it is given again.
    Input {
        name: Name,
        ty: Type,
        stored: DType,
    },
    /// A KV cache: what `Graph::updates[index]` was after the last step, cut to the first `past` tokens.
    State {
        index: usize,
        ty: Type,
        storage: Storage,
    },
    /// What `Graph::updates[index]` was after the last step, or zeros if there is no past.
    Recurrent {
        index: usize,
        ty: Type,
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
    /// `table, indices`: rows of a matrix. A negative index counts from the end. The passes leave this op
    /// and the next only where the matrix is a constant.
    Gather,
    /// `x, weight, bias?, norm_weight?`: `x` times the transpose of a matrix.
    MatMul(MatMul),
    /// `scores`, `[tokens, experts]`, to the I32 indices of the `chosen` best of each token, best first, and their
    /// softmax weights. If `normalized`, the softmax is over those alone.
    Route {
        chosen: usize,
        normalized: bool,
    },
    /// `x, stack, choices, bias?`: as `MatMul`, by the one of `count` stacked matrices that each of a `Route`'s choices
    /// names. `x` is `[tokens, chosen or 1, cols]`.
    Experts {
        attrs: MatMul,
        count: usize,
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
    /// `x, norm_weight?, bias?`
    Norm(Norm),
    /// `a, b, norm_weight?, bias?` to the norm of `a + b`, and `a + b`.
    AddNorm(Norm),
    WithEpilogue(Box<WithEpilogue>),
    /// `x, cos, sin`, with tables that broadcast to `[batch, tokens, angles]`.
    Rope(Rope),
    /// `state, x`: their concatenation along the tokens, written in place.
    Append,
    /// `q, k, v, cos, sin, keys, values, norm_weights?` to `rope(q)`, `append(keys, rope(k))`, `append(values, v)`.
    /// With `epsilons`, an RMSNorm of the heads of `q` and of `k` comes first, and `norm_weights` is `[2, width]`.
    RopeAppend {
        rope: Rope,
        epsilons: Option<[Float; 2]>,
    },
    /// `q, k, v`, each `[batch, heads, tokens, width]`, and then the extras.
    Attention(AttentionForm),
    /// `q, k, v` as above, the state `[batch, heads, k's width, v's width]` and the optional inputs, to the
    /// result and the new state. Neighbouring heads share a head of whichever has fewer.
    LinearAttention(LinearAttention),
    /// `x, weights, bias, states, lengths` to the hidden state of each step, `[steps, directions, batch, hidden]`, and the
    /// last states. `x` is what the inputs add to the gates, `[steps, batch, directions, gates * hidden]`, and the next
    /// two are what the hidden state adds: `[directions, hidden, gates * hidden]` and `[directions, gates * hidden]`.
    /// `states` is `[1 or 2, directions, batch, hidden]`. Past its length, an I32, a row keeps its state and gives zeros.
    Recurrence(Recurrence),
    Rare(RareOp),
    Gradient(GradientOp),
    /// In the first trip of a loop its input, and after that what the loop's `Repeat` has been given for it. See `loops`.
    Carried {
        id: usize,
        index: usize,
    },
    /// `carried.., next.., collected..`, with that many of each of the first two, to the last carried values and a stack
    /// of each collected one. The first that is carried counts the trips.
    Repeat {
        trips: Dim,
        carried: usize,
    },
    /// `logits, settings, tokens?`: draws a token from each row of logits. The last is the one at `position`, and is
    /// also written over the first of `tokens`, where the next step finds it. See `Sampling`.
    ///
    /// With two more inputs, `bias` and `allowed`, it first changes the logits as `Penalties` tells. For that the
    /// session keeps all `tokens`, as it does a KV cache.
    Sample {
        position: Dim,
    },
}

impl Op {
    pub fn formula(&self) -> Option<&Formula> {
        match self {
            Self::Map { formula, .. } | Self::Reduce { formula, .. } => Some(formula),
            Self::WithEpilogue(fused) => Some(&fused.formula),
            _ => None,
        }
    }

    /// The same op with other sizes. It is one that a decoder is written with, and not one that a pass makes.
    pub fn resized(&self, size: &dyn Fn(&Dim) -> Dim) -> Self {
        let all = |sizes: &mut [Dim]| sizes.iter_mut().for_each(|own| *own = size(own));
        let mut op = self.clone();
        match &mut op {
            Self::Input { ty, .. } | Self::State { ty, .. } | Self::Recurrent { ty, .. } => all(&mut ty.shape),
            Self::Literal { values, .. } => {
                *values = values.map(|value| value.dim().map_or(value.clone(), |dim| size(dim).into())).into();
            }
            Self::Map { formula, ty } => {
                *formula = formula.resized(size);
                all(&mut ty.shape);
            }
            Self::Reduce { formula, ty, over, .. } => {
                *formula = formula.resized(size);
                all(&mut ty.shape);
                all(over);
            }
            Self::View(View::Reshape(shape) | View::Expand(shape)) => all(shape),
            Self::View(View::Slice { start, length, .. }) => [*start, *length] = [size(start), size(length)],
            Self::Attention(form) => form.offset = size(&form.offset),
            _ => {}
        }
        op
    }

    pub fn without_epilogue(&self) -> &Self {
        if let Self::WithEpilogue(fused) = self { &fused.op } else { self }
    }

    /// Whether it can be the op of a `WithEpilogue`.
    pub fn takes_epilogue(&self) -> bool {
        matches!(self, Self::MatMul(_) | Self::BatchMatMul | Self::Conv(_) | Self::Reduce { .. } | Self::Norm(_))
    }
}
