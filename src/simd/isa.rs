//! The instruction sets, and the choice among them.

use crate::Job;
use crate::vector::{self, Vector};

/// Runs one task of a job. The last argument is the thread's own scratch memory.
pub type Runner = unsafe extern "C" fn(&Job, usize, *mut u8);

#[derive(Clone, Copy)]
pub struct Isa {
    pub name: &'static str,
    /// Of 32 bits, in a vector.
    pub lanes: usize,
    /// The largest unsigned byte that it multiplies exactly with a signed one. Zero if it has no such product.
    pub largest_byte: u8,
    pub runner: Runner,
}

impl Isa {
    fn of<V: Vector>(name: &'static str, largest_byte: u8) -> Self {
        Self { name, lanes: V::LANES, largest_byte, runner: Job::run::<V> }
    }

    /// Those that this processor has, the best first.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use vector::x86::{Avx2, Avx512};
            all.extend(Avx512::is_there().then(|| Self::of::<Avx512>("AVX-512", u8::MAX)));
            all.extend(Avx2::is_there().then(|| Self::of::<Avx2>("AVX2", 127)));
        }
        #[cfg(target_arch = "aarch64")]
        all.extend(vector::neon::Neon::is_there().then(|| Self::of::<vector::neon::Neon>("NEON", 127)));
        all.push(Self::of::<vector::plain::Plain>("plain", 0));
        all
    }

    /// Inlined, either of these would have its kernels compiled in the caller's crate, for size, and six times slower.
    #[cfg(target_arch = "wasm32")]
    #[inline(never)]
    pub fn simd() -> Self {
        Self::of::<vector::wasm::Wasm<false>>("SIMD", 0)
    }

    /// Relaxed SIMD promises products only of bytes up to 127. An engine does the same with larger ones every time.
    #[cfg(target_arch = "wasm32")]
    #[inline(never)]
    pub fn relaxed_simd() -> Self {
        type V = vector::wasm::Wasm<true>;
        let is_exact = vector::kernel!(V, {
            let [unsigned, signed] = std::hint::black_box([-1, 0x8080_8080u32.cast_signed()]).map(V::int);
            V::zero().add_bytes(unsigned, signed).int_equal(V::int(4 * 255 * -128)).any()
        });
        Self::of::<V>("relaxed SIMD", if is_exact { u8::MAX } else { 127 })
    }
}
