// The interface between weight formats and kernels: the host gives `unit(row, index) -> Unit`, by calling
// a decoder in units/. That takes the unit's index among those of all rows, and then the start of each
// of the planes that `encoding::planes` writes.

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

fn half(plane: u32, index: u32) -> f32 {
    return unpack2x16float(pair(plane, index)).x;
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
