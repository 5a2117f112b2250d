//! Reads elements as they are stored, and widens them.

use half::f16;
use lanecast_ir::DType;

use crate::vector::Vector;

/// Returns where they are: at `out`, or at `first` if they need no copy.
#[inline(always)]
pub unsafe fn strided<V: Vector>(
    first: *const u8,
    dtype: DType,
    stride: isize,
    out: *mut u32,
    count: usize,
) -> *const u32 {
    match dtype {
        _ if dtype.bytes() >= 4 && (stride == 1 || count == 1) => return first.cast(),
        DType::F16 if stride == 1 => {
            for at in (0..count).step_by(V::LANES) {
                V::load_halves(first.cast::<u16>().add(at)).store(out.add(at));
            }
        }
        _ => spaced(first, dtype, stride, out, count),
    }
    out
}

#[inline(never)]
unsafe fn spaced(first: *const u8, dtype: DType, stride: isize, out: *mut u32, count: usize) {
    read(first, dtype, out, count, |at| at as isize * stride);
}

/// As `strided`, with a listed offset added to each. `listed` may be the end of the room at `out`.
#[inline(never)]
pub unsafe fn gather(first: *const u8, dtype: DType, stride: isize, listed: *const i32, out: *mut u32, count: usize) {
    read(first, dtype, out, count, |at| at as isize * stride + listed.add(at).read() as isize);
}

#[inline(always)]
unsafe fn read(first: *const u8, dtype: DType, out: *mut u32, count: usize, offset: impl Fn(usize) -> isize) {
    macro_rules! each {
        (|$x:ident: $stored:ty| -> $widened:ty $body:block) => {
            for at in 0..count {
                let $x = first.cast::<$stored>().offset(offset(at)).read();
                out.cast::<$widened>().add(at).write($body);
            }
        };
    }
    match dtype {
        DType::Bool => each!(|x: u8| -> i32 { (x != 0).into() }),
        DType::I8 => each!(|x: i8| -> i32 { x.into() }),
        DType::U8 => each!(|x: u8| -> i32 { x.into() }),
        DType::I16 => each!(|x: i16| -> i32 { x.into() }),
        DType::U16 => each!(|x: u16| -> i32 { x.into() }),
        DType::F16 => each!(|x: u16| -> f32 { f16::from_bits(x).to_f32_const() }),
        DType::BF16 => each!(|x: u16| -> u32 { u32::from(x) << 16 }),
        DType::I32 | DType::U32 | DType::F32 => each!(|x: u32| -> u32 { x }),
        DType::I64 | DType::U64 | DType::F64 => each!(|x: u64| -> u64 { x }),
    }
}
