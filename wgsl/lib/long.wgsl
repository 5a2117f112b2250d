// 64-bit integers as two words, the low one first.

fn long_of(x: i32) -> vec2u {
    return vec2u(u32(x), u32(x >> 31u));
}

fn long_is_negative(a: vec2u, signed: bool) -> bool {
    return signed && a.y >= 0x80000000u;
}

fn long_add(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn long_neg(a: vec2u) -> vec2u {
    return long_add(~a, vec2u(1u, 0u));
}

fn long_neg_if(a: vec2u, condition: bool) -> vec2u {
    return select(a, long_neg(a), condition);
}

fn long_abs(a: vec2u, signed: bool) -> vec2u {
    return long_neg_if(a, long_is_negative(a, signed));
}

fn long_mul(a: vec2u, b: vec2u) -> vec2u {
    let halves = vec4u(a.x, a.x >> 16u, b.x, b.x >> 16u) & vec4u(0xffffu);
    let first = halves.y * halves.z + ((halves.x * halves.z) >> 16u);
    let second = halves.x * halves.w + (first & 0xffffu);
    return vec2u(a.x * b.x, halves.y * halves.w + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}

fn long_less(a: vec2u, b: vec2u, signed: bool) -> bool {
    let flip = select(0u, 0x80000000u, signed);
    return select((a.y ^ flip) < (b.y ^ flip), a.x < b.x, a.y == b.y);
}

fn long_shift_left(a: vec2u, distance: u32) -> vec2u {
    let n = distance & 31u;
    let near = vec2u(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
    return select(near, vec2u(0u, near.x), (distance & 32u) != 0u);
}

fn long_shift_right(a: vec2u, distance: u32, signed: bool) -> vec2u {
    let n = distance & 31u;
    let fill = select(0u, 0xffffffffu, long_is_negative(a, signed));
    let near = (a >> vec2u(n)) | ((vec2u(a.y, fill) << vec2u(1u)) << vec2u(31u - n));
    return select(near, vec2u(near.y, fill), (distance & 32u) != 0u);
}

// The quotient and the remainder of the magnitudes. Over zero they are `a` and zero, as in WGSL.
fn long_divide(dividend: vec2u, divisor: vec2u, signed: bool) -> vec4u {
    var a = long_abs(dividend, signed);
    let b = long_abs(divisor, signed);
    if all(b == vec2u()) {
        return vec4u(a, b);
    }
    if (a.y | b.y) == 0u {
        return vec4u(a.x / b.x, 0u, a.x % b.x, 0u);
    }
    var rest = vec2u();
    for (var bit = 0u; bit < 64u; bit++) {
        let carried = rest.y >= 0x80000000u;
        rest = long_shift_left(rest, 1u) | vec2u(a.y >> 31u, 0u);
        a = long_shift_left(a, 1u);
        if carried || !long_less(rest, b, false) {
            rest = long_add(rest, long_neg(b));
            a.x |= 1u;
        }
    }
    return vec4u(a, rest);
}

fn long_div(a: vec2u, b: vec2u, signed: bool) -> vec2u {
    return long_neg_if(long_divide(a, b, signed).xy, long_is_negative(a ^ b, signed));
}

fn long_rem(a: vec2u, b: vec2u, signed: bool) -> vec2u {
    return long_neg_if(long_divide(a, b, signed).zw, long_is_negative(a, signed));
}

fn long_pow(a: vec2u, b: vec2u, signed: bool) -> vec2u {
    var power = vec2u(1u, 0u);
    if long_is_negative(b, signed) && any(long_abs(a, signed) != power) {
        return vec2u();
    }
    var square = a;
    for (var bits = long_abs(b, signed).x; bits > 0u; bits >>= 1u) {
        power = select(power, long_mul(power, square), (bits & 1u) == 1u);
        square = long_mul(square, square);
    }
    return power;
}

fn long_to_float(a: vec2u, signed: bool) -> f32 {
    let magnitude = vec2f(long_abs(a, signed));
    return (magnitude.y * 0x1p32f + magnitude.x) * select(1.0, -1.0, long_is_negative(a, signed));
}

// Saturates, so that the lowest float, which exports use as a mask, stays the lowest integer.
fn long_of_float(x: f32, signed: bool) -> vec2u {
    if signed && abs(x) >= 0x1p63f {
        return select(vec2u(0xffffffffu, 0x7fffffffu), vec2u(0u, 0x80000000u), x < 0.0);
    }
    let high = floor(abs(x) * 0x1p-32f);
    return long_neg_if(vec2u(vec2f(abs(x) - high * 0x1p32f, high)), x < 0.0);
}
