//! A mask that follows from positions alone, as the reach of an attention.
//!
//! The mask is inlined into one formula, which is then evaluated for a whole band of diagonals at once.
//! A comparison that holds in only part of the band cuts it in two. That ends with bands whose value is known.

use lanecast_ir::{AttentionForm, Binary, DType, Dim, Extras, Formula, Graph, Number, Op, Scalar, Term, Unary, Value};

use super::attention::HIDING;
use super::{Sweep, inline};

const MAX_STEPS: usize = 400;
const MAX_CUTS: usize = 4;

pub fn causal(sweep: &mut Sweep, y: Value) -> Option<()> {
    let mask = only_mask(&sweep.graph, y)?;
    // Layers share a mask, and one look serves them all.
    let sizes = |y: Value| [0, 1].map(|input| sweep.graph.shape(sweep.graph.inputs(y)[input])[2].clone());
    let alike = |&other: &Value| only_mask(&sweep.graph, other) == Some(mask) && sizes(other) == sizes(y);
    (sweep.readers(mask).flatten().filter(|&other| other > y).find(alike).is_none()).then_some(())?;
    let sharing: Vec<_> = sweep.readers(mask).flatten().filter(alike).collect();
    let sizes = sizes(y);

    let reach = reach(&sweep.graph, mask, sweep.graph.shape(y), &sizes);
    let (offset, before, after) = sweep.expect(reach, "its mask depends on more than positions, or is no band")?;
    for y in sharing {
        let Op::Attention(attrs) = sweep.graph.op(y).clone() else { continue };
        let attrs = AttentionForm { offset: offset.clone(), before, after, ..attrs };
        sweep.replace([y], |graph| {
            Ok([graph.attention(attrs, [0, 1, 2].map(|input| graph.inputs(y)[input]), Extras::NONE)?])
        });
    }
    Some(())
}

/// The mask of an attention that has nothing else to hide a key.
fn only_mask(graph: &Graph, y: Value) -> Option<Value> {
    let (Op::Attention(attrs), &[_, _, _, mask]) = (graph.op(y), graph.inputs(y)) else { return None };
    (attrs.extras.mask.is_some() && attrs.before.or(attrs.after).is_none()).then_some(mask)
}

/// The offset, and how far before and after it a query sees.
fn reach(graph: &Graph, mask: Value, result: &[Dim], sizes: &[Dim; 2]) -> Option<(Dim, Option<usize>, Option<usize>)> {
    let space = [&result[..2], sizes].concat();
    let (mut formula, mut inputs) = graph.formula(&mask.into(), DType::F32).ok()?;
    while let Some(&next) = inputs.iter().filter(|&&input| inline::is_inlinable(graph, input)).max() {
        (formula, inputs) = inline::substitute(graph, &formula, &inputs, &space, next)
            .filter(|(new, _)| new.steps().len() <= MAX_STEPS)?;
    }
    let bands = Band { graph, formula: &formula, inputs: &inputs, sizes, least: None, end: None }.values(0)?;
    let mut seen = bands
        .iter()
        .skip_while(|(_, value)| *value <= HIDING)
        .take_while(|(_, value)| *value == 0.0)
        .map(|(band, _)| band);
    let first = seen.next()?;
    let count = seen.clone().count() + 1;
    (bands.iter().filter(|(_, value)| *value <= HIDING).count() + count == bands.len()).then_some(())?;
    let Some(end) = &seen.last().unwrap_or(first).end else {
        return first.least.is_none().then_some((Dim::ZERO, None, None));
    };
    let offset = end - 1;
    let before = first.least.as_ref().map_or(Some(None), |least| (&offset - least).fixed().map(Some))?;
    // A finite mask hides a key only beside one that is seen.
    (Dim::ZERO.at_most(&offset) && (&offset + &sizes[0]).at_most(&sizes[1])).then_some((offset, before, Some(0)))
}

/// The places where `key - query` is from `least` up to before `end`.
#[derive(Clone)]
struct Band<'a> {
    graph: &'a Graph,
    formula: &'a Formula,
    inputs: &'a [Value],
    /// How many queries and keys there are.
    sizes: &'a [Dim; 2],
    least: Option<Dim>,
    end: Option<Dim>,
}

#[derive(Clone)]
enum Known {
    /// A factor for the query and for the key, and the rest.
    Line([i64; 2], Dim),
    Float(Scalar),
    Nothing,
}

/// A value of `key - query` from which on a comparison comes out otherwise.
struct Cut(Dim);

impl Known {
    fn of(number: Number) -> Self {
        match number {
            Number::Int(dim) => Self::Line([0, 0], dim),
            Number::Float(value) => Self::Float(Scalar::Float(value)),
            Number::Double(bits) => Self::Float(Scalar::Double(bits)),
        }
    }

    fn scalar(&self) -> Option<Scalar> {
        match self {
            Self::Line([0, 0], rest) => rest.as_int().map(Scalar::Int),
            Self::Float(value) => Some(*value),
            _ => None,
        }
    }

    /// `self + factor * other`
    fn plus(&self, factor: i64, other: &Self) -> Self {
        let (Self::Line(own, rest), Self::Line(others, more)) = (self, other) else { return Self::Nothing };
        Self::Line(
            [0, 1].map(|i| own[i].saturating_add(others[i].saturating_mul(factor))),
            rest + more * Dim::int(factor),
        )
    }
}

const ZERO: Known = Known::Line([0, 0], Dim::ZERO);
const ONE: Known = Known::Line([0, 0], Dim::ONE);

impl Band<'_> {
    /// Its parts in order, each with the mask's value there.
    fn values(self, cuts: usize) -> Option<Vec<(Self, f32)>> {
        let mut results = Vec::new();
        for step in 0..self.formula.steps().len() {
            match self.evaluate(step, &results) {
                Ok(known) => results.push(known),
                Err(_) if cuts == MAX_CUTS => return None,
                Err(Cut(at)) => {
                    let parts = [Self { end: Some(at.clone()), ..self.clone() }, Self { least: Some(at), ..self }];
                    return Some(
                        parts.map(|part| part.values(cuts + 1)).into_iter().collect::<Option<Vec<_>>>()?.concat(),
                    );
                }
            }
        }
        Some(vec![(self, results.pop()?.scalar()?.float())])
    }

    fn evaluate(&self, step: usize, results: &[Known]) -> Result<Known, Cut> {
        let step = &self.formula.steps()[step];
        let is_fixed = |operand: usize| results[operand].scalar().is_some();
        Ok(match step.term {
            Term::Index(axis @ (2 | 3)) => Known::Line([(axis == 2).into(), (axis == 3).into()], Dim::ZERO),
            Term::Size(ref dim) => Known::Line([0, 0], dim.clone()),
            Term::Element(input) | Term::Load(input, _) => {
                let uniform = self
                    .graph
                    .literal(self.graph.base(self.inputs[input]))
                    .filter(|all| all.iter().all(|one| Some(one) == all.first()));
                uniform.and_then(|all| all.first().cloned()).map_or(Known::Nothing, Known::of)
            }
            Term::Select(flag, a, b) => results[flag]
                .scalar()
                .map_or(Known::Nothing, |flag| results[if flag.int() != 0 { a } else { b }].clone()),
            Term::Binary(op, a, b) if !(is_fixed(a) && is_fixed(b)) => match self.formula.steps()[a].dtype {
                DType::I32 | DType::I64 => self.on_lines(op, &results[a], &results[b])?,
                _ => Known::Nothing,
            },
            Term::Cast(DType::I32 | DType::I64, x) if !is_fixed(x) => results[x].clone(),
            Term::Unary(Unary::Neg, x) if !is_fixed(x) => ZERO.plus(-1, &results[x]),
            Term::Unary(_, x) | Term::Cast(_, x) if !is_fixed(x) => Known::Nothing,
            _ => {
                let computed =
                    self.formula.compute(&step.term, |operand| results[operand].scalar().unwrap_or(Scalar::Int(0)));
                computed.map_or(Known::Nothing, |value| Known::of(value.into()))
            }
        })
    }

    fn on_lines(&self, op: Binary, a: &Known, b: &Known) -> Result<Known, Cut> {
        let gap = b.plus(-1, a);
        let choose = |gap: Known, yes: &Known, no: &Known| {
            Ok(self.is_size(&gap)?.map_or(Known::Nothing, |holds| if holds { yes } else { no }.clone()))
        };
        match (op, a.scalar(), b.scalar()) {
            (Binary::Add, ..) => Ok(a.plus(1, b)),
            (Binary::Sub, ..) => Ok(a.plus(-1, b)),
            (Binary::Mul, Some(factor), _) => Ok(ZERO.plus(factor.int(), b)),
            (Binary::Mul, _, Some(factor)) => Ok(ZERO.plus(factor.int(), a)),
            (Binary::LessOrEqual, ..) => choose(gap, &ONE, &ZERO),
            (Binary::Less, ..) => choose(gap.plus(-1, &ONE), &ONE, &ZERO),
            (Binary::Min, ..) => choose(gap, a, b),
            (Binary::Max, ..) => choose(gap, b, a),
            _ => Ok(Known::Nothing),
        }
    }

    /// Whether it is zero or more all over the band, or nowhere in it.
    fn is_size(&self, line: &Known) -> Result<Option<bool>, Cut> {
        let Known::Line(factors, rest) = line else { return Ok(None) };
        let extreme = |pick: fn(i64, i64) -> i64| {
            (0..2).fold(rest.clone(), |sum, i| sum + (&self.sizes[i] - 1) * Dim::int(pick(factors[i], 0)))
        };
        let (cut, holds_above) = match factors {
            [-1, 1] => (Dim::ZERO - rest, true),
            [1, -1] => (rest + 1, false),
            _ if Dim::ZERO.at_most(&extreme(i64::min)) => return Ok(Some(true)),
            _ => return Ok(extreme(i64::max).at_most(&Dim::int(-1)).then_some(false)),
        };
        match (&self.least, &self.end) {
            (Some(least), _) if cut.at_most(least) => Ok(Some(holds_above)),
            (_, Some(end)) if end.at_most(&cut) => Ok(Some(!holds_above)),
            _ => Err(Cut(cut)),
        }
    }
}
