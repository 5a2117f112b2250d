//! Reads the common weight formats in SIMD, 32 weights at a time.
//!
//! Shifts and masks leave a unit's codes out of order. The activations, which are far fewer, are put in that order too.
//! The wasm modules are optimized for size, so what must be inlined says so, and arrays are spelled out.

use std::array::from_fn;
use std::borrow::Cow;
use std::sync::LazyLock;

use bytemuck::cast;
use half::f16;
use lanecast_io::encoding::{Encoding, NBits, UNIT};
use wide::{f32x4, i16x8, i32x4, u16x8, u32x4};

use super::dots::{self, Dots};
use super::floats::{eight, four};

/// The column in a unit of each lane of each of its four vectors.
pub type LaneOrder = fn(usize, usize) -> usize;

const IN_ORDER: LaneOrder = |vector, lane| 8 * vector + lane;
/// The even bytes of a half, then its odd ones.
const BY_BYTES: LaneOrder = |vector, lane| 16 * (vector / 2) + 2 * lane + vector % 2;
const BY_NIBBLES: LaneOrder = |vector, lane| 4 * lane + vector;

type Halves = [f32; 1 << 16];

static HALVES: LazyLock<Box<Halves>> = LazyLock::new(|| {
    let all: Box<[f32]> = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).collect();
    all.try_into().expect("there is one for each bit pattern")
});

pub struct RowReader {
    pub order: LaneOrder,
    /// Into the order of `reordered`.
    pub decode: fn(Encoding, &[u8], &mut [f32]),
    is_plain: bool,
    /// For a number of tokens.
    pub dots: Option<fn(usize) -> Dots>,
}

impl RowReader {
    pub fn of(encoding: Encoding, cols: usize) -> Self {
        let plain = Self { order: IN_ORDER, decode: Encoding::decode_row, is_plain: true, dots: None };
        match encoding {
            _ if !cols.is_multiple_of(UNIT) => plain,
            Encoding::BF16 => Self { decode: decode_floats::<true>, is_plain: false, ..plain },
            Encoding::F16 => Self { decode: decode_floats::<false>, is_plain: false, ..plain },
            Encoding::NBits(NBits { bits: 4, block: UNIT.., signed: false, .. }) => Self::by::<Nibbles>(BY_NIBBLES),
            Encoding::Blocks(format) => match format.name {
                "Q4_0" => Self::by::<Small<18>>(BY_BYTES),
                "Q4_1" => Self::by::<Small<20>>(BY_BYTES),
                "Q5_0" => Self::by::<Small<22>>(BY_BYTES),
                "Q5_1" => Self::by::<Small<24>>(BY_BYTES),
                "Q8_0" => Self::by::<Q8>(BY_BYTES),
                "Q4_K" => Self::by::<WithMinimums<144>>(BY_BYTES),
                "Q5_K" => Self::by::<WithMinimums<176>>(BY_BYTES),
                "Q6_K" => Self::by::<Q6>(BY_BYTES),
                _ => plain,
            },
            _ => plain,
        }
    }

    fn by<F: Codes>(order: LaneOrder) -> Self {
        Self { order, decode: decode::<F>, is_plain: false, dots: Some(dots::best::<F>) }
    }

    /// As floats, a vector's even lanes come before its odd ones.
    pub fn reordered<'a>(&self, x: &'a [f32]) -> Cow<'a, [f32]> {
        if self.is_plain {
            return x.into();
        }
        let columns: [usize; UNIT] = from_fn(|place| (self.order)(place / 8, place % 4 * 2 + place / 4 % 2));
        x.chunks_exact(UNIT).flat_map(|unit| columns.iter().map(|&column| unit[column])).collect()
    }
}

/// Each weight is `scale * code + offset`.
pub struct Unit {
    pub codes: [i16x8; 4],
    pub scale: f32,
    pub offset: f32,
}

pub trait Codes {
    /// Gives `visit` each unit of the row, with its own one of `others`.
    fn each<T>(encoding: Encoding, row: &[u8], others: impl ExactSizeIterator<Item = T>, visit: impl FnMut(Unit, T));
}

fn decode<F: Codes>(encoding: Encoding, row: &[u8], out: &mut [f32]) {
    F::each(encoding, row, out.as_chunks_mut::<UNIT>().0.iter_mut(), |Unit { codes, scale, offset }, out| {
        for (&codes, out) in codes.iter().zip(out.as_chunks_mut::<8>().0) {
            let pairs: i32x4 = cast(codes);
            let even: i32x4 = (pairs << 16) >> 16;
            let odd: i32x4 = pairs >> 16;
            *out =
                cast([even.round_float() * four(scale) + four(offset), odd.round_float() * four(scale) + four(offset)]);
        }
    });
}

fn decode_floats<const IS_BF16: bool>(_: Encoding, row: &[u8], out: &mut [f32]) {
    /// From the upper half of each lane.
    #[inline(always)]
    fn widen_f16(bits: u32x4) -> u32x4 {
        const EXPONENT: u32 = 0x7f80_0000;
        let rebias = f32::from_bits((127 + 112) << 23);
        let size = cast::<_, f32x4>((bits << 1u32) >> 4u32) * four(rebias);
        let unless_finite = cast::<_, u32x4>(size.simd_ge(four(65536.0))) & const { u32x4::splat(EXPONENT) };
        cast::<_, u32x4>(size) | unless_finite | bits & const { u32x4::splat(1 << 31) }
    }
    for (&bytes, out) in row.as_chunks::<16>().0.iter().zip(out.as_chunks_mut::<8>().0) {
        let pairs: u32x4 = cast(bytes);
        let even = pairs << 16u32;
        let odd = pairs & const { u32x4::splat(0xffff_0000) };
        *out = cast(if IS_BF16 { [even, odd] } else { [widen_f16(even), widen_f16(odd)] });
    }
}

#[inline(always)]
fn load(bytes: &[u8], at: usize) -> u16x8 {
    bytemuck::pod_read_unaligned(&bytes[at..at + 16])
}

#[inline(always)]
fn pair(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
fn field(lanes: u16x8, shift: u32, mask: u16) -> i16x8 {
    cast((lanes >> shift) & eight(mask))
}

/// A field of each of 32 bytes.
#[inline(always)]
fn fields(bytes: &[u8], at: usize, shift: u32, mask: u16) -> [i16x8; 4] {
    let first = load(bytes, at) >> shift;
    let second = load(bytes, at + 16) >> shift;
    [field(first, 0, mask), field(first, 8, mask), field(second, 0, mask), field(second, 8, mask)]
}

#[inline(always)]
fn with_high_bits(low: [i16x8; 4], high: [i16x8; 4]) -> [i16x8; 4] {
    [low[0] | high[0] << 4u32, low[1] | high[1] << 4u32, low[2] | high[2] << 4u32, low[3] | high[3] << 4u32]
}

/// Q4_0, Q4_1, Q5_0 and Q5_1, by the bytes of a block: a scale, perhaps a minimum, perhaps fifth bits, and nibbles.
struct Small<const BYTES: usize>;

impl<const BYTES: usize> Codes for Small<BYTES> {
    #[inline(always)]
    fn each<T>(_: Encoding, row: &[u8], others: impl ExactSizeIterator<Item = T>, mut visit: impl FnMut(Unit, T)) {
        /// Moves bit `2 * lane + parity` to the top of each lane, and from there to the bottom.
        #[inline(always)]
        fn spread(bits: u16, parity: u32) -> i16x8 {
            let factors = u16x8::from_array([1 << 15, 1 << 13, 1 << 11, 1 << 9, 1 << 7, 1 << 5, 1 << 3, 1 << 1]);
            cast((eight(bits >> parity) * factors) >> 15u32)
        }
        let halves = &**HALVES;
        let has_minimum = BYTES.is_multiple_of(4);
        let has_fifths = BYTES > 20;
        for (block, other) in row.as_chunks::<BYTES>().0.iter().zip(others) {
            let scale = halves[pair(block, 0) as usize];
            let nibbles = load(block, BYTES - 16);
            let mut codes =
                [field(nibbles, 0, 15), field(nibbles, 8, 15), field(nibbles, 4, 15), field(nibbles, 12, 15)];
            if has_fifths {
                let first = pair(block, BYTES - 20);
                let second = pair(block, BYTES - 18);
                codes =
                    with_high_bits(codes, [spread(first, 0), spread(first, 1), spread(second, 0), spread(second, 1)]);
            }
            let centre = if has_fifths { 16.0 } else { 8.0 };
            let offset = if has_minimum { halves[pair(block, 2) as usize] } else { scale * -centre };
            visit(Unit { codes, scale, offset }, other);
        }
    }
}

struct Q8;

impl Codes for Q8 {
    #[inline(always)]
    fn each<T>(_: Encoding, row: &[u8], others: impl ExactSizeIterator<Item = T>, mut visit: impl FnMut(Unit, T)) {
        let halves = &**HALVES;
        for (block, other) in row.as_chunks::<34>().0.iter().zip(others) {
            let first: i16x8 = cast(load(block, 2));
            let second: i16x8 = cast(load(block, 18));
            let codes = [(first << 8u32) >> 8u32, first >> 8u32, (second << 8u32) >> 8u32, second >> 8u32];
            visit(Unit { codes, scale: halves[pair(block, 0) as usize], offset: 0.0 }, other);
        }
    }
}

/// Q4_K and Q5_K, by the bytes of a block.
struct WithMinimums<const BYTES: usize>;

impl<const BYTES: usize> Codes for WithMinimums<BYTES> {
    #[inline(always)]
    fn each<T>(_: Encoding, row: &[u8], mut others: impl ExactSizeIterator<Item = T>, mut visit: impl FnMut(Unit, T)) {
        /// The six bits of each of eight units, a byte each. `low` has the four lower ones of the later units.
        #[inline(always)]
        fn six_bits(own: u32, low: u32) -> u64 {
            u64::from(own & 0x3f3f_3f3f) | u64::from(low & 0x0f0f_0f0f | (own >> 2) & 0x3030_3030) << 32
        }
        let halves = &**HALVES;
        for block in row.as_chunks::<BYTES>().0 {
            let [_, scales, minimums, low]: [u32; 4] = cast(load(block, 0));
            let scales = six_bits(scales, low);
            let minimums = six_bits(minimums, low >> 4);
            let scale = halves[pair(block, 0) as usize];
            let minimum = halves[pair(block, 2) as usize];
            for unit in 0..8 {
                let Some(other) = others.next() else { return };
                let mut codes = fields(block, BYTES - 128 + unit / 2 * 32, unit as u32 % 2 * 4, 15);
                if BYTES > 144 {
                    codes = with_high_bits(codes, fields(block, 16, unit as u32, 1));
                }
                let own = f32::from((scales >> (8 * unit)) as u8);
                let least = f32::from((minimums >> (8 * unit)) as u8);
                visit(Unit { codes, scale: scale * own, offset: -minimum * least }, other);
            }
        }
    }
}

/// Q6_K. Each half of a unit has a small scale, which goes into its codes.
struct Q6;

impl Codes for Q6 {
    #[inline(always)]
    fn each<T>(_: Encoding, row: &[u8], mut others: impl ExactSizeIterator<Item = T>, mut visit: impl FnMut(Unit, T)) {
        let halves = &**HALVES;
        let centre = const { i16x8::splat(32) };
        for block in row.as_chunks::<210>().0 {
            let scale = halves[pair(block, 208) as usize];
            for unit in 0..8 {
                let Some(other) = others.next() else { return };
                let low = fields(block, unit / 4 * 64 + unit % 2 * 32, unit as u32 % 4 / 2 * 4, 15);
                let [a, b, c, d] = with_high_bits(low, fields(block, 128 + unit / 4 * 32, unit as u32 % 4 * 2, 3));
                let first: i16x8 = cast(eight(block[192 + 2 * unit].cast_signed() as u16));
                let second: i16x8 = cast(eight(block[193 + 2 * unit].cast_signed() as u16));
                let codes = [(a - centre) * first, (b - centre) * first, (c - centre) * second, (d - centre) * second];
                visit(Unit { codes, scale, offset: 0.0 }, other);
            }
        }
    }
}

/// ONNX's blocks of four bits.
struct Nibbles;

impl Codes for Nibbles {
    #[inline(always)]
    fn each<T>(
        encoding: Encoding,
        row: &[u8],
        others: impl ExactSizeIterator<Item = T>,
        mut visit: impl FnMut(Unit, T),
    ) {
        let Encoding::NBits(layout) = encoding else { return };
        let [codes, scales, zeros] = layout.split(row, others.len() * UNIT);
        let shift = (layout.block / UNIT).ilog2();
        let mut factors = [0.0; 2];
        for (unit, (&bytes, other)) in codes.as_chunks::<16>().0.iter().zip(others).enumerate() {
            if unit >> shift << shift == unit {
                factors = layout.scale_and_zero(scales, zeros, unit >> shift);
            }
            let nibbles = cast(bytes);
            let [scale, zero] = factors;
            let codes = [field(nibbles, 0, 15), field(nibbles, 4, 15), field(nibbles, 8, 15), field(nibbles, 12, 15)];
            visit(Unit { codes, scale, offset: -scale * zero }, other);
        }
    }
}
