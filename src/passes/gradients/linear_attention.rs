//! The gradients of linear attention and of the gated delta rule, as more linear attention.
//!
//! The state's gradient obeys the state's own recurrence backwards in time. So each gradient is a few scans, some of the
//! reversed sequence and some with keys and values in each other's place. They run on the forward kernels, and no state
//! is stored.

use lanecast_base::Result;
use lanecast_ir::{DType, Expr, Float, Graph, LinearAttention, Math, Op, Reducer, TOKEN_AXIS, Value, dims};

use super::Backward;
use super::attention::{repeat_heads, sum_heads};
use super::layers::of_rows;

/// Of `[batch, heads, tokens, width]`: for each token, what `x` has at another.
fn at_token(x: Value, token: Expr) -> Expr {
    x.at([Expr::index(0), Expr::index(1), token, Expr::index(3)])
}

fn token() -> Expr {
    Expr::index(TOKEN_AXIS)
}

fn next(graph: &mut Graph, x: Value) -> Result<Value> {
    graph.tabulate(DType::F32, &graph.sizes(x), at_token(x, token() + 1))
}

fn reversed(graph: &mut Graph, x: Value) -> Result<Value> {
    let shape = graph.sizes(x);
    graph.tabulate(DType::F32, &shape, at_token(x, -token() + (&shape[TOKEN_AXIS] - 1)))
}

/// States that start at zero, in one direction of time.
#[derive(Clone, Copy)]
struct Scans {
    decay: Value,
}

impl Scans {
    /// What `q` reads of the state once its token has been written.
    fn after(self, graph: &mut Graph, [q, k, v]: [Value; 3], beta: Option<Value>) -> Result<Value> {
        let shape = [&graph.shape(v)[..2], &dims![&graph.shape(k)[3], &graph.shape(v)[3]]].concat();
        let state = graph.zeros(&shape)?;
        let form = LinearAttention {
            scale: Float(1.0),
            has_decay: true,
            has_beta: beta.is_some(),
            has_gates: false,
            squashes_beta: false,
            has_trail: false,
        };
        graph.add(Op::LinearAttention(form), &Vec::from_iter([q, k, v, state, self.decay].into_iter().chain(beta)))
    }

    /// What it reads once the state has decayed, and before its token is written.
    fn before(self, graph: &mut Graph, [q, k, v]: [Value; 3], beta: Option<Value>) -> Result<Expr> {
        let q = next(graph, q)?;
        let early = self.after(graph, [q, k, v], beta)?;
        Ok(token().greater(0).select(at_token(early, token() - 1) * self.decay.exp(), 0.0))
    }

    /// What the delta rule finds missing of each value.
    fn errors(self, graph: &mut Graph, k: Value, v: Value, beta: Value) -> Result<Value> {
        let known = self.before(graph, [k, k, v], Some(beta))?;
        graph.map(v - known)
    }
}

impl Backward<'_> {
    pub(super) fn linear_attention(&mut self, form: LinearAttention) -> Result<()> {
        let Self { ref mut graph, inputs, y, dy, .. } = *self;
        let [Some(decay), beta, None] = form.optional(inputs) else { return Ok(()) };
        let v = inputs[2];
        let heads = graph.sizes(v).swap_remove(1);
        let is_by_head = |x: Value| graph.shape(x)[1] == heads && graph.shape(x)[3].is(1);
        let is_plain = is_by_head(decay) && beta.is_none_or(is_by_head) && !form.squashes_beta;
        if !is_plain || graph.real(graph.base(inputs[3])) != Some(0.0) {
            return Ok(());
        }
        let [q, k] = [repeat_heads(graph, inputs[0], &heads)?, repeat_heads(graph, inputs[1], &heads)?];
        let scaled = graph.map(dy * form.scale.0)?;
        let forwards = Scans { decay };
        let backwards = Scans { decay: next(graph, decay).and_then(|later| reversed(graph, later))? };

        // `u` is what is written beside each key. A name that ends in `_back` is of the reversed sequence.
        let errors = beta.map(|beta| forwards.errors(graph, k, v, beta)).transpose()?;
        let u = errors.zip(beta).map_or(Ok(v), |(errors, beta)| graph.map(errors * beta))?;
        let [q_back, k_back, u_back, dy_back] = [q, k, u, scaled].map(|x| reversed(graph, x));
        let [q_back, k_back, u_back, dy_back] = [q_back?, k_back?, u_back?, dy_back?];
        let dq = forwards.after(graph, [scaled, u, k], None)?;
        let du_back = backwards.after(graph, [k_back, q_back, dy_back], None)?;
        let dk_back = backwards.after(graph, [u_back, dy_back, q_back], None)?;
        let (dk, dv) = match errors.zip(beta) {
            None => (reversed(graph, dk_back)?, reversed(graph, du_back)?),
            Some((errors, beta)) => {
                let beta_back = reversed(graph, beta)?;
                let du_back = backwards.errors(graph, k_back, du_back, beta_back)?;
                let dv_back = graph.map(du_back * beta_back)?;
                let erased = backwards.before(graph, [u_back, dv_back, k_back], None)?;
                let dk_back = graph.map(dk_back - erased)?;
                let [du, dv, written] =
                    [reversed(graph, du_back)?, reversed(graph, dv_back)?, reversed(graph, dk_back)?];
                let read = forwards.before(graph, [dv, u, k], None)?;
                let dk = graph.map(written - read)?;
                self.give(5, |graph| of_rows(graph, v, Reducer::Sum, du * errors))?;
                (dk, dv)
            }
        };
        self.give(0, |graph| sum_heads(graph, dq, inputs[0]))?;
        self.give(1, |graph| sum_heads(graph, dk, inputs[1]))?;
        self.give(2, |_| Ok(dv))?;
        // A decay scales the results from its token on, as if it divided the values there.
        self.give(4, |graph| {
            let own = of_rows(graph, v, Reducer::Sum, dy * y - dv * v)?;
            let own = reversed(graph, own)?;
            let later = graph.along(own, TOKEN_AXIS, |graph, x| graph.add(Op::Cumulate(Reducer::Sum), &[x]))?;
            reversed(graph, later)
        })
    }
}
