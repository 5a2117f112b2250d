// The interface between weight formats and kernels: the host gives `unit(row, index) -> Unit`, by calling
// a decoder in units/. That takes the unit's index among those of all rows, and then the start of each
// of the planes that `encoding::planes` writes. Needs scalar.wgsl.

// 32 consecutive weights.
struct Unit {
    low: Half,
    high: Half,
}

// A weight is `scale * (code - zero) + offset`. The codes stay packed until they are used, which saves registers.
struct Half {
    // A code in each byte, of `bits` bits from bit `first`. With no bits, the codes are `floats`.
    words: vec4u,
    first: u32,
    bits: u32,
    // Of the 2^power that `raised` adds, from `bits` up.
    power: u32,
    floats: mat4x4f,
    scale: f32,
    zero: f32,
    offset: f32,
}

fn of_floats(low: mat4x4f, high: mat4x4f, scale: vec2f, offset: vec2f) -> Unit {
    return Unit(
        Half(vec4u(), 0u, 0u, 0u, low, scale.x, 0.0, offset.x),
        Half(vec4u(), 0u, 0u, 0u, high, scale.y, 0.0, offset.y),
    );
}

// Four codes, plus what `raised_zero` adds too. Packed ones become the fractions of halves, which takes no conversion
// from an integer: NVIDIA's is slow, and most GPUs multiply halves into f32 for free.
fn raised(own: Half, quad: u32) -> vec4f {
    if own.bits == 0u {
        return own.floats[quad];
    }
    let lift = 10u - own.power - own.first;
    let mask = (((1u << own.bits) - 1u) << (10u - own.power)) * 0x10001u;
    let exponent = ((15u + own.power) << 10u) * 0x10001u;
    let even = unpack2x16float(((own.words[quad] << lift) & mask) | exponent);
    let odd = unpack2x16float(((own.words[quad] >> (8u - lift)) & mask) | exponent);
    return vec4f(even.x, odd.x, even.y, odd.y);
}

fn raised_zero(own: Half) -> f32 {
    return own.zero + select(f32(1u << own.power), 0.0, own.bits == 0u);
}

fn dequantize(own: Half) -> mat4x4f {
    let zeros = vec4f(raised_zero(own));
    let scales = vec4f(own.scale);
    let offsets = vec4f(own.offset);
    return mat4x4f(
        fma(raised(own, 0u) - zeros, scales, offsets),
        fma(raised(own, 1u) - zeros, scales, offsets),
        fma(raised(own, 2u) - zeros, scales, offsets),
        fma(raised(own, 3u) - zeros, scales, offsets),
    );
}

// A plane, as an array of 16, 4, 2 or 1 bytes.

fn quad(plane: u32, index: u32) -> vec4u {
    return planes[plane + index];
}

fn word(plane: u32, index: u32) -> u32 {
    return planes[plane + index / 4u][index % 4u];
}

fn pair(plane: u32, index: u32) -> u32 {
    return (word(plane, index / 2u) >> (16u * (index % 2u))) & 0xffffu;
}

fn byte(plane: u32, index: u32) -> u32 {
    return (word(plane, index / 4u) >> (8u * (index % 4u))) & 0xffu;
}

// The f16 in the low bits. Real files are full of subnormal scales, which a device may flush to zero as it converts.
fn scale_of(bits: u32) -> f32 {
    let converted = unpack2x16float(bits).x;
    // With the least normal exponent, it is larger by that power of two.
    let subnormal = unpack2x16float(bits | 0x400u).x - unpack2x16float((bits & 0x8000u) | 0x400u).x;
    return select(converted, subnormal, abs(converted) < 0x1p-14f);
}

fn two_scales(bits: u32) -> vec2f {
    return vec2f(scale_of(bits), scale_of(bits >> 16u));
}

fn half(plane: u32, index: u32) -> f32 {
    return scale_of(word(plane, index / 2u) >> (16u * (index % 2u)));
}

// Zeros past the end of a row of floats, whose last unit may be short.
fn quad_of_row(plane: u32, row: u32, index: u32, length: u32, per_unit: u32) -> vec4u {
    if length % per_unit != 0u && index >= length {
        return vec4u();
    }
    return quad(plane, row * length + index);
}

fn halves(bits: u32, brain: bool) -> vec2f {
    if brain {
        return bitcast<vec2f>(vec2u(bits << 16u, bits & 0xffff0000u));
    }
    return unpack2x16float(bits);
}
