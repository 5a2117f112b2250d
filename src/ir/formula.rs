//! An expression as an op keeps it: a list of typed steps over numbered inputs, each step once.
//! `kernels::print` writes it as WGSL, and `table` evaluates it.

use std::collections::HashMap;
use std::rc::Rc;

use lanecast_base::{Result, ensure};

use super::{Binary, DType, Dim, Expr, Math, Scalar, Term, Unary, Value};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FormulaStep {
    /// Its operands are earlier steps. Those of a binary op, and both choices of a select, have one type.
    pub term: Term<usize, usize>,
    /// Always a widened type.
    pub dtype: DType,
}

/// The last step is the result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Formula(Rc<[FormulaStep]>);

impl Formula {
    /// Also returns the values that are its inputs, in the order of their first use.
    pub fn new(expr: &Expr, result: DType, dtype_of: &dyn Fn(Value) -> DType) -> Result<(Self, Vec<Value>)> {
        let mut builder = FormulaBuilder { dtype_of, steps: Vec::new(), seen: HashMap::new(), inputs: Vec::new() };
        let last = builder.add(expr)?;
        let own = if let Term::Element(x) = *expr.0 { Some(dtype_of(x)) } else { None };
        // A float is rounded only by an explicit cast, but an integer always wraps.
        let exact = result.is_float() || own == Some(result);
        let last = builder.cast(last, if exact { result.widened() } else { result });
        builder.steps.truncate(last + 1);
        Ok((Self(builder.steps.into()), builder.inputs.into_iter().map(|(value, _)| value).collect()))
    }

    /// A function of elements, numbered in the order in which `define` first uses them.
    pub fn of<const N: usize>(inputs: [DType; N], result: DType, define: impl Fn([Value; N]) -> Expr) -> Result<Self> {
        let expr = define(std::array::from_fn(|node| Value { node, port: 0 }));
        Ok(Self::new(&expr, result, &|value| inputs[value.node])?.0)
    }

    pub fn copy(dtype: DType) -> Self {
        Self([FormulaStep { term: Term::Element(0), dtype: dtype.widened() }].into())
    }

    /// A cast of floats to the type that they have. Unlike a copy, it is not folded away.
    pub fn idle_cast() -> Self {
        Self([Term::Element(0), Term::Cast(DType::F32, 0)].map(|term| FormulaStep { term, dtype: DType::F32 }).into())
    }

    /// Whether its first input sorts before its second. NaN is greater than any number.
    pub fn precedes(dtype: DType, descending: bool) -> Result<Self> {
        Self::of([dtype; 2], DType::I32, |[a, b]| match descending {
            false => a.less(b) | (b.is_nan() & !a.is_nan()),
            true => (a.is_nan() & !b.is_nan()) | a.greater(b),
        })
    }

    #[inline(always)]
    pub fn steps(&self) -> &[FormulaStep] {
        &self.0
    }

    pub fn dtype(&self) -> DType {
        self.0[self.0.len() - 1].dtype
    }

    pub fn is_copy(&self) -> bool {
        matches!(*self.0, [FormulaStep { term: Term::Element(0), .. }])
    }

    pub(crate) fn is_cast_to(&self, dtype: DType) -> bool {
        match *self.0 {
            [FormulaStep { term: Term::Element(0), .. }, FormulaStep { term: Term::Cast(to, 0), .. }] => {
                to == dtype || to == DType::F32
            }
            _ => self.is_copy(),
        }
    }

    /// The reverse of `new`. `leaf` gives the terms that read an input or a coordinate.
    pub fn expression(&self, leaf: impl FnMut(Term<Expr, usize>) -> Expr) -> Expr {
        self.expressions(leaf).swap_remove(self.0.len() - 1)
    }

    /// As `expression`, for each of its steps.
    pub fn expressions(&self, mut leaf: impl FnMut(Term<Expr, usize>) -> Expr) -> Vec<Expr> {
        let mut steps: Vec<Expr> = Vec::new();
        for FormulaStep { term, dtype } in self.steps() {
            steps.push(match *term {
                Term::Element(input) => leaf(Term::Element(input)),
                Term::Load(input, ref at) => leaf(Term::Load(input, at.iter().map(|&at| steps[at].clone()).collect())),
                Term::Index(axis) => leaf(Term::Index(axis)),
                Term::Size(ref dim) => dim.into(),
                Term::Constant(value) => Expr::typed(value, *dtype),
                Term::Unary(op, x) => steps[x].unary(op),
                Term::Binary(op, a, b) => steps[a].binary(op, &steps[b]),
                Term::Select(condition, a, b) => steps[condition].select(&steps[a], &steps[b]),
                Term::Cast(to, x) => steps[x].cast(to),
            });
        }
        steps
    }

    /// Each of its steps, as an expression of these inputs.
    pub fn applied_to(&self, inputs: &[Value]) -> Vec<Expr> {
        self.expressions(|leaf| match leaf {
            Term::Element(input) => inputs[input].into(),
            Term::Load(input, at) => inputs[input].at(at),
            Term::Index(axis) => Expr::index(axis),
            _ => unreachable!("only reads and coordinates are asked for"),
        })
    }

    pub(crate) fn resized(&self, size: &dyn Fn(&Dim) -> Dim) -> Self {
        let resized = |step: &FormulaStep| match &step.term {
            Term::Size(dim) => FormulaStep { term: Term::Size(size(dim)), ..*step },
            _ => step.clone(),
        };
        Self(self.0.iter().map(resized).collect())
    }

    /// Whether its result depends on the inputs' elements at a position, and not on the position.
    pub fn is_elementwise(&self) -> bool {
        !self.0.iter().any(|step| matches!(step.term, Term::Load(..) | Term::Index(_)))
    }

    /// Whether it reads no size that differs between runs.
    pub fn is_fixed(&self) -> bool {
        !self.0.iter().any(|step| matches!(&step.term, Term::Size(dim) if dim.as_int().is_none()))
    }

    /// Whether the input is read by coordinates instead of being broadcast.
    pub fn loads(&self, input: usize) -> bool {
        self.0.iter().any(|step| matches!(step.term, Term::Load(loaded, _) if loaded == input))
    }
}

struct FormulaBuilder<'a> {
    dtype_of: &'a dyn Fn(Value) -> DType,
    steps: Vec<FormulaStep>,
    /// Without this, an expression that shares its parts would take exponential time.
    seen: HashMap<*const Term<Expr, Value>, usize>,
    /// Each with whether it is loaded.
    inputs: Vec<(Value, bool)>,
}

impl FormulaBuilder<'_> {
    fn add(&mut self, expr: &Expr) -> Result<usize> {
        if let Some(&step) = self.seen.get(&Rc::as_ptr(&expr.0)) {
            return Ok(step);
        }
        let step = match &*expr.0 {
            Term::Element(value) => self.read(*value, false, Term::Element),
            Term::Load(value, coordinates) => {
                let coordinates = coordinates.iter().map(|at| self.add_as(at, DType::I32)).collect::<Result<_>>()?;
                self.read(*value, true, |input| Term::Load(input, coordinates))
            }
            Term::Index(axis) => self.push(Term::Index(*axis), DType::I32),
            Term::Size(dim) => self.push(Term::Size(dim.clone()), DType::I32),
            Term::Constant(value) => self.push(Term::Constant(*value), natural_type(*value)),
            Term::Unary(op, x) => self.unary(*op, x)?,
            Term::Binary(op, a, b) => {
                let (a, b, dtype) = self.promote(a, b)?;
                ensure!(!op.is_bitwise() || !dtype.is_float(), InvalidModel, "{op:?} needs integers, and got floats");
                self.push(Term::Binary(*op, a, b), if op.compares() { DType::I32 } else { dtype })
            }
            Term::Select(condition, a, b) => {
                let condition = self.add(condition)?;
                let is_flag = self.steps[condition].dtype == DType::I32;
                let condition = if is_flag { condition } else { self.cast(condition, DType::Bool) };
                let (a, b, dtype) = self.promote(a, b)?;
                self.push(Term::Select(condition, a, b), dtype)
            }
            Term::Cast(to, x) => self.add_as(x, *to)?,
        };
        self.seen.insert(Rc::as_ptr(&expr.0), step);
        Ok(step)
    }

    fn add_as(&mut self, expr: &Expr, dtype: DType) -> Result<usize> {
        self.add(expr).map(|step| self.cast(step, dtype))
    }

    fn unary(&mut self, op: Unary, x: &Expr) -> Result<usize> {
        let x = self.add(x)?;
        let own = self.steps[x].dtype;
        let (from, to) = match op {
            Unary::Neg | Unary::Abs => (own, own),
            Unary::IsNan => (own.real(), DType::I32),
            Unary::ToBits(DType::F64) => (DType::F64, DType::U64),
            Unary::FromBits(DType::F64) => (DType::U64, DType::F64),
            Unary::ToBits(_) => (DType::F32, DType::U32),
            Unary::FromBits(_) => (DType::U32, DType::F32),
            _ => (own.real(), own.real()),
        };
        let x = self.cast(x, from);
        Ok(self.push(Term::Unary(op, x), to))
    }

    fn promote(&mut self, a: &Expr, b: &Expr) -> Result<(usize, usize, DType)> {
        let a = self.add(a)?;
        let b = match *b.0 {
            Term::Constant(precise @ Scalar::Double(_)) => {
                let dtype = self.steps[a].dtype.real();
                self.push(Term::Constant(precise.cast(DType::F64, dtype)), dtype)
            }
            _ => self.add(b)?,
        };
        let dtype = self.steps[a].dtype.max(self.steps[b].dtype);
        Ok((self.cast(a, dtype), self.cast(b, dtype), dtype))
    }

    fn cast(&mut self, x: usize, to: DType) -> usize {
        match self.steps[x] {
            FormulaStep { dtype, .. } if dtype == to => x,
            FormulaStep { term: Term::Cast(already, _), .. } if already == to => x,
            FormulaStep { term: Term::Binary(op, ..), .. } if op.compares() && to == DType::Bool => x,
            FormulaStep { term: Term::Constant(value), dtype } => {
                self.push(Term::Constant(value.cast(dtype, to)), to.widened())
            }
            _ => self.push(Term::Cast(to, x), to.widened()),
        }
    }

    fn read(&mut self, value: Value, loaded: bool, term: impl FnOnce(usize) -> Term<usize, usize>) -> usize {
        let input = intern(&mut self.inputs, (value, loaded));
        self.push(term(input), (self.dtype_of)(value).widened())
    }

    fn push(&mut self, term: Term<usize, usize>, dtype: DType) -> usize {
        intern(&mut self.steps, FormulaStep { term, dtype })
    }
}

fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|other| *other == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

fn natural_type(value: Scalar) -> DType {
    match value {
        Scalar::Float(_) => DType::F32,
        Scalar::Double(_) => DType::F64,
        Scalar::Int(value) if i32::try_from(value).is_ok() => DType::I32,
        Scalar::Int(_) => DType::I64,
    }
}

impl Binary {
    fn is_bitwise(self) -> bool {
        matches!(self, Self::And | Self::Or | Self::Xor | Self::ShiftLeft | Self::ShiftRight)
    }

    pub(crate) fn compares(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessOrEqual)
    }
}

/// How many elements become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reducer {
    Sum,
    /// A sum, divided by the count at the end.
    Mean,
    Product,
    Max,
    Min,
    LogSumExp,
}

impl Reducer {
    /// The result for no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum | Self::Mean => Scalar::Int(0).cast(DType::I32, dtype),
            Self::Product => Scalar::Int(1).cast(DType::I32, dtype),
            Self::Max | Self::LogSumExp => dtype.range()[0],
            Self::Min => dtype.range()[1],
        }
    }

    /// Joins two partial results.
    pub fn combine(self, dtype: DType) -> Result<Formula> {
        Formula::of([dtype; 2], dtype, |[a, b]| match self {
            Self::Sum | Self::Mean => a + b,
            Self::Product => a * b,
            Self::Max => a.maximum(b),
            Self::Min => a.minimum(b),
            // Equal infinities have no difference.
            Self::LogSumExp => a.maximum(b) + (-a.equals(b).select(0, a - b).abs()).exp().log1p(),
        })
    }
}
