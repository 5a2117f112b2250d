fn floats16(at: u32) -> mat4x4f {
    return mat4x4f(
        bitcast<vec4f>(codes[at]),
        bitcast<vec4f>(codes[at + 1u]),
        bitcast<vec4f>(codes[at + 2u]),
        bitcast<vec4f>(codes[at + 3u]),
    );
}

fn unit(row: u32, index: u32) -> Unit {
    let at = (row * UNITS + index) * 8u;
    return Unit(floats16(at), floats16(at + 4u), vec2f(1.0), vec2f());
}
