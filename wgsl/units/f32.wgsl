fn f32_16(rows: u32, row: u32, first: u32) -> mat4x4f {
    const QUADS = (COLS + 3u) / 4u;
    return mat4x4f(
        bitcast<vec4f>(quad_of_row(rows, row, first, QUADS, 8u)),
        bitcast<vec4f>(quad_of_row(rows, row, first + 1u, QUADS, 8u)),
        bitcast<vec4f>(quad_of_row(rows, row, first + 2u, QUADS, 8u)),
        bitcast<vec4f>(quad_of_row(rows, row, first + 3u, QUADS, 8u)),
    );
}

fn unit_f32(row: u32, index: u32, rows: u32) -> Unit {
    return of_floats(f32_16(rows, row, 8u * index), f32_16(rows, row, 8u * index + 4u), vec2f(1.0), vec2f());
}
