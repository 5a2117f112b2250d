//! The gradients of matmuls, of the router and of the ops on rows.

use lanecast_base::Result;
use lanecast_ir::{DType, Expr, GradientOp, Graph, MatMul, Math, Norm, NormKind, Op, Reducer, Rope, Value, View};

use super::Backward;
use super::views::summed_to;

/// Reduces `term` over each row of `x`. The last axis stays, with a size of one.
pub fn of_rows(graph: &mut Graph, x: Value, reducer: Reducer, term: Expr) -> Result<Value> {
    let shape = graph.sizes(x);
    let result = graph.reduce(reducer, DType::F32, shape.split_at(shape.len() - 1).into(), term)?;
    graph.unsqueeze(result, shape.len() - 1)
}

fn swapped(graph: &mut Graph, matrices: Value) -> Result<Value> {
    let last = graph.rank(matrices) - 1;
    graph.move_axis(matrices, last, last - 1)
}

impl Backward<'_> {
    pub(super) fn matmul(&mut self, attrs: MatMul, experts: usize, choices: Option<Value>) -> Result<()> {
        if attrs.gate.is_some() || attrs.norm.is_some() {
            return Ok(());
        }
        let inputs: Vec<_> = [self.dy, self.inputs[1]].into_iter().chain(choices).collect();
        let shape = self.graph.sizes(self.inputs[0]);
        self.give(0, |graph| {
            let by_choice = graph.add(Op::Gradient(GradientOp::MatMul { experts }), &inputs)?;
            summed_to(graph, by_choice, &shape)
        })
    }

    /// That of `b` is an outer product. It is computed in the layout that `b` is stored in, so no copy follows.
    pub(super) fn batch_matmul(&mut self) -> Result<()> {
        let [a, b, dy] = [self.inputs[0], self.inputs[1], self.dy];
        self.give(0, |graph| swapped(graph, b).and_then(|b| graph.add(Op::BatchMatMul, &[dy, b])))?;
        self.give(1, |graph| {
            let is_transposed = matches!(graph.op(b), Op::View(View::Transpose(_)));
            let [left, right] = if is_transposed { [dy, a] } else { [a, dy] };
            let left = swapped(graph, left)?;
            let product = graph.add(Op::BatchMatMul, &[left, right])?;
            if is_transposed { swapped(graph, product) } else { Ok(product) }
        })
    }

    /// Of its weights. The choices have none.
    pub(super) fn route(&mut self, normalized: bool) -> Result<()> {
        let [scores, choices, weights, dy] = [self.inputs[0], self.y.port(0), self.y, self.dy];
        self.give(0, |graph| {
            let total = of_rows(graph, weights, Reducer::Sum, weights * dy)?;
            let terms = graph.map(weights * (dy - if normalized { total.into() } else { Expr::from(0.0) }))?;
            let at = [0, 2].map(Expr::index);
            let term = choices.at(&at).equals(Expr::index(1)).select(terms.at(&at), 0.0);
            let chosen =
                graph.reduce(Reducer::Sum, DType::F32, [&graph.sizes(scores), &graph.sizes(choices)[1..]], term)?;
            if normalized {
                return Ok(chosen);
            }
            let all = graph.add(Op::Softmax { log: false }, &[scores])?;
            graph.map(chosen - all * total)
        })
    }

    pub(super) fn softmax(&mut self, log: bool) -> Result<()> {
        let [y, dy] = [self.y, self.dy];
        self.give(0, |graph| {
            let total = of_rows(graph, y, Reducer::Sum, if log { dy.into() } else { dy * y })?;
            graph.map(if log { dy - y.exp() * total } else { y * (dy - total) })
        })
    }

    pub(super) fn norm(&mut self, Norm { epsilon, kind }: Norm) -> Result<()> {
        let x = self.inputs[0];
        let dy = self.inputs.get(1).map_or(self.dy.into(), |&norm_weight| self.dy * norm_weight);
        self.give(0, |graph| {
            let reducer = if kind == NormKind::L2 { Reducer::Sum } else { Reducer::Mean };
            let mut centred = |term: Expr| match kind {
                NormKind::Layer => of_rows(graph, x, reducer, term.clone()).map(|mean| term - mean),
                _ => Ok(term),
            };
            let [own, dy] = [centred(x.into())?, centred(dy)?];
            let squares = of_rows(graph, x, reducer, own.squared())? + epsilon.0;
            let along = of_rows(graph, x, reducer, &own * &dy)?;
            graph.map((dy - own * along / &squares) / squares.sqrt())
        })
    }

    /// The same rotation backwards.
    pub(super) fn rope(&mut self, attrs: Rope) -> Result<()> {
        let [cos, sin, dy] = [self.inputs[1], self.inputs[2], self.dy];
        self.give(0, |graph| graph.map(-sin).and_then(|sin| graph.add(Op::Rope(attrs), &[dy, cos, sin])))
    }
}
