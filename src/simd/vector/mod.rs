//! A vector of 32-bit lanes, in each instruction set. A lane is a float or an integer, as each method takes it.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

/// Each row has a method's name, its operands, and an expression of them. They take whichever type that needs.
macro_rules! methods {
    ($($name:ident($first:ident $(, $other:ident)*) => $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, unnecessary_transmutes, clippy::missing_transmute_annotations, clippy::useless_transmute)]
        fn $name(self $(, $other: Self)*) -> Self {
            use std::mem::transmute;
            // SAFETY: only `Isa::runner` names a vector's type, and any bits are a vector.
            unsafe {
                let $first = transmute(self.0);
                $(let $other = transmute($other.0);)*
                Self(transmute($body))
            }
        }
    )*};
}

/// The operators, from the functions for `+ - * / & | ^`.
macro_rules! operators {
    ($type:ty: $($function:path),*) => {
        operators!(@ $type: [Add add, Sub sub, Mul mul, Div div, BitAnd bitand, BitOr bitor, BitXor bitxor] $($function),*);
    };
    (@ $type:ty: [$($trait:ident $method:ident),*] $($function:path),*) => {$(
        impl std::ops::$trait for $type {
            type Output = Self;

            methods!($method(a, b) => $function(a, b););
        }
    )*};
}

#[cfg(target_arch = "aarch64")]
pub mod neon;
#[cfg(not(target_arch = "wasm32"))]
pub mod plain;
#[cfg(target_arch = "wasm32")]
pub mod wasm;
#[cfg(target_arch = "x86_64")]
pub mod x86;

pub const MOST_LANES: usize = 16;

/// A comparison gives a mask: all of a lane's bits where it holds, and none elsewhere.
///
/// Whatever uses a vector must be inlined into a function that has the instructions, which is one of `enabled`'s.
pub trait Vector:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
{
    const LANES: usize;
    /// Whether there are 32 registers, and not 16.
    const HAS_MANY_REGISTERS: bool;

    /// Calls `work` in a function of its own that may use the instructions.
    fn enabled<R>(work: impl FnOnce() -> R) -> R;

    fn int(value: i32) -> Self;
    /// 16-bit numbers, each into the low half of a lane.
    unsafe fn load_shorts(from: *const u16) -> Self;
    fn shl(self, bits: u32) -> Self;
    fn shr(self, bits: u32) -> Self;
    /// With the sign.
    fn sar(self, bits: u32) -> Self;

    /// `self * factor + addend`, rounded once or twice.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// A NaN in `self` stays.
    fn at_least(self, bound: Self) -> Self;
    fn at_most(self, bound: Self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    /// Ties go to even.
    fn round(self) -> Self;
    fn less(self, other: Self) -> Self;
    fn less_or_equal(self, other: Self) -> Self;
    fn equal(self, other: Self) -> Self;
    /// `self` is a mask.
    fn select(self, then: Self, otherwise: Self) -> Self;
    /// Of a mask.
    fn any(self) -> bool;
    fn sum(self) -> f32;
    /// Of lanes that are not NaN.
    fn greatest(self) -> f32;

    fn to_float(self) -> Self;
    /// Toward zero, for floats that an I32 holds.
    fn to_int(self) -> Self;
    fn int_add(self, other: Self) -> Self;
    fn int_sub(self, other: Self) -> Self;
    fn int_mul(self, other: Self) -> Self;
    fn int_min(self, other: Self) -> Self;
    fn int_max(self, other: Self) -> Self;
    fn int_less(self, other: Self) -> Self;
    fn int_equal(self, other: Self) -> Self;

    /// Adds to each lane the dot product of two pairs of signed 16-bit numbers.
    fn add_pairs(self, a: Self, b: Self) -> Self;
    /// Adds that of four unsigned bytes and four signed ones. `Isa::largest_byte` bounds the unsigned ones.
    fn add_bytes(self, unsigned: Self, signed: Self) -> Self;

    #[inline(always)]
    fn float(value: f32) -> Self {
        Self::int(value.to_bits().cast_signed())
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::int(0)
    }

    /// `T` has four bytes.
    #[inline(always)]
    unsafe fn load<T>(from: *const T) -> Self {
        from.cast::<Self>().read_unaligned()
    }

    /// One word into all lanes.
    #[inline(always)]
    unsafe fn broadcast<T>(from: *const T) -> Self {
        Self::int(from.cast::<i32>().read())
    }

    #[inline(always)]
    unsafe fn store<T>(self, to: *mut T) {
        to.cast::<Self>().write_unaligned(self);
    }

    /// `count` is less than all.
    #[inline(always)]
    unsafe fn store_first<T>(self, to: *mut T, count: usize) {
        let lanes = (&raw const self).cast::<u32>();
        // Not a loop over `count`, which would become a call.
        for lane in 0..Self::LANES - 1 {
            if lane < count {
                to.cast::<u32>().add(lane).write(lanes.add(lane).read());
            }
        }
    }

    #[inline(always)]
    unsafe fn load_halves(from: *const u16) -> Self {
        let bits = Self::load_shorts(from).shl(16);
        let size = bits.shl(1).shr(4) * Self::int((127 + 112) << 23);
        let unless_finite = Self::float(65536.0).less_or_equal(size) & Self::float(f32::INFINITY);
        size | unless_finite | bits & Self::int(i32::MIN)
    }

    /// Asks for that many words to be brought into the cache. They need not exist.
    #[inline(always)]
    fn prefetch(_first: *const u32, _count: usize) {
        #[cfg(target_arch = "x86_64")]
        for at in (0.._count).step_by(16) {
            // SAFETY: it reads nothing.
            unsafe { std::arch::x86_64::_mm_prefetch::<3>(_first.wrapping_add(at).cast()) };
        }
    }

    /// Each lane's number.
    #[inline(always)]
    fn iota() -> Self {
        const ALL: [i32; MOST_LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        // SAFETY: no vector is longer.
        unsafe { Self::load(ALL.as_ptr()) }
    }

    /// The mask of the first lanes.
    #[inline(always)]
    fn first(count: usize) -> Self {
        Self::iota().int_less(Self::int(count as i32))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self & Self::int(i32::MAX)
    }

    #[inline(always)]
    fn neg(self) -> Self {
        self ^ Self::int(i32::MIN)
    }

    #[inline(always)]
    fn is_nan(self) -> Self {
        self.equal(self) ^ Self::int(-1)
    }
}

/// Runs its body in a function of its own that may use the instructions of `$vector`.
macro_rules! kernel {
    ($vector:ident, $body:expr) => {
        $vector::enabled(
            #[inline(always)]
            move || $body,
        )
    };
}

/// Writes `$count` words at `$out` and no more. `$body` gives the vector at `$at`.
macro_rules! fill {
    ($vector:ident, $out:expr, $count:expr, |$at:ident| $body:expr) => {{
        let (out, count) = ($out, $count);
        let mut $at = 0;
        while $at < count {
            let value: $vector = $body;
            if $at + $vector::LANES <= count {
                value.store(out.add($at));
            } else {
                value.store_first(out.add($at), count - $at);
            }
            $at += $vector::LANES;
        }
    }};
}

/// The sum of `$count` floats, of which `$body` gives the vector at `$at`. In f32, a long one would stop growing.
macro_rules! total {
    ($vector:ident, $count:expr, |$at:ident| $body:expr) => {{
        let count = $count;
        let mut total = 0.0;
        let mut $at = 0;
        while $at < count {
            let mut sum = $vector::zero();
            let end = count.min($at + 64 * $vector::LANES);
            while $at < end {
                let value: $vector = $body;
                sum = sum + if $at + $vector::LANES <= count { value } else { value & $vector::first(count - $at) };
                $at += $vector::LANES;
            }
            total += f64::from(sum.sum());
        }
        total
    }};
}

pub(crate) use {fill, kernel, total};
