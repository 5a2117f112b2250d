//! Manifold-constrained hyper-connections, <https://arxiv.org/abs/2512.24880>: the residual is several streams,
//! `[1, new, streams, width]`. A block reads a mix of them and adds to each, while they are mixed among themselves.

use lanecast_base::Result;
use lanecast_ir::{DType, Expr, Float, Math, Op, RareOp, dims};
use lanecast_nn::{Keys, Normalizer, Scope, Value, op, project, tabulate};

pub struct HyperConnections {
    pub streams: usize,
    rounds: usize,
    epsilon: f32,
    norm: Normalizer,
}

impl HyperConnections {
    pub fn read(keys: &Keys, norm: Normalizer) -> Result<Self> {
        Ok(Self {
            streams: keys.count("hc_mult", RareOp::MAX_SIDE)?,
            rounds: keys.count("hc_sinkhorn_iters", 100)?,
            epsilon: keys.need("hc_eps")?,
            norm,
        })
    }

    /// Each of the steps before the block, beside it and after it is one kernel.
    pub fn around(&self, weights: &Scope, x: Value, block: &dyn Fn(Value) -> Result<Value>) -> Result<Value> {
        let streams = self.streams;
        let logits = self.logits(weights, x, 3, (2 + streams) * streams)?;
        let [pre, post, comb] = logits.split([streams, streams, streams * streams])?;
        let sinkhorn = RareOp::Sinkhorn { rounds: self.rounds, epsilon: Float(self.epsilon) };
        let comb = op(Op::Rare(sinkhorn), &[comb.reshape(&dims![x.size(1), streams, streams])?])?;
        let y = block(self.mix(pre, x)?)?;

        let [zero, token, to, col] = &std::array::from_fn(Expr::index);
        let added = post.at([zero, token, to]).sigmoid() * 2.0 * y.at([zero, token, col]);
        let kept = |from: Expr| comb.at([token, &from, to]) * x.at([zero, token, &from, col]);
        tabulate(DType::F32, &x.shape(), (0..streams as i32).fold(added, |sum, from| sum + kept(from.into())))
    }

    /// One stream, after the last layer.
    pub fn join(&self, weights: &Scope, x: Value) -> Result<Value> {
        self.mix(self.logits(weights, x, 1, self.streams)?, x)
    }

    /// Each of the `parts` has a scale of its own.
    fn logits(&self, weights: &Scope, x: Value, parts: usize, outputs: usize) -> Result<Value> {
        let width = self.streams * x.width();
        let all = self.norm.plain(x.reshape(&dims![1, x.size(1), width])?)?;
        let products = project(all, weights.matrix("fn", &[outputs, width])?)?;
        let part = (Expr::index(2) / self.streams as i32).minimum(parts as i32 - 1);
        let scaled = products.expr() * weights.constant("scale", &[parts])?.at([part]);
        tabulate(DType::F32, &products.shape(), scaled + weights.constant("base", &[outputs])?)
    }

    fn mix(&self, logits: Value, x: Value) -> Result<Value> {
        let [zero, token, col] = &std::array::from_fn(Expr::index);
        let term =
            |from: Expr| (logits.at([zero, token, &from]).sigmoid() + self.epsilon) * x.at([zero, token, &from, col]);
        let sum = (1..self.streams as i32).fold(term(0.into()), |sum, from| sum + term(from.into()));
        tabulate(DType::F32, &dims![1, x.size(1), x.width()], sum)
    }
}
