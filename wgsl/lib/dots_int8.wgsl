// Products of units in integers, four at a time.

fn bytes(own: Half) -> vec4u {
    return (own.words >> vec4u(own.first)) & vec4u(((1u << own.bits) - 1u) * 0x01010101u);
}

// Of packed codes of up to 7 bits.
fn operand_of(weights: Unit) -> Operand {
    let scales = vec2f(weights.low.scale, weights.high.scale);
    let offsets = vec2f(weights.low.offset, weights.high.offset) - scales * vec2f(weights.low.zero, weights.high.zero);
    return Operand(bytes(weights.low), bytes(weights.high), bitcast<vec4u>(vec4f(scales, offsets)));
}

fn dot16(a: vec4u, b: vec4u, sum: i32) -> i32 {
    let first = dot4I8Packed(a.y, b.y) + (dot4I8Packed(a.x, b.x) + sum);
    return dot4I8Packed(a.w, b.w) + (dot4I8Packed(a.z, b.z) + first);
}

fn product(weights: Operand, x: Operand, sum: f32) -> f32 {
    let own = bitcast<vec4f>(weights[2]);
    let other = bitcast<vec4f>(x[2]);
    let low = dot16(weights[0], x[0], 0);
    if !SCALE_PER_HALF {
        return fma(own.x * other.x, f32(dot16(weights[1], x[1], low)), fma(own.z, other.y, sum));
    }
    let both = fma(own.x, f32(low), own.y * f32(dot16(weights[1], x[1], 0)));
    return fma(both, other.x, fma(own.z, other.z, fma(own.w, other.w, sum)));
}
