// F16 and BF16. Neither needs the shader-f16 feature.

fn floats2(word: u32) -> vec2f {
    if BF16 {
        return bitcast<vec2f>(vec2u(word << 16u, word & 0xffff0000u));
    }
    return unpack2x16float(word);
}

fn floats16(at: u32) -> mat4x4f {
    let a = codes[at];
    let b = codes[at + 1u];
    return mat4x4f(
        vec4f(floats2(a.x), floats2(a.y)),
        vec4f(floats2(a.z), floats2(a.w)),
        vec4f(floats2(b.x), floats2(b.y)),
        vec4f(floats2(b.z), floats2(b.w)),
    );
}

fn unit(row: u32, index: u32) -> Unit {
    let at = (row * UNITS + index) * 4u;
    return Unit(floats16(at), floats16(at + 2u), vec2f(1.0), vec2f());
}
