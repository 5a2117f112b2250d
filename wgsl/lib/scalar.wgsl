// Activations, and the bits of floats. WGSL may assume that nothing is infinite or NaN, so these
// tell and make such values by their bits.

fn sigmoid(x: f32) -> f32 {
    // The bound keeps exp finite, and some devices' exp makes a number of NaN.
    return select(1.0 / (1.0 + exp(select(-x, 88.0, x < -88.0))), x, is_nan(x));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

const INFINITY_BITS = 0x7f800000u;
const NAN_BITS = 0x7fc00000u;
const SIGN_BIT = 0x80000000u;

fn magnitude_bits(x: f32) -> u32 {
    return bitcast<u32>(x) & ~SIGN_BIT;
}

fn is_nan(x: f32) -> bool {
    return magnitude_bits(x) > INFINITY_BITS;
}

fn is_finite(x: f32) -> bool {
    return magnitude_bits(x) < INFINITY_BITS;
}

fn with_sign_of(x: f32, other: f32) -> f32 {
    return from_float32(magnitude_bits(x) | (bitcast<u32>(other) & SIGN_BIT));
}

// To nearest, ties to even. The built-in conversions may round either way.
fn drop_bits(bits: u32, count: u32) -> u32 {
    return (bits + (1u << (count - 1u)) - 1u + ((bits >> count) & 1u)) >> count;
}

fn to_float32(x: f32) -> u32 {
    return bitcast<u32>(x);
}

fn from_float32(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

fn to_bfloat16(x: f32) -> u32 {
    return select(drop_bits(bitcast<u32>(x), 16u), NAN_BITS >> 16u, is_nan(x));
}

fn from_bfloat16(bits: u32) -> f32 {
    return bitcast<f32>(bits << 16u);
}

// Between the two exponents' biases, in place.
const REBIAS = 112u << 23u;

fn to_float16(x: f32) -> u32 {
    let normal = min(drop_bits(magnitude_bits(x) - REBIAS, 13u), 0x7c00u);
    let number = select(normal, u32(round(abs(x) * 0x1p24f)), magnitude_bits(x) < bitcast<u32>(0x1p-14f));
    return select(number, 0x7e00u, is_nan(x)) | ((bitcast<u32>(x) & SIGN_BIT) >> 16u);
}

fn from_float16(bits: u32) -> f32 {
    let magnitude = bits & 0x7fffu;
    let normal = (magnitude << 13u) + select(REBIAS, 2u * REBIAS, magnitude >= 0x7c00u);
    let number = select(normal, bitcast<u32>(f32(magnitude) * 0x1p-24f), magnitude < 0x400u);
    return bitcast<f32>(number | ((bits & 0x8000u) << 16u));
}
