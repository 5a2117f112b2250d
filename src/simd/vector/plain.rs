//! Arrays, for any other processor. The compiler makes of them what it can.

use std::array::from_fn;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

use super::Vector;

#[derive(Clone, Copy)]
pub struct Plain([i32; 4]);

#[inline(always)]
fn each<T: Copy, R>(a: [T; 4], b: [T; 4], combine: impl Fn(T, T) -> R) -> [R; 4] {
    from_fn(|lane| combine(a[lane], b[lane]))
}

#[inline(always)]
fn mask<T: Copy>(a: [T; 4], b: [T; 4], holds: impl Fn(T, T) -> bool) -> [i32; 4] {
    each(a, b, |a, b| -i32::from(holds(a, b)))
}

macro_rules! lanewise {
    ($($name:ident $type:ty),*) => {$(
        #[inline(always)]
        fn $name(a: [$type; 4], b: [$type; 4]) -> [$type; 4] {
            each(a, b, <$type>::$name)
        }
    )*};
}

lanewise!(add f32, sub f32, mul f32, div f32, bitand i32, bitor i32, bitxor i32);
operators!(Plain: add, sub, mul, div, bitand, bitor, bitxor);

impl Vector for Plain {
    const LANES: usize = 4;
    const HAS_MANY_REGISTERS: bool = false;

    #[inline(never)]
    fn enabled<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        mul_add(a, b, c) => add(mul(a, b), c);
        at_least(a, bound) => each(a, bound, |a: f32, bound| if a < bound { bound } else { a });
        at_most(a, bound) => each(a, bound, |a: f32, bound| if bound < a { bound } else { a });
        sqrt(a) => <[f32; 4]>::map(a, f32::sqrt);
        floor(a) => <[f32; 4]>::map(a, f32::floor);
        round(a) => <[f32; 4]>::map(a, f32::round_ties_even);
        less(a, b) => mask(a, b, |a: f32, b| a < b);
        less_or_equal(a, b) => mask(a, b, |a: f32, b| a <= b);
        equal(a, b) => mask(a, b, |a: f32, b| a == b);
        select(mask, a, b) => bitxor(b, bitand(mask, bitxor(a, b)));
        to_float(a) => <[i32; 4]>::map(a, |a| a as f32);
        to_int(a) => <[f32; 4]>::map(a, |a| a as i32);
        int_add(a, b) => each(a, b, i32::wrapping_add);
        int_sub(a, b) => each(a, b, i32::wrapping_sub);
        int_mul(a, b) => each(a, b, i32::wrapping_mul);
        int_min(a, b) => each(a, b, i32::min);
        int_max(a, b) => each(a, b, i32::max);
        int_less(a, b) => mask(a, b, |a: i32, b| a < b);
        int_equal(a, b) => mask(a, b, |a: i32, b| a == b);
    }

    #[inline(always)]
    fn add_pairs(self, a: Self, b: Self) -> Self {
        self.int_add(a.sar(16).int_mul(b.sar(16))).int_add(a.shl(16).sar(16).int_mul(b.shl(16).sar(16)))
    }

    fn add_bytes(self, _: Self, _: Self) -> Self {
        unreachable!("its largest byte is 0")
    }

    #[inline(always)]
    fn int(value: i32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn load_shorts(from: *const u16) -> Self {
        Self(from.cast::<[u16; 4]>().read().map(i32::from))
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        Self(self.0.map(|lane| lane << bits))
    }

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        Self(self.0.map(|lane| (lane.cast_unsigned() >> bits).cast_signed()))
    }

    #[inline(always)]
    fn sar(self, bits: u32) -> Self {
        Self(self.0.map(|lane| lane >> bits))
    }

    #[inline(always)]
    fn any(self) -> bool {
        self.0 != [0; 4]
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let [a, b, c, d] = self.0.map(|lane| f32::from_bits(lane.cast_unsigned()));
        (a + c) + (b + d)
    }

    #[inline(always)]
    fn greatest(self) -> f32 {
        let [a, b, c, d] = self.0.map(|lane| f32::from_bits(lane.cast_unsigned()));
        a.max(c).max(b.max(d))
    }
}
