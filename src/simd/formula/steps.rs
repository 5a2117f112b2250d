//! The arithmetic of a formula on a run. What is common is done in vectors, and the rest as the interpreter does it.

use lanecast_ir::{Binary, DType, Formula, Scalar, Term, Unary};

use super::Register;
use crate::math::{LARGEST_ANGLE, erf, exp, expm1, log, log1p, sigmoid, sine, tanh, to_brain_float, to_half};
use crate::vector::Vector;

/// The step at `index`, which is no leaf.
#[inline(always)]
pub unsafe fn compute<V: Vector>(formula: &Formula, index: usize, all: *const Register, out: *mut u32, count: usize) {
    use {Binary::*, DType::*, Unary::*};
    macro_rules! each {
        (|$($x:ident),*| $body:expr) => {{
            $(let $x = all.add($x).read();)*
            let mut at = 0;
            while at < count {
                $(let $x = $x.vector::<V>(at);)*
                V::store($body, out.add(at));
                at += V::LANES;
            }
        }};
    }
    let steps = formula.steps();
    let one = V::int(1);
    match steps[index].term {
        Term::Unary(op, x) => match (steps[x].dtype, op) {
            (F32, Neg) => each!(|x| x.neg()),
            (F32, Abs) => each!(|x| x.abs()),
            (F32, Floor) => each!(|x| x.floor()),
            (F32, Ceil) => each!(|x| x.neg().floor().neg()),
            (F32, Round) => each!(|x| x.round()),
            (F32, Sqrt) => each!(|x| x.sqrt()),
            (F32, Exp) => each!(|x| exp(x)),
            (F32, Expm1) => each!(|x| expm1(x)),
            (F32, Log) => each!(|x| log(x)),
            (F32, Log1p) => each!(|x| log1p(x)),
            (F32, Tanh) => each!(|x| tanh(x)),
            (F32, Erf) => each!(|x| erf(x)),
            (F32, Sigmoid) => each!(|x| sigmoid(x)),
            (F32, Silu) => each!(|x| x * sigmoid(x)),
            (F32, IsNan) => each!(|x| x.is_nan() & one),
            (F32, Sin | Cos) if is_within::<V>(all.add(x).read(), count, LARGEST_ANGLE) => {
                each!(|x| sine(x, i32::from(op == Cos)));
            }
            (I32, Neg) => each!(|x| V::zero().int_sub(x)),
            (I32, Abs) => each!(|x| x.int_max(V::zero().int_sub(x))),
            _ => by_scalars(formula, index, all, out, count),
        },
        Term::Binary(op, a, b) => match (steps[a].dtype, op) {
            (F32, Add) => each!(|a, b| a + b),
            (F32, Sub) => each!(|a, b| a - b),
            (F32, Mul) => each!(|a, b| a * b),
            (F32, Div) => each!(|a, b| a / b),
            (F32, Min) => each!(|a, b| a.at_most(b) | b.is_nan()),
            (F32, Max) => each!(|a, b| a.at_least(b) | b.is_nan()),
            (F32, Equal) => each!(|a, b| a.equal(b) & one),
            (F32, Less) => each!(|a, b| a.less(b) & one),
            (F32, LessOrEqual) => each!(|a, b| a.less_or_equal(b) & one),
            (F32, Pow) if uniform::<f32>(all.add(b).read()) == Some(2.0) => each!(|a| a * a),
            (F32, Pow) if uniform::<f32>(all.add(b).read()) == Some(3.0) => each!(|a| a * a * a),
            (I32 | U32, Add) => each!(|a, b| a.int_add(b)),
            (I32 | U32, Sub) => each!(|a, b| a.int_sub(b)),
            (I32 | U32, Mul) => each!(|a, b| a.int_mul(b)),
            (I32 | U32, And) => each!(|a, b| a & b),
            (I32 | U32, Or) => each!(|a, b| a | b),
            (I32 | U32, Xor) => each!(|a, b| a ^ b),
            (I32 | U32, Equal) => each!(|a, b| a.int_equal(b) & one),
            (I32, Min) => each!(|a, b| a.int_min(b)),
            (I32, Max) => each!(|a, b| a.int_max(b)),
            (I32, Less) => each!(|a, b| a.int_less(b) & one),
            (I32, LessOrEqual) => each!(|a, b| b.int_less(a).int_add(one)),
            (I32, Div | Rem) => divide(op, all.add(a).read(), all.add(b).read(), out.cast(), count),
            (dtype @ (I32 | U32), ShiftLeft | ShiftRight) if let Some(bits) = uniform::<u32>(all.add(b).read()) => {
                match (op, dtype) {
                    (ShiftLeft, _) => each!(|a| a.shl(bits % 32)),
                    (_, I32) => each!(|a| a.sar(bits % 32)),
                    _ => each!(|a| a.shr(bits % 32)),
                }
            }
            _ => by_scalars(formula, index, all, out, count),
        },
        Term::Select(condition, a, b) if steps[a].dtype.bytes() == 4 => {
            each!(|condition, a, b| condition.int_equal(V::zero()).select(b, a));
        }
        Term::Cast(to, x) => match (steps[x].dtype, to) {
            (F32, F32) | (I32 | U32, I32 | U32) => each!(|x| x),
            (F32, F16) => each!(|x| to_half(x)),
            (F32, BF16) => each!(|x| to_brain_float(x)),
            (F32, Bool) => each!(|x| x.equal(V::zero()).int_add(one)),
            (F32, I8 | U8 | I16 | U16 | I32) if is_within::<V>(all.add(x).read(), count, 2e9) => {
                each!(|x| wrap(x.to_int(), to));
            }
            (I32, F32) => each!(|x| x.to_float()),
            (I32 | U32, Bool) => each!(|x| x.int_equal(V::zero()).int_add(one)),
            (I32 | U32, I8 | U8 | I16 | U16) => each!(|x| wrap(x, to)),
            _ => by_scalars(formula, index, all, out, count),
        },
        _ => by_scalars(formula, index, all, out, count),
    }
}

#[inline(always)]
unsafe fn uniform<T>(x: Register) -> Option<T> {
    (x.mask == 0).then(|| x.get(0))
}

#[inline(always)]
unsafe fn is_within<V: Vector>(x: Register, count: usize, limit: f32) -> bool {
    let mut outside = V::zero();
    for at in (0..count).step_by(V::LANES) {
        outside = outside | (x.vector::<V>(at).abs().less(V::float(limit)) ^ V::int(-1)) & V::first(count - at);
    }
    !outside.any()
}

#[inline(always)]
fn wrap<V: Vector>(x: V, to: DType) -> V {
    let unused = 32 - 8 * to.bytes() as u32;
    if to.is_signed() { x.shl(unused).sar(unused) } else { x.shl(unused).shr(unused) }
}

#[inline(never)]
unsafe fn divide(op: Binary, a: Register, b: Register, out: *mut i32, count: usize) {
    for at in 0..count {
        let a = a.get::<i32>(at);
        out.add(at).write(match (op, b.get::<i32>(at)) {
            (Binary::Div, 0) => a,
            (Binary::Div, b) => a.wrapping_div(b),
            (_, b) => a.checked_rem(b).unwrap_or(0),
        });
    }
}

#[inline(never)]
unsafe fn by_scalars(formula: &Formula, index: usize, all: *const Register, out: *mut u32, count: usize) {
    let steps = formula.steps();
    for at in 0..count {
        let operand = |step: usize| {
            let register = all.add(step).read();
            match steps[step].dtype {
                DType::F32 => register.get::<f32>(at).into(),
                DType::F64 => Scalar::Double(register.get(at)),
                DType::I32 => Scalar::Int(register.get::<i32>(at).into()),
                DType::U32 => Scalar::Int(register.get::<u32>(at).into()),
                _ => Scalar::Int(register.get(at)),
            }
        };
        write(out, at, steps[index].dtype, formula.compute(&steps[index].term, operand).unwrap_or(Scalar::Int(0)));
    }
}

pub unsafe fn write(out: *mut u32, at: usize, dtype: DType, value: Scalar) {
    match dtype {
        DType::F32 => out.cast::<f32>().add(at).write(value.float()),
        DType::F64 => out.cast::<f64>().add(at).write(value.double()),
        DType::I64 | DType::U64 => out.cast::<i64>().add(at).write(value.int()),
        _ => out.add(at).write(value.int() as u32),
    }
}
