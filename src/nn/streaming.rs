//! Causal blocks that take a stream a chunk at a time. Each keeps its last inputs as a state, so the chunks give what
//! the whole would. Convolutions are on `[batch, channels, time]`.

use lanecast_base::{Result, ensure};
use lanecast_ir::{DType, Dim, Expr, Math, Op, Reducer, Symbol, dims};

use crate::{Attention, Convolution, Heads, Rotary, Scope, Value, map, op, recurrent_state, reduce, tabulate, update};

/// What lies before the start of a stream.
#[derive(Clone, Copy, PartialEq)]
pub enum StreamStart {
    Zeros,
    Repeated,
}

/// `x` after its last `length` positions from earlier steps, along axis 2.
pub fn with_history(x: Value, length: usize, start: StreamStart) -> Result<Value> {
    if length == 0 {
        return Ok(x);
    }
    let mut shape = x.shape();
    let time = std::mem::replace(&mut shape[2], length.into());
    let past = recurrent_state(&shape)?;
    let at = Expr::position(shape.len());
    let mut own = at.clone();
    own[2] = &at[2] - Dim::from(length);
    let mut is_past = own[2].less(0);
    if start == StreamStart::Repeated {
        // A load before the start is one of the first.
        is_past = is_past & Expr::from(Dim::from(Symbol::Past)).greater(0);
    }
    shape[2] = &time + length;
    let joined = tabulate(DType::F32, &shape, is_past.select(past.at(at), x.at(own)))?;
    update(joined.slice(2, time, length)?);
    Ok(joined)
}

/// Of one chunk of a stream.
pub fn causal_conv(weights: &Scope, x: Value, dilation: usize) -> Result<Value> {
    let [_, _, taps] = weights.sizes("weight")?;
    let x = with_history(x, (taps - 1) * dilation, StreamStart::Zeros)?;
    Convolution { dilation, ..Convolution::PLAIN }.apply(weights, x)
}

/// Causal, with a stride of half its taps.
pub fn downsample(weights: &Scope, x: Value, start: StreamStart) -> Result<Value> {
    let [_, _, taps] = weights.sizes("weight")?;
    let stride = taps.div_ceil(2);
    let x = with_history(x, taps - stride, start)?;
    Convolution { stride, ..Convolution::PLAIN }.apply(weights, x)
}

/// A causal transposed convolution, whose taps are `overlap` strides. Each input is spread by one matmul, and the
/// spreads that overlap are added.
pub fn upsample(weights: &Scope, x: Value, overlap: usize) -> Result<Value> {
    let shape = x.shape();
    let sizes @ [inputs, per_input, taps] = weights.sizes("weight")?;
    let fits = shape[1] == inputs.into() && taps.is_multiple_of(overlap);
    ensure!(fits, InvalidModel, "{} is {sizes:?}, which cannot upsample {shape:?}", weights.name("weight"));
    let x = with_history(x, overlap - 1, StreamStart::Zeros)?;
    let weight = weights.table("weight", per_input.saturating_mul(taps))?;
    let stride = Dim::from(taps / overlap);
    let [_, channel, position, back] = &std::array::from_fn(Expr::index);
    let time = position / &stride + Dim::from(overlap - 1) - back;
    let tap = back * &stride + position % &stride;
    let (outputs, term) = match per_input {
        1 => (inputs, weight.at([channel, &tap]) * x.at([&0.into(), channel, &time])),
        _ => {
            let spread = op(Op::MatMul(Default::default()), &[x.transpose(&[0, 2, 1])?, weight.transpose(&[1, 0])?])?;
            (per_input, spread.at([0.into(), time, channel * Dim::from(taps) + tap]))
        }
    };
    let sum = reduce(Reducer::Sum, &dims![1, outputs, &shape[2] * stride], &dims![overlap], term)?;
    let Some(bias) = weights.optional("bias", &[outputs])? else { return Ok(sum) };
    map(sum.expr() + bias.at([channel]))
}

/// Causal self-attention on one chunk of a stream, with RoPE and a sliding window. `Symbol::Past` counts chunks.
///
/// The keys are kept unrotated, and rotated as if each chunk were the first, so that a stream can be of any length.
#[derive(Clone, Copy)]
pub struct StreamingAttention {
    /// How many positions each one sees, itself included.
    pub window: usize,
    pub rope_theta: f64,
    pub is_interleaved: bool,
}

impl StreamingAttention {
    /// As [`Attention::apply`].
    pub fn apply(self, weights: &Scope, heads: Heads, x: Value) -> Result<Value> {
        let kept = self.window - 1;
        let time = x.size(1).fixed().unwrap_or(0);
        let rotary = Rotary::plain(self.rope_theta, heads.width)?;
        let rotate = |x: Value, first: usize| {
            rotary.range(kept + time, &first.into(), &x.size(2))?.interleaved(self.is_interleaved).rotate(x)
        };
        let attention = Attention::new(heads).causal(kept).window(Some(self.window));
        let [q, k, v] = attention.project(weights, x)?;
        let k = with_history(k, kept, StreamStart::Zeros)?;
        let v = with_history(v, kept, StreamStart::Zeros)?;
        let q = rotate(q, kept)?;
        let k = rotate(k, 0)?;
        let is_filled = (Expr::index(0) + Dim::from(Symbol::Past) * time).greater_or_equal(Dim::from(kept));
        let attention =
            attention.bias(tabulate(DType::F32, &dims![kept + time], is_filled.select(0.0, f32::NEG_INFINITY))?);
        attention.output(weights, attention.attend(q, [k, v])?, x.width())
    }
}
