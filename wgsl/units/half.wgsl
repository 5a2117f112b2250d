// F16 and BF16. Neither needs the shader-f16 feature.

fn half_16(rows: u32, row: u32, first: u32, brain: bool) -> mat4x4f {
    const QUADS = (COLS + 7u) / 8u;
    let a = quad_of_row(rows, row, first, QUADS, 4u);
    let b = quad_of_row(rows, row, first + 1u, QUADS, 4u);
    return mat4x4f(
        vec4f(halves(a.x, brain), halves(a.y, brain)),
        vec4f(halves(a.z, brain), halves(a.w, brain)),
        vec4f(halves(b.x, brain), halves(b.y, brain)),
        vec4f(halves(b.z, brain), halves(b.w, brain)),
    );
}

fn unit_half(row: u32, index: u32, brain: bool, rows: u32) -> Unit {
    let low = half_16(rows, row, 4u * index, brain);
    return of_floats(low, half_16(rows, row, 4u * index + 2u, brain), vec2f(1.0), vec2f());
}
