//! The attributes of the ops that have several.

use super::{Dim, Expr, Float, Formula, Math, Op, Symbol, Type};

/// Over the last axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Norm {
    pub epsilon: Float,
    pub kind: NormKind,
}

/// What is under the root that divides a row, beside the epsilon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NormKind {
    /// The variance. The mean is taken off too.
    Layer,
    /// The mean of the squares.
    Rms,
    /// The sum of the squares.
    L2,
}

/// What a matmul with a weight does besides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MatMul {
    /// The weight's rows are gate and up in turn, and each output is this function of gate, times up.
    pub gate: Option<Gate>,
    /// The third input has an addend for each row of the weight.
    pub biased: bool,
    /// The epsilon of an RMSNorm that comes first. Its norm weight is the last input.
    pub norm: Option<Float>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gate {
    Silu,
    TanhGelu,
}

impl Gate {
    pub fn of(self, x: impl Math) -> Expr {
        match self {
            Self::Silu => x.silu(),
            Self::TanhGelu => x.tanh_gelu(),
        }
    }
}

/// An op and its epilogue: a formula that its kernel applies to each element as it stores it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WithEpilogue {
    pub op: Op,
    /// How many of the inputs are the op's. The rest are the formula's, but for the one at `result_input`.
    pub operands: usize,
    pub formula: Formula,
    /// The formula's input that is the op's result, reshaped to `ty`.
    pub result_input: usize,
    pub ty: Type,
}

impl WithEpilogue {
    /// The formula's inputs, from the node's `others` and the op's result.
    pub fn arguments<T: Clone>(&self, others: &[T], result: T) -> Vec<T> {
        let (before, after) = others.split_at(self.result_input);
        [before, &[result], after].concat()
    }
}

/// Pairs are neighbours if `interleaved`, else half the rotated width apart. Elements past that width pass through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rope {
    pub interleaved: bool,
    /// The tables have an angle for each column, and not for each pair.
    pub per_column: bool,
}

impl Rope {
    pub fn by_pairs(interleaved: bool) -> Self {
        Self { interleaved, per_column: false }
    }

    /// How many pairs it rotates with tables this wide.
    pub fn pairs(self, table_width: usize) -> usize {
        if self.per_column { table_width / 2 } else { table_width }
    }
}

/// For each token: `S *= exp(decay)`, `S += k ⊗ beta * (v - k S)`, and the result is `scale * q S`.
/// With no beta, the second step is `S += k ⊗ v`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinearAttention {
    pub scale: Float,
    /// An input `[batch, heads, tokens, 1 or the keys' width]`.
    pub has_decay: bool,
    /// An input `[batch, heads or 1, tokens, 1]`.
    pub has_beta: bool,
    /// An input `[2, heads]`, a factor and a bias. The decay is then `factor * softplus(input + bias)`.
    pub has_gates: bool,
    /// Beta is the sigmoid of its input.
    pub squashes_beta: bool,
    /// A third output, `[batch, tokens, heads, ..]`, has the state after each token.
    pub has_trail: bool,
}

impl LinearAttention {
    /// The decay, beta and gates among all of its inputs.
    pub fn optional<T: Copy>(&self, inputs: &[T]) -> [Option<T>; 3] {
        let mut rest = inputs.iter().copied().skip(4);
        [self.has_decay, self.has_beta, self.has_gates].map(|present| if present { rest.next() } else { None })
    }
}

/// As in ONNX, with its default activations and its order of the gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    Lstm,
    /// With `linear_before_reset`, as torch has it.
    Gru,
}

impl Cell {
    pub fn gates(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recurrence {
    pub cell: Cell,
    /// Whether the first direction goes backwards. A second always does.
    pub is_reversed: bool,
}

impl Recurrence {
    /// One workgroup does all of a step, which for a wider state is slower than a matmul.
    pub const MAX_HIDDEN: usize = 512;

    #[inline]
    pub fn is_backwards(self, direction: usize) -> bool {
        self.is_reversed || direction == 1
    }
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
pub struct AttentionForm {
    pub scale: Float,
    /// Scores become `softcap * tanh(score / softcap)`, before the mask is added.
    pub softcap: Option<Float>,
    pub offset: Dim,
    /// How many keys before and after its position a query sees; `None` is all. Causal is none after.
    pub before: Option<usize>,
    pub after: Option<usize>,
    /// The keys are in chunks of one more than `before`, and it sees none before its own chunk.
    pub is_chunked: bool,
    /// It sees `Symbol::Ahead` keys more than `after`, which is how an image's tokens see each other.
    pub sees_ahead: bool,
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
    /// `[heads]`: attention sinks, a score that joins the softmax and has no value.
    pub sinks: Option<T>,
    /// `[heads]`: ALiBi. A score falls by this much for each position between its query and its key.
    pub slopes: Option<T>,
}

impl<T> Extras<T> {
    pub const NONE: Self = Self { rows: None, mask: None, sinks: None, slopes: None };

    /// Hands out `inputs` to those that are present.
    pub fn take<U>(&self, inputs: impl IntoIterator<Item = U>) -> Extras<U> {
        let mut inputs = inputs.into_iter();
        let mut next = |present: &Option<T>| present.as_ref().and_then(|_| inputs.next());
        Extras { rows: next(&self.rows), mask: next(&self.mask), sinks: next(&self.sinks), slopes: next(&self.slopes) }
    }
}

impl AttentionForm {
    /// Of a head. The vector kernel has a thread for each four columns of the values.
    pub const MAX_WIDTH: usize = 512;

    /// Latent attention's keys are longer. That kernel holds the queries in workgroup memory, which bounds them.
    pub const MAX_KEY_WIDTH: usize = 640;

    /// Of a step's queries, on a cache.
    pub fn causal(scale: f32) -> Self {
        Self { offset: Symbol::Past.into(), after: Some(0), ..Self::full(scale) }
    }

    /// Every query sees every key.
    pub fn full(scale: f32) -> Self {
        Self {
            scale: Float(scale),
            softcap: None,
            offset: Dim::ZERO,
            before: None,
            after: None,
            is_chunked: false,
            sees_ahead: false,
            extras: Extras::NONE,
        }
    }
}
