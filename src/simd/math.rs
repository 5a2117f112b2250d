//! Functions of a vector of floats, each within a few units of the last place.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LN_2, LOG2_E};

use crate::vector::Vector;

/// Adding it rounds a float below 2^22 to an integer, which is then in the lowest bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// Up to here `sine` takes its argument's multiples of π/2 off exactly.
pub const LARGEST_ANGLE: f32 = 6000.0;

/// The constant term is first.
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::float(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, V::float(coefficients[power]));
    }
    sum
}

/// `exp(x)` as a factor near 1, and a power of two that is added to `ROUNDER`.
#[inline(always)]
fn reduced_exp<V: Vector>(x: V) -> (V, V) {
    let shifted = x.mul_add(V::float(LOG2_E), V::float(ROUNDER));
    let power = shifted - V::float(ROUNDER);
    // ln 2 in two parts, of which the first has few bits.
    let rest = power.mul_add(V::float(2.121_944_4e-4), power.mul_add(V::float(-0.693_359_4), x));
    (polynomial(rest, [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]), shifted)
}

#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    let (factor, shifted) = reduced_exp(x.at_least(V::float(-104.0)).at_most(V::float(89.0)));
    // In two halves, so that it overflows and underflows as it should.
    let power = shifted.int_sub(V::float(ROUNDER));
    let half = power.sar(1);
    let one = V::float(1.0);
    factor * half.shl(23).int_add(one) * power.int_sub(half).shl(23).int_add(one)
}

/// For `x` up to zero. It gives zero for what would be subnormal, which many processors are slow to multiply.
#[inline(always)]
pub fn exp_of_negative<V: Vector>(x: V) -> V {
    let least = V::float(-87.0);
    let (factor, shifted) = reduced_exp(x.at_least(least));
    x.less(least).select(V::zero(), factor * shifted.shl(23).int_add(V::float(1.0)))
}

#[inline(always)]
pub fn expm1<V: Vector>(x: V) -> V {
    let series =
        polynomial(x, [1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0, 1.0 / 40320.0]);
    x.abs().less(V::float(0.5)).select(x * series, exp(x) - V::float(1.0))
}

#[inline(always)]
pub fn log<V: Vector>(x: V) -> V {
    let is_subnormal = x.less(V::float(f32::MIN_POSITIVE));
    let normal = is_subnormal.select(x * V::float(8_388_608.0), x);
    // As a power of two, times a factor from 1/√2 to √2.
    let power = normal.int_sub(V::float(FRAC_1_SQRT_2)).sar(23);
    let factor = normal.int_sub(power.shl(23));
    let ratio = (factor - V::float(1.0)) / (factor + V::float(1.0));
    let series = ratio * polynomial(ratio * ratio, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let finite = power.int_sub(is_subnormal & V::int(23)).to_float().mul_add(V::float(LN_2), series);
    let outside = x.equal(V::zero()).select(V::float(f32::NEG_INFINITY), V::float(f32::NAN));
    V::zero().less(x).select(x.less(V::float(f32::INFINITY)).select(finite, x), outside)
}

/// What the sum has lost to rounding is put back.
#[inline(always)]
pub fn log1p<V: Vector>(x: V) -> V {
    let sum = V::float(1.0) + x;
    let lost = (x - (sum - V::float(1.0))) / sum;
    log(sum) + lost.is_nan().select(V::zero(), lost)
}

#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let small = exp_of_negative(x | V::float(-0.0));
    x.less(V::zero()).select(small, V::float(1.0)) / (V::float(1.0) + small)
}

/// An odd function that is ±1 from `limit` on, as a ratio of polynomials that was fitted for the least relative error.
#[inline(always)]
fn saturating<V: Vector, const N: usize>(x: V, limit: f32, above: [f32; N], below: [f32; N]) -> V {
    let square = x * x;
    let size = x.abs();
    let one = V::float(1.0);
    let ratio = (size * polynomial(square, above) / polynomial(square, below)).at_most(one);
    V::float(limit).less(size).select(one, ratio) | x & V::float(-0.0)
}

#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    let above = [1.0, 0.134_004_7, 0.003_518_747, 2.099_388e-5, 1.389_769_8e-8];
    saturating(x, 8.7, above, [1.0, 0.467_337_9, 0.025_964_905, 0.000_332_365_28, 7.996_555e-7])
}

#[inline(always)]
#[allow(clippy::approx_constant)]
pub fn erf<V: Vector>(x: V) -> V {
    let above = [1.128_379_1, 0.187_899_84, 0.052_479_982, 0.003_674_019_4, 0.000_285_676_27, 2.108_257_8e-6];
    saturating(x, 3.85, above, [1.0, 0.499_854_77, 0.113_129_84, 0.014_785_072, 0.001_145_521_4, 3.873_176_3e-5])
}

/// Of `x` and that many quarter turns, for `x` up to `LARGEST_ANGLE`.
#[inline(always)]
pub fn sine<V: Vector>(x: V, quarters: i32) -> V {
    let shifted = x.mul_add(V::float(FRAC_2_PI), V::float(ROUNDER));
    let turns = shifted - V::float(ROUNDER);
    let mut rest = x;
    // π/2 in parts, of which all but the last have 12 bits at most.
    for part in [1.570_312_5, 4.837_513e-4, 7.549_533_6e-8, 2.563_283e-12] {
        rest = turns.mul_add(V::float(-part), rest);
    }
    let square = rest * rest;
    let odd = rest * polynomial(square, [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0]);
    let even = polynomial(square, [1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40320.0, -1.0 / 3_628_800.0]);
    let quadrant = shifted.int_add(V::int(quarters));
    quadrant.shl(31).sar(31).select(even, odd) ^ quadrant.shr(1).shl(31)
}

/// Keeps all but the lowest `dropped` bits. Ties go to even.
#[inline(always)]
fn shortened<V: Vector>(x: V, dropped: u32) -> V {
    let half = V::int((1 << (dropped - 1)) - 1).int_add(x.shr(dropped) & V::int(1));
    x.is_nan().select(x, x.int_add(half) & V::int(-1 << dropped))
}

/// The nearest f16.
#[inline(always)]
pub fn to_half<V: Vector>(x: V) -> V {
    let size = x.abs();
    // The last place of a half is that of f16's subnormal numbers.
    let subnormal = (size + V::float(0.5)) - V::float(0.5);
    let near = size.less(V::float(1.0 / 16384.0)).select(subnormal, shortened(size, 13));
    V::float(65504.0).less(near).select(V::float(f32::INFINITY), near) | x & V::float(-0.0)
}

/// The nearest bf16.
#[inline(always)]
pub fn to_brain_float<V: Vector>(x: V) -> V {
    shortened(x, 16)
}
