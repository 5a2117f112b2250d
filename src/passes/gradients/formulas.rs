//! The gradients of a formula are formulas, so every activation and gate has a backward kernel that is generated.

use std::f32::consts::FRAC_2_SQRT_PI;

use lanecast_base::Result;
use lanecast_ir::{Binary, DType, Dim, Expr, Formula, Graph, Math, Op, Reducer, Term, Unary, Value};

use super::Backward;
use super::views::summed_to;

/// Of one term of a reduction, from that term.
type TermGradient<'a> = dyn Fn(&Expr) -> Expr + 'a;

/// `y` is the function of `x`.
fn derivative(op: Unary, x: &Expr, y: &Expr) -> Expr {
    match op {
        Unary::Neg => (-1.0).into(),
        Unary::Abs => x.greater(0) - x.less(0),
        Unary::Sqrt => 0.5 / y.clone(),
        Unary::Exp => y.clone(),
        Unary::Expm1 => y + 1.0,
        Unary::Log => 1.0 / x.clone(),
        Unary::Log1p => 1.0 / (x + 1.0),
        Unary::Sin => x.cos(),
        Unary::Cos => -x.sin(),
        Unary::Atan => 1.0 / (x.squared() + 1.0),
        Unary::Tanh => 1.0 - y.squared(),
        Unary::Erf => (-x.squared()).exp() * FRAC_2_SQRT_PI,
        Unary::Sigmoid => y * (1.0 - y.clone()),
        Unary::Silu => x.sigmoid() * (x + 1.0 - x * x.sigmoid()),
        Unary::Floor | Unary::Ceil | Unary::Round | Unary::IsNan | Unary::ToBits(_) | Unary::FromBits(_) => 0.0.into(),
    }
}

/// The gradients of both operands. A tie shares it equally, as in torch.
fn of_operands(op: Binary, [a, b, y]: [&Expr; 3], dy: &Expr) -> [Expr; 2] {
    let if_less = |a: &Expr, b: &Expr| a.less(b).select(dy, a.equals(b).select(dy * 0.5, 0.0));
    match op {
        Binary::Add => [dy.clone(), dy.clone()],
        Binary::Sub => [dy.clone(), -dy],
        Binary::Mul => [dy * b, dy * a],
        Binary::Div => [dy / b, -dy * y / b],
        Binary::Rem => [dy.clone(), dy * (y - a) / b],
        Binary::Pow => [dy * b * a.pow(b - 1.0), dy * y * a.log()],
        Binary::Min => [if_less(a, b), if_less(b, a)],
        Binary::Max => [if_less(b, a), if_less(a, b)],
        _ => [0.0.into(), 0.0.into()],
    }
}

/// The gradient of each step, from that of the last. `steps` has their values.
fn of_steps(formula: &Formula, steps: &[Expr], dy: Expr) -> Vec<Option<Expr>> {
    let mut gradients: Vec<Option<Expr>> = vec![None; steps.len()];
    gradients[steps.len() - 1] = Some(dy);
    for (index, step) in formula.steps().iter().enumerate().rev().filter(|(_, step)| step.dtype.is_float()) {
        let Some(dy) = gradients[index].clone() else { continue };
        let terms = match step.term {
            Term::Unary(op, x) => vec![(x, dy * derivative(op, &steps[x], &steps[index]))],
            Term::Binary(op, a, b) => {
                [a, b].into_iter().zip(of_operands(op, [&steps[a], &steps[b], &steps[index]], &dy)).collect()
            }
            Term::Select(flag, a, b) => vec![(a, steps[flag].select(&dy, 0.0)), (b, steps[flag].select(0.0, dy))],
            Term::Cast(_, x) => vec![(x, dy)],
            _ => Vec::new(),
        };
        for (operand, term) in terms {
            gradients[operand] = Some(gradients[operand].take().map_or(term.clone(), |earlier| earlier + term));
        }
    }
    gradients
}

impl Backward<'_> {
    /// A `Map`, or with `reduced` the terms of a `Reduce`: their space, and the gradient of one from its value.
    pub(super) fn formula(&mut self, formula: &Formula, reduced: Option<(Vec<Dim>, &TermGradient)>) -> Result<()> {
        let steps = formula.applied_to(self.inputs);
        let (space, dy) = match reduced {
            Some((space, gradient)) => (space, gradient(&steps[steps.len() - 1])),
            None => (self.graph.sizes(self.y), self.dy.into()),
        };
        let gradients = of_steps(formula, &steps, dy);
        for (input, &x) in self.inputs.iter().enumerate() {
            self.give(input, |graph| {
                let shape = graph.sizes(x);
                let mut sum = graph.tabulate(DType::F32, &shape, 0.0)?;
                for (step, gradient) in formula.steps().iter().zip(&gradients) {
                    let Some(gradient) = gradient else { continue };
                    match &step.term {
                        Term::Element(own) if *own == input => {
                            let terms = graph.tabulate(DType::F32, &space, gradient)?;
                            sum = summed_to(graph, terms, &shape)?;
                        }
                        Term::Load(own, at) if *own == input => {
                            let at = at.iter().zip(&shape).map(|(&at, size)| steps[at].limited(0, size - 1));
                            let places = Expr::ravel(&Vec::from_iter(at), &shape);
                            let places = graph.tabulate(DType::I32, &space, places)?;
                            let terms = graph.tabulate(DType::F32, &space, gradient)?;
                            sum = graph.add(Op::Scatter(Some(Reducer::Sum)), &[sum, places, terms])?;
                        }
                        _ => {}
                    }
                }
                Ok(sum)
            })?;
        }
        Ok(())
    }

    pub(super) fn reduction(&mut self, formula: &Formula, over: &[Dim], reducer: Reducer) -> Result<()> {
        if let &[weight, past, x] = self.inputs
            && is_causal_conv(self.graph, self.y, [x, past, weight])
        {
            return self.causal_conv(weight, over);
        }
        let shape = self.graph.sizes(self.y);
        let column = [shape.clone(), vec![Dim::ONE; over.len()]].concat();
        let [y, dy] = [self.graph.reshape(self.y, &column)?, self.graph.reshape(self.dy, &column)?];
        let gradient = |term: &Expr| match reducer {
            Reducer::Sum => dy.into(),
            Reducer::Mean => dy / Dim::product(over),
            Reducer::Product => dy * y / term,
            Reducer::Max | Reducer::Min => term.equals(y).select(dy, 0.0),
            Reducer::LogSumExp => dy * (term - y).exp(),
        };
        self.formula(formula, Some(([&shape, over].concat(), &gradient)))
    }

    /// Its gradient is a convolution over the later tokens, which spares it the scatter that other loads need.
    fn causal_conv(&mut self, weight: Value, taps: &[Dim]) -> Result<()> {
        let dy = self.dy;
        self.give(2, |graph| {
            let shape = graph.sizes(dy);
            let [row, token, channel, tap] = &std::array::from_fn(Expr::index);
            let later = token + (&taps[0] - 1) - tap;
            let term = weight.at([channel, &0.into(), tap]) * dy.at([row, &later, channel]);
            graph.reduce(Reducer::Sum, DType::F32, [&shape, taps], later.less(&shape[1]).select(term, 0.0))
        })
    }
}

/// A graph has each node once, so it is that convolution if writing the convolution gives it again.
fn is_causal_conv(graph: &mut Graph, y: Value, [x, past, weight]: [Value; 3]) -> bool {
    [x, past, weight].iter().all(|&value| graph.rank(value) == 3)
        && graph.causal_conv(x, past, weight, 1).is_ok_and(|[same, _]| same == y)
}
