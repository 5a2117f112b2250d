//! WebAssembly's SIMD, without and with [relaxed SIMD](https://github.com/WebAssembly/relaxed-simd).

use std::arch::wasm32::*;

use super::Vector;

#[derive(Clone, Copy)]
pub struct Wasm<const IS_RELAXED: bool>(v128);

operators!(Wasm<false>: f32x4_add, f32x4_sub, f32x4_mul, f32x4_div, v128_and, v128_or, v128_xor);
operators!(Wasm<true>: f32x4_add, f32x4_sub, f32x4_mul, f32x4_div, v128_and, v128_or, v128_xor);

// pkg-template/tools/relax.js makes each call of these two one instruction, and says why. With Rust's own
// convention, they would return their result in memory.

#[inline(never)]
#[expect(improper_ctypes_definitions)]
extern "C" fn relaxed_madd(a: v128, b: v128, c: v128) -> v128 {
    f32x4_add(f32x4_mul(a, b), c)
}

#[inline(never)]
#[expect(improper_ctypes_definitions)]
extern "C" fn relaxed_dot_add(signed: v128, unsigned: v128, sum: v128) -> v128 {
    let even = i32x4_dot_i16x8(i16x8_shr(i16x8_shl(signed, 8), 8), v128_and(unsigned, u16x8_splat(255)));
    i32x4_add(i32x4_add(even, i32x4_dot_i16x8(i16x8_shr(signed, 8), u16x8_shr(unsigned, 8))), sum)
}

macro_rules! common {
    () => {
        const LANES: usize = 4;
        // The engine's registers are the processor's, and x86 has 16.
        const HAS_MANY_REGISTERS: bool = false;

        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }

        methods! {
            at_least(a, bound) => f32x4_pmax(a, bound);
            at_most(a, bound) => f32x4_pmin(a, bound);
            sqrt(a) => f32x4_sqrt(a);
            floor(a) => f32x4_floor(a);
            round(a) => f32x4_nearest(a);
            less(a, b) => f32x4_lt(a, b);
            less_or_equal(a, b) => f32x4_le(a, b);
            equal(a, b) => f32x4_eq(a, b);
            select(mask, a, b) => v128_bitselect(a, b, mask);
            to_int(a) => i32x4_trunc_sat_f32x4(a);
            to_float(a) => f32x4_convert_i32x4(a);
            int_add(a, b) => i32x4_add(a, b);
            int_sub(a, b) => i32x4_sub(a, b);
            int_mul(a, b) => i32x4_mul(a, b);
            int_min(a, b) => i32x4_min(a, b);
            int_max(a, b) => i32x4_max(a, b);
            int_less(a, b) => i32x4_lt(a, b);
            int_equal(a, b) => i32x4_eq(a, b);
            add_pairs(sum, a, b) => i32x4_add(sum, i32x4_dot_i16x8(a, b));
        }

        #[inline(always)]
        fn int(value: i32) -> Self {
            Self(i32x4_splat(value))
        }

        #[inline(always)]
        unsafe fn load_shorts(from: *const u16) -> Self {
            Self(u32x4_load_extend_u16x4(from))
        }

        #[inline(always)]
        fn shl(self, bits: u32) -> Self {
            Self(u32x4_shl(self.0, bits))
        }

        #[inline(always)]
        fn shr(self, bits: u32) -> Self {
            Self(u32x4_shr(self.0, bits))
        }

        #[inline(always)]
        fn sar(self, bits: u32) -> Self {
            Self(i32x4_shr(self.0, bits))
        }

        #[inline(always)]
        fn any(self) -> bool {
            v128_any_true(self.0)
        }

        #[inline(always)]
        fn sum(self) -> f32 {
            let two = f32x4_add(self.0, i32x4_shuffle::<2, 3, 2, 3>(self.0, self.0));
            f32x4_extract_lane::<0>(two) + f32x4_extract_lane::<1>(two)
        }

        #[inline(always)]
        fn greatest(self) -> f32 {
            let two = f32x4_pmax(self.0, i32x4_shuffle::<2, 3, 2, 3>(self.0, self.0));
            f32x4_extract_lane::<0>(f32x4_pmax(two, i32x4_shuffle::<1, 1, 3, 3>(two, two)))
        }
    };
}

impl Vector for Wasm<false> {
    common!();

    methods! {
        mul_add(a, b, c) => f32x4_add(f32x4_mul(a, b), c);
    }

    fn add_bytes(self, _: Self, _: Self) -> Self {
        unreachable!("its largest byte is 0")
    }
}

impl Vector for Wasm<true> {
    common!();

    methods! {
        mul_add(a, b, c) => relaxed_madd(a, b, c);
        add_bytes(sum, a, b) => relaxed_dot_add(b, a, sum);
    }
}
