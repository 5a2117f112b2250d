//! The products of a row of weights with a few tokens, which share the work of reading it. That is what makes drafts
//! and batches cheap. Each token's sum is the same, bit for bit, whichever others it is with.

use std::array::from_fn;

use bytemuck::cast;
use lanecast_io::encoding::{Encoding, UNIT};
use wide::{f32x4, i16x8};

use super::floats::{dot, four};
use super::units::{Codes, LaneOrder, Unit};

/// Up to this many tokens are multiplied with a row as it is read. More are worth a tiled matmul.
pub const FEW_TOKENS: usize = 8;

/// Gives a result for each token.
pub type Dots = fn(Encoding, &[u8], &Activations, &mut [f32]);

/// A few tokens, rounded to 16 bits.
pub struct Activations {
    /// Unit by unit, and within a unit token by token.
    codes: Vec<UnitCodes>,
    factors: Vec<Factors>,
}

/// No load of it crosses a cache line.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct UnitCodes([i16x8; 4]);

/// Of one unit of each token.
#[derive(Clone, Copy, Default)]
struct Factors {
    scales: [f32; FEW_TOKENS],
    sums: [f32; FEW_TOKENS],
}

impl Activations {
    pub fn new(x: &[f32], tokens: usize, order: LaneOrder) -> Self {
        let all = x.as_chunks::<UNIT>().0;
        let units = all.len() / tokens;
        let columns: [usize; UNIT] = from_fn(|place| order(place / 8, place % 8));
        let mut codes = Vec::with_capacity(all.len());
        let mut factors = vec![Factors::default(); units];
        for (unit, own) in factors.iter_mut().enumerate() {
            for token in 0..tokens {
                let quads: [f32x4; 8] = cast(all[token * units + unit]);
                let peak = quads.iter().fold(f32x4::ZERO, |peak, quad| peak.fast_max(quad.abs())).reduce_max();
                let scale = peak / f32::from(i16::MAX);
                let factor = if scale.is_normal() { scale.recip() } else { 0.0 };
                let rounded: [i32; UNIT] = cast(quads.map(|quad| (quad * four(factor)).round_int()));
                // What is not finite must stay so.
                let poison = quads.iter().fold(f32x4::ZERO, |sum, &quad| sum + quad * f32x4::ZERO).reduce_add();
                let mut ordered = [0i16; UNIT];
                ordered.iter_mut().zip(&columns).for_each(|(code, &column)| *code = rounded[column % UNIT] as i16);
                codes.push(UnitCodes(cast(ordered)));
                own.scales[token] = scale;
                own.sums[token] = rounded.iter().sum::<i32>() as f32 * scale + poison;
            }
        }
        Self { codes, factors }
    }
}

/// For that many tokens, on this processor.
pub fn best<F: Codes>(tokens: usize) -> Dots {
    #[cfg(target_arch = "x86_64")]
    if avx2::is_there() {
        // With a fixed number of tokens, their sums stay in registers.
        macro_rules! each {
            ($($tokens:literal)*) => {
                // SAFETY: the processor has the features.
                [$(|encoding, row, x, y| unsafe { avx2::of_codes::<F, $tokens>(encoding, row, x, y) }),*]
            };
        }
        let all: [Dots; FEW_TOKENS] = each!(1 2 3 4 5 6 7 8);
        return all[tokens - 1];
    }
    if tokens == 1 { of_codes::<F, 1> } else { of_codes::<F, FEW_TOKENS> }
}

fn of_codes<F: Codes, const MOST: usize>(encoding: Encoding, row: &[u8], x: &Activations, y: &mut [f32]) {
    let tokens = if MOST == 1 { 1 } else { y.len().min(MOST) };
    let mut sums = const { [f32x4::ZERO; MOST] };
    let mut offsets = [0.0; MOST];
    let units = x.codes.chunks_exact(tokens).zip(&x.factors);
    F::each(encoding, row, units, |Unit { codes: [a, b, c, d], scale, offset }, (codes, factors)| {
        // No range, which would stay a loop of calls where the module is optimized for size.
        let mut token = 0;
        while token < MOST && token < codes.len() {
            let own = &codes[token].0;
            let products = a.dot(own[0]) + b.dot(own[1]) + c.dot(own[2]) + d.dot(own[3]);
            sums[token] += products.round_float() * four(scale * factors.scales[token]);
            offsets[token] += offset * factors.sums[token];
            token += 1;
        }
    });
    for token in 0..tokens {
        y[token] = sums[token].reduce_add() + offsets[token];
    }
}

/// `x` has a row for each of `y`.
pub fn of_floats(weights: &[f32], x: &[f32], y: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if weights.len().is_multiple_of(UNIT) && avx2::is_there() {
        // SAFETY: the processor has the features.
        return unsafe { avx2::of_floats(weights, x, y) };
    }
    y.iter_mut().zip(x.chunks_exact(weights.len())).for_each(|(y, x)| *y = dot(weights, x));
}

/// A build for any x86-64 has only vectors of 128 bits, with which a further token costs over half of the first.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::*;

    pub fn is_there() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
    }

    #[target_feature(enable = "avx2,fma")]
    pub fn of_codes<F: Codes, const TOKENS: usize>(encoding: Encoding, row: &[u8], x: &Activations, y: &mut [f32]) {
        let mut sums = [_mm256_setzero_ps(); TOKENS];
        let mut offsets = _mm256_setzero_ps();
        let units = x.codes.as_chunks::<TOKENS>().0.iter().zip(&x.factors);
        F::each(encoding, row, units, |unit, (codes, factors)| {
            let [low, high]: [__m256i; 2] = cast(unit.codes);
            let scales: [f32; FEW_TOKENS] = cast(_mm256_mul_ps(_mm256_set1_ps(unit.scale), cast(factors.scales)));
            offsets = _mm256_fmadd_ps(_mm256_set1_ps(unit.offset), cast(factors.sums), offsets);
            for token in 0..TOKENS {
                let [own_low, own_high]: [__m256i; 2] = cast(codes[token].0);
                let products = _mm256_add_epi32(_mm256_madd_epi16(low, own_low), _mm256_madd_epi16(high, own_high));
                sums[token] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), _mm256_set1_ps(scales[token]), sums[token]);
            }
        });
        let offsets: [f32; FEW_TOKENS] = cast(offsets);
        (0..TOKENS).for_each(|token| y[token] = total(sums[token]) + offsets[token]);
    }

    #[target_feature(enable = "avx2,fma")]
    pub fn of_floats(weights: &[f32], x: &[f32], y: &mut [f32]) {
        let weights = weights.as_chunks::<UNIT>().0;
        // Two tokens at a time share the loads of the weights.
        let (pairs, last) = y.as_chunks_mut::<2>();
        let mut rows = x.as_chunks::<UNIT>().0.chunks_exact(weights.len());
        let mut row = || rows.next().unwrap_or_default();
        pairs.iter_mut().for_each(|y| *y = products(weights, [row(), row()]));
        last.iter_mut().for_each(|y| [*y] = products(weights, [row()]));
    }

    #[target_feature(enable = "avx2,fma")]
    fn products<const TOKENS: usize>(weights: &[[f32; UNIT]], x: [&[[f32; UNIT]]; TOKENS]) -> [f32; TOKENS] {
        let x = x.map(|row| &row[..weights.len()]);
        let mut sums = [[_mm256_setzero_ps(); 4]; TOKENS];
        for (unit, &weights) in weights.iter().enumerate() {
            let weights: [__m256; 4] = cast(weights);
            for token in 0..TOKENS {
                let own: [__m256; 4] = cast(x[token][unit]);
                for part in 0..4 {
                    sums[token][part] = _mm256_fmadd_ps(weights[part], own[part], sums[token][part]);
                }
            }
        }
        from_fn(|token| {
            let [a, b, c, d] = sums[token];
            total(_mm256_add_ps(_mm256_add_ps(a, b), _mm256_add_ps(c, d)))
        })
    }

    #[inline(always)]
    fn total(lanes: __m256) -> f32 {
        let [low, high]: [f32x4; 2] = cast(lanes);
        (low + high).reduce_add()
    }
}
