//! The scalar expression inside a `Map`. `kernels::map` prints it as WGSL.

use half::{bf16, f16};

use super::Dim;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// The element of this input.
    Arg(usize),
    Unary(Unary, Box<Expr>),
    Binary(Binary, Box<Expr>, Box<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Sigmoid,
    Silu,
    RoundToF16,
    RoundToBF16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
}

impl Unary {
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Silu => x * Self::Sigmoid.apply(x),
            Self::RoundToF16 => f16::from_f32(x).to_f32(),
            Self::RoundToBF16 => bf16::from_f32(x).to_f32(),
        }
    }
}

impl Binary {
    fn apply<T>(self, a: T, b: T) -> T
    where
        T: std::ops::Add<Output = T> + std::ops::Sub<Output = T> + std::ops::Mul<Output = T>,
    {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
        }
    }
}

impl Expr {
    pub fn unary(op: Unary) -> Self {
        Self::Unary(op, Self::Arg(0).into())
    }

    pub fn binary(op: Binary) -> Self {
        Self::Binary(op, Self::Arg(0).into(), Self::Arg(1).into())
    }

    /// `silu(gate) * up`
    pub fn swiglu() -> Self {
        Self::Binary(Binary::Mul, Self::unary(Unary::Silu).into(), Self::Arg(1).into())
    }

    pub fn evaluate(&self, arg: &impl Fn(usize) -> f32) -> f32 {
        match self {
            Self::Arg(index) => arg(*index),
            Self::Unary(op, x) => op.apply(x.evaluate(arg)),
            Self::Binary(op, a, b) => op.apply(a.evaluate(arg), b.evaluate(arg)),
        }
    }

    /// The same on sizes, where it has a meaning there.
    pub fn evaluate_dims(&self, arg: &impl Fn(usize) -> Dim) -> Option<Dim> {
        match self {
            Self::Arg(index) => Some(arg(*index)),
            Self::Unary(..) => None,
            Self::Binary(op, a, b) => Some(op.apply(a.evaluate_dims(arg)?, b.evaluate_dims(arg)?)),
        }
    }
}
