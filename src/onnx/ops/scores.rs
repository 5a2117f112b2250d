//! What the attention ops share: their caches, and the scores that some give as an output.

use lanecast_base::{Result, ensure, error};
use lanecast_ir::{AttentionForm, DType, Dim, Expr, Extras, Float, Graph, Math, Op, Reducer, TOKEN_AXIS, Value, dims};

use super::elementwise::is_exactly;
use super::reduce::SAME;
use crate::call::{Call, Operand};

/// An attention whose tensors are `[batch, heads, tokens, width]`.
pub struct Attending {
    pub attrs: AttentionForm,
    pub qkv: [Value; 3],
    pub extras: Extras<Value>,
}

/// How far the scores have come.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum ScoreStage {
    Scaled,
    Capped,
    Masked,
    Normalized,
}

impl Attending {
    /// Reads `scale`, for which zero is the default too. Every query sees every key.
    pub fn new(call: &mut Call, qkv: [Value; 3]) -> Result<Self> {
        let [.., width] = call.axes::<4>(qkv[0])?;
        let by_width = 1.0 / (width.fixed().unwrap_or(1) as f32).sqrt();
        let scale = call.float("scale")?.filter(|&scale| scale != 0.0).unwrap_or(by_width);
        Ok(Self { attrs: AttentionForm::full(scale), qkv, extras: Extras::NONE })
    }

    pub fn read_softcap(&mut self, call: &mut Call) -> Result<()> {
        self.attrs.softcap = call.float("softcap")?.filter(|&cap| cap > 0.0).map(Float);
        Ok(())
    }

    /// Gives each row of the batch an offset and a count of valid keys, as expressions in `Expr::index(0)`.
    pub fn set_rows(&mut self, graph: &mut Graph, offset: Expr, keys: Expr) -> Result<()> {
        let shape = dims![&graph.shape(self.qkv[0])[0], 2];
        self.extras.rows = Some(graph.tabulate(DType::I32, &shape, Expr::index(1).equals(0).select(offset, keys))?);
        Ok(())
    }

    pub fn add_mask(&mut self, graph: &mut Graph, mask: Value) -> Result<()> {
        self.extras.mask = Some(self.extras.mask.map_or(Ok(mask), |other| graph.map(other + mask))?);
        Ok(())
    }

    pub fn output(&self, graph: &mut Graph) -> Result<Value> {
        if graph.dtype(self.qkv[0]) != DType::F64 {
            return graph.attention(self.attrs.clone(), self.qkv, self.extras);
        }
        let weights = self.scores(graph, ScoreStage::Normalized, f32::NEG_INFINITY)?;
        shared_matmul(graph, weights, self.qkv[2])
    }

    /// `[batch, heads, queries, keys]`. The Attention op never stores them, so they are computed apart from it.
    /// A key that a query does not see has the score `hidden`.
    pub fn scores(&self, graph: &mut Graph, stage: ScoreStage, hidden: f32) -> Result<Value> {
        let Self { attrs, extras, .. } = self;
        let [q, k, _] = self.qkv;
        let keys = graph.transpose(k, &[0, 1, 3, 2])?;
        let products = shared_matmul(graph, q, keys)?;
        let dtype = graph.dtype(q);
        let shape = graph.sizes(products);
        let mut score = products * attrs.scale.0;
        if let Some(Float(cap)) = attrs.softcap.filter(|_| stage >= ScoreStage::Capped) {
            score = (score / cap).tanh() * cap;
        }
        if stage >= ScoreStage::Masked {
            score =
                self.sees(&shape[3]).select(extras.mask.into_iter().fold(score, |score, mask| score + mask), hidden);
        }
        let scores = graph.tabulate(dtype, &shape, score)?;
        if stage < ScoreStage::Normalized {
            return Ok(scores);
        }
        let sink = extras.sinks.map_or(f32::NEG_INFINITY.into(), |sinks| sinks.at([Expr::index(1)]));
        let peak = graph.over(scores, &[3], Reducer::Max, SAME)?.maximum(&sink);
        let weigh = |score: Expr| is_exactly(score.clone(), f32::NEG_INFINITY).select(0, (score - &peak).exp());
        let weights = graph.map(weigh(scores.into()))?;
        let total = graph.over(weights, &[3], Reducer::Sum, SAME)? + weigh(sink.clone());
        graph.map_to(dtype, total.equals(0).select(0, weights / &total))
    }

    fn sees(&self, keys: &Dim) -> Expr {
        let row = |rows: Value| [0, 1].map(|col| rows.at([Expr::index(0), col.into()]));
        let [offset, valid] = self.extras.rows.map_or([&self.attrs.offset, keys].map(Expr::from), row);
        let position = Expr::index(2) + offset;
        let ahead = Expr::index(3) - if self.extras.rows.is_some() { position.minimum(&valid - 1) } else { position };
        let reaches = [(self.attrs.before, -&ahead), (self.attrs.after, ahead)].into_iter();
        let within = reaches.filter_map(|(reach, distance)| Some(distance.less_or_equal(Dim::from(reach?))));
        within.fold(Expr::index(3).less(valid), |sees, within| sees & within)
    }
}

/// Each head of `x` times the head of `shared` that its group has in common.
fn shared_matmul(graph: &mut Graph, x: Value, shared: Value) -> Result<Value> {
    let own = graph.sizes(x);
    let common = graph.sizes(shared);
    let group = own[1].checked_div(&common[1]).unwrap_or_default();
    let rows = graph.reshape(x, &dims![&own[0], &common[1], group * &own[2], &own[3]])?;
    let products = graph.add(Op::BatchMatMul, &[rows, shared])?;
    graph.reshape(products, &[&own[..3], &common[3..]].concat())
}

/// The cache at `input`, to which `x` will be added.
pub fn past(call: &mut Call, input: usize, x: Value) -> Result<Option<Value>> {
    let own = call.axes::<4>(x)?;
    let Some(Operand::Past { index, shape, storage }) = call.peek(input).cloned() else {
        let Some(past) = call.optional(input)? else { return Ok(None) };
        let [_, _, length, _] = call.axes(past)?;
        call.common_type(&[past, x])?;
        return call.expect_shape(past, "past", &dims![&own[0], &own[1], length, &own[3]]).map(|()| Some(past));
    };
    call.operand(input);
    let declared = |axis: usize| shape.as_ref()?.get(axis)?.size();
    let fits = [1, 3].into_iter().all(|axis| declared(axis).is_none_or(|size| own[axis].is(size.cast_signed())));
    ensure!(fits, InvalidModel, "its past is declared as {:?}, which does not fit {own:?}", shape.unwrap_or_default());
    call.graph.state_for(x, index, storage).map(Some)
}

/// The pasts at `input` and the one after it, for `keys` and `values`.
pub fn pasts(call: &mut Call, input: usize, [keys, values]: [Value; 2]) -> Result<Option<[Value; 2]>> {
    match (past(call, input, keys)?, past(call, input + 1, values)?) {
        (Some(keys), Some(values)) => Ok(Some([keys, values])),
        (None, None) => Ok(None),
        _ => Err(error!(InvalidModel, "it needs both a past key and a past value, or neither")),
    }
}

pub fn appended(graph: &mut Graph, pasts: Option<[Value; 2]>, new: [Value; 2]) -> Result<[Value; 2]> {
    let Some(pasts) = pasts else { return Ok(new) };
    Ok([graph.concat(&[pasts[0], new[0]], TOKEN_AXIS)?, graph.concat(&[pasts[1], new[1]], TOKEN_AXIS)?])
}

/// A cache of `capacity` tokens: the past up to `start`, then `x`, then the past again or zeros. `start`
/// may depend on the row of the batch, `Expr::index(0)`.
pub fn written(
    graph: &mut Graph,
    past: Option<Value>,
    x: Value,
    start: &Expr,
    capacity: &Dim,
    keeps_rest: bool,
) -> Result<Value> {
    let mut ty = graph.ty(x).clone();
    let mut at = Expr::position(4);
    let old =
        past.map_or(0.into(), |past| (at[TOKEN_AXIS].less(start) | i32::from(keeps_rest)).select(past.at(&at), 0));
    at[TOKEN_AXIS] = &at[TOKEN_AXIS] - start;
    let length = std::mem::replace(&mut ty.shape[TOKEN_AXIS], capacity.clone());
    graph.tabulate(ty.dtype, &ty.shape, at[TOKEN_AXIS].within(length).select(x.at(&at), old))
}
