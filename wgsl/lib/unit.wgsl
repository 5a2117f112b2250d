// The interface between weight formats and kernels. A file in units/ defines
// `unit(row, index) -> Unit` over the planes that `encoding::planes` writes.

// 32 consecutive weights, four to a column. A weight of `low` is `scale.x * code + offset.x`;
// `high` uses the y components.
struct Unit {
    low: mat4x4f,
    high: mat4x4f,
    scale: vec2f,
    offset: vec2f,
}

fn dequantize(codes: mat4x4f, scale: f32, offset: f32) -> mat4x4f {
    let offsets = vec4f(offset);
    return codes * scale + mat4x4f(offsets, offsets, offsets, offsets);
}
