// What the decoders of quantized formats share. Sixteen codes travel as the bytes of a vec4u.

// The lowest four fields of a word.
fn fields(bits: u32, width: u32) -> vec4u {
    return (vec4u(bits) >> (width * vec4u(0u, 1u, 2u, 3u))) & vec4u((1u << width) - 1u);
}

fn bytes4(bytes: u32) -> vec4f {
    return vec4f(fields(bytes, 8u));
}

// Of codes below 2^bits, where `bits` is at least 2.
fn of_bytes(low: vec4u, high: vec4u, bits: u32, scale: vec2f, zero: f32, offset: vec2f) -> Unit {
    return Unit(
        Half(low, 0u, bits, bits, mat4x4f(), scale.x, zero, offset.x),
        Half(high, 0u, bits, bits, mat4x4f(), scale.y, zero, offset.y),
    );
}

fn centred(low: vec4u, high: vec4u, bits: u32, scale: vec2f, zero: f32) -> Unit {
    return of_bytes(low, high, bits, scale, zero, vec2f());
}

// In Q4_0's order. With these powers, one shift serves both nibbles of a byte.
fn of_nibbles(words: vec4u, scale: vec2f, zero: f32, offset: vec2f) -> Unit {
    return Unit(
        Half(words, 0u, 4u, 8u, mat4x4f(), scale.x, zero, offset.x),
        Half(words, 4u, 4u, 4u, mat4x4f(), scale.y, zero, offset.y),
    );
}

// These three undo `Plane::Bits`. `side` is the half of the unit.

fn nibbles(words: vec4u, side: u32) -> vec4u {
    return (words >> vec4u(4u * side)) & vec4u(0x0f0f0f0fu);
}

fn crumbs(plane: u32, index: u32) -> vec4u {
    return (vec4u(word(plane, index)) >> vec4u(0u, 2u, 4u, 6u)) & vec4u(0x03030303u);
}

fn flags(bits: u32, side: u32) -> vec4u {
    return (vec4u(bits >> (4u * side)) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(0x01010101u);
}

// These two take fields that lie lowest first.

fn flags_in_order(bits: u32) -> vec4u {
    // The product has a copy of the nibble at every seventh bit.
    return (fields(bits, 4u) * 0x00204081u) & vec4u(0x01010101u);
}

fn crumbs_in_order(bits: u32) -> mat4x4f {
    let own = fields(bits, 8u);
    return mat4x4f(
        vec4f(fields(own.x, 2u)),
        vec4f(fields(own.y, 2u)),
        vec4f(fields(own.z, 2u)),
        vec4f(fields(own.w, 2u)),
    );
}

// The two codebooks of 16 values are packed in constants: a table in memory would be read at scattered places.

// Twice the values of 4-bit floats.
fn fp4_4(bytes: u32) -> vec4f {
    let codes = fields(bytes, 8u);
    let size = vec4f((vec4u(0xc8643210u) >> (4u * (codes & vec4u(7u)))) & vec4u(15u));
    return select(size, -size, codes >= vec4u(8u));
}

fn fp4_16(codes: vec4u) -> mat4x4f {
    return mat4x4f(fp4_4(codes.x), fp4_4(codes.y), fp4_4(codes.z), fp4_4(codes.w));
}

// IQ4's values, plus 128.
fn iq4_4(bytes: u32) -> vec4f {
    let codes = fields(bytes, 8u);
    let odd = (codes & vec4u(4u)) != vec4u();
    let below = select(vec4u(0x3f2d1801u), vec4u(0x766a5d4fu), odd);
    let above = select(vec4u(0xa6998d81u), vec4u(0xf1d9c5b5u), odd);
    return vec4f((select(below, above, codes >= vec4u(8u)) >> (8u * (codes & vec4u(3u)))) & vec4u(0xffu));
}

fn iq4_16(codes: vec4u) -> mat4x4f {
    return mat4x4f(iq4_4(codes.x), iq4_4(codes.y), iq4_4(codes.z), iq4_4(codes.w));
}

fn iq4(words: vec4u, scale: f32) -> Unit {
    return of_floats(iq4_16(nibbles(words, 0u)), iq4_16(nibbles(words, 1u)), vec2f(scale), vec2f(-128.0 * scale));
}
