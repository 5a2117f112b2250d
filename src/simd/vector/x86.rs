//! AVX2 with FMA and F16C, and AVX-512 with VNNI.

use std::arch::x86_64::*;

use super::Vector;

#[derive(Clone, Copy)]
pub struct Avx2(__m256i);

impl Avx2 {
    pub fn is_there() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
    }

    #[inline(always)]
    unsafe fn halves(self) -> [__m128; 2] {
        let floats = _mm256_castsi256_ps(self.0);
        [_mm256_castps256_ps128(floats), _mm256_extractf128_ps::<1>(floats)]
    }
}

operators!(Avx2: _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps, _mm256_and_si256, _mm256_or_si256, _mm256_xor_si256);

// SAFETY, of each block: only `Isa::runner` names the type, where the processor has the instructions.
impl Vector for Avx2 {
    const LANES: usize = 8;
    const HAS_MANY_REGISTERS: bool = false;

    #[inline(always)]
    fn enabled<R>(work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn call<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        unsafe { call(work) }
    }

    methods! {
        mul_add(a, b, c) => _mm256_fmadd_ps(a, b, c);
        at_least(a, bound) => _mm256_max_ps(bound, a);
        at_most(a, bound) => _mm256_min_ps(bound, a);
        sqrt(a) => _mm256_sqrt_ps(a);
        floor(a) => _mm256_floor_ps(a);
        round(a) => _mm256_round_ps::<8>(a);
        less(a, b) => _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        less_or_equal(a, b) => _mm256_cmp_ps::<_CMP_LE_OQ>(a, b);
        equal(a, b) => _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b);
        select(mask, a, b) => _mm256_blendv_ps(b, a, mask);
        to_float(a) => _mm256_cvtepi32_ps(a);
        to_int(a) => _mm256_cvttps_epi32(a);
        int_add(a, b) => _mm256_add_epi32(a, b);
        int_sub(a, b) => _mm256_sub_epi32(a, b);
        int_mul(a, b) => _mm256_mullo_epi32(a, b);
        int_min(a, b) => _mm256_min_epi32(a, b);
        int_max(a, b) => _mm256_max_epi32(a, b);
        int_less(a, b) => _mm256_cmpgt_epi32(b, a);
        int_equal(a, b) => _mm256_cmpeq_epi32(a, b);
        add_pairs(sum, a, b) => _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
        add_bytes(sum, a, b) => _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1)));
    }

    #[inline(always)]
    fn int(value: i32) -> Self {
        Self(unsafe { _mm256_set1_epi32(value) })
    }

    #[inline(always)]
    unsafe fn load_shorts(from: *const u16) -> Self {
        Self(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_halves(from: *const u16) -> Self {
        Self(_mm256_castps_si256(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))))
    }

    #[inline(always)]
    unsafe fn store_first<T>(self, to: *mut T, count: usize) {
        _mm256_maskstore_epi32(to.cast(), Self::first(count).0, self.0);
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        Self(unsafe { _mm256_sllv_epi32(self.0, _mm256_set1_epi32(bits as i32)) })
    }

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        Self(unsafe { _mm256_srlv_epi32(self.0, _mm256_set1_epi32(bits as i32)) })
    }

    #[inline(always)]
    fn sar(self, bits: u32) -> Self {
        Self(unsafe { _mm256_srav_epi32(self.0, _mm256_set1_epi32(bits as i32)) })
    }

    #[inline(always)]
    fn any(self) -> bool {
        unsafe { _mm256_movemask_epi8(self.0) != 0 }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe {
            let [low, high] = self.halves();
            let four = _mm_add_ps(low, high);
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn greatest(self) -> f32 {
        unsafe {
            let [low, high] = self.halves();
            let four = _mm_max_ps(low, high);
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(__m512i);

impl Avx512 {
    pub fn is_there() -> bool {
        is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }
}

operators!(Avx512: _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps, _mm512_and_si512, _mm512_or_si512, _mm512_xor_si512);

// SAFETY, of each block: as for `Avx2`.
impl Vector for Avx512 {
    const LANES: usize = 16;
    const HAS_MANY_REGISTERS: bool = true;

    #[inline(always)]
    fn enabled<R>(work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512vnni,avx512bw,avx512dq,avx512vl")]
        fn call<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        unsafe { call(work) }
    }

    methods! {
        mul_add(a, b, c) => _mm512_fmadd_ps(a, b, c);
        at_least(a, bound) => _mm512_max_ps(bound, a);
        at_most(a, bound) => _mm512_min_ps(bound, a);
        sqrt(a) => _mm512_sqrt_ps(a);
        floor(a) => _mm512_roundscale_ps::<9>(a);
        round(a) => _mm512_roundscale_ps::<8>(a);
        less(a, b) => _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b));
        less_or_equal(a, b) => _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b));
        equal(a, b) => _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b));
        select(mask, a, b) => _mm512_mask_blend_epi32(_mm512_movepi32_mask(mask), b, a);
        to_float(a) => _mm512_cvtepi32_ps(a);
        to_int(a) => _mm512_cvttps_epi32(a);
        int_add(a, b) => _mm512_add_epi32(a, b);
        int_sub(a, b) => _mm512_sub_epi32(a, b);
        int_mul(a, b) => _mm512_mullo_epi32(a, b);
        int_min(a, b) => _mm512_min_epi32(a, b);
        int_max(a, b) => _mm512_max_epi32(a, b);
        int_less(a, b) => _mm512_movm_epi32(_mm512_cmplt_epi32_mask(a, b));
        int_equal(a, b) => _mm512_movm_epi32(_mm512_cmpeq_epi32_mask(a, b));
        add_pairs(sum, a, b) => _mm512_dpwssd_epi32(sum, a, b);
        add_bytes(sum, a, b) => _mm512_dpbusd_epi32(sum, a, b);
    }

    #[inline(always)]
    fn int(value: i32) -> Self {
        Self(unsafe { _mm512_set1_epi32(value) })
    }

    #[inline(always)]
    unsafe fn load_shorts(from: *const u16) -> Self {
        Self(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_halves(from: *const u16) -> Self {
        Self(_mm512_castps_si512(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))))
    }

    #[inline(always)]
    unsafe fn store_first<T>(self, to: *mut T, count: usize) {
        _mm512_mask_storeu_epi32(to.cast(), (1 << count) - 1, self.0);
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        Self(unsafe { _mm512_sllv_epi32(self.0, _mm512_set1_epi32(bits as i32)) })
    }

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        Self(unsafe { _mm512_srlv_epi32(self.0, _mm512_set1_epi32(bits as i32)) })
    }

    #[inline(always)]
    fn sar(self, bits: u32) -> Self {
        Self(unsafe { _mm512_srav_epi32(self.0, _mm512_set1_epi32(bits as i32)) })
    }

    #[inline(always)]
    fn any(self) -> bool {
        unsafe { _mm512_movepi32_mask(self.0) != 0 }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { _mm512_reduce_add_ps(_mm512_castsi512_ps(self.0)) }
    }

    #[inline(always)]
    fn greatest(self) -> f32 {
        unsafe { _mm512_reduce_max_ps(_mm512_castsi512_ps(self.0)) }
    }
}
