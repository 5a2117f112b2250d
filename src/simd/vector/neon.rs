//! NEON with the dot product extension, as every Arm core for phones and laptops has had since 2018.

use std::arch::aarch64::*;
use std::arch::asm;

use super::Vector;

#[derive(Clone, Copy)]
pub struct Neon(int32x4_t);

impl Neon {
    pub fn is_there() -> bool {
        std::arch::is_aarch64_feature_detected!("dotprod")
    }
}

/// Both factors are signed. Rust has no stable intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn signed_dot(mut sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    sum
}

operators!(Neon: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32, vandq_s32, vorrq_s32, veorq_s32);

// SAFETY, of each block: only `Isa::runner` names the type, where the processor has the instructions.
impl Vector for Neon {
    const LANES: usize = 4;
    const HAS_MANY_REGISTERS: bool = true;

    #[inline(always)]
    fn enabled<R>(work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn call<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        unsafe { call(work) }
    }

    methods! {
        mul_add(a, b, c) => vfmaq_f32(c, a, b);
        at_least(a, bound) => vbslq_f32(vcltq_f32(a, bound), bound, a);
        at_most(a, bound) => vbslq_f32(vcltq_f32(bound, a), bound, a);
        sqrt(a) => vsqrtq_f32(a);
        floor(a) => vrndmq_f32(a);
        round(a) => vrndnq_f32(a);
        less(a, b) => vcltq_f32(a, b);
        less_or_equal(a, b) => vcleq_f32(a, b);
        equal(a, b) => vceqq_f32(a, b);
        select(mask, a, b) => vbslq_s32(mask, a, b);
        to_float(a) => vcvtq_f32_s32(a);
        to_int(a) => vcvtq_s32_f32(a);
        int_add(a, b) => vaddq_s32(a, b);
        int_sub(a, b) => vsubq_s32(a, b);
        int_mul(a, b) => vmulq_s32(a, b);
        int_min(a, b) => vminq_s32(a, b);
        int_max(a, b) => vmaxq_s32(a, b);
        int_less(a, b) => vcltq_s32(a, b);
        int_equal(a, b) => vceqq_s32(a, b);
        add_pairs(sum, a, b) => vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
        add_bytes(sum, a, b) => signed_dot(sum, a, b);
    }

    #[inline(always)]
    fn int(value: i32) -> Self {
        Self(unsafe { vdupq_n_s32(value) })
    }

    #[inline(always)]
    unsafe fn load_shorts(from: *const u16) -> Self {
        Self(vreinterpretq_s32_u32(vmovl_u16(vld1_u16(from))))
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        Self(unsafe { vshlq_s32(self.0, vdupq_n_s32(bits as i32)) })
    }

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        Self(unsafe { vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(self.0), vdupq_n_s32(-(bits as i32)))) })
    }

    #[inline(always)]
    fn sar(self, bits: u32) -> Self {
        Self(unsafe { vshlq_s32(self.0, vdupq_n_s32(-(bits as i32))) })
    }

    #[inline(always)]
    fn any(self) -> bool {
        unsafe { vminvq_s32(self.0) != 0 }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { vaddvq_f32(vreinterpretq_f32_s32(self.0)) }
    }

    #[inline(always)]
    fn greatest(self) -> f32 {
        unsafe { vmaxvq_f32(vreinterpretq_f32_s32(self.0)) }
    }
}
