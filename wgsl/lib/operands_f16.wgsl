// The operands of dots_f16.wgsl. An operand is its 32 halves, and then the power of two that multiplies them. Their
// peak is from 8 to 16, so that a sum of 32 products neither overflows nor is subnormal.

const PIECES = 9u;
alias Piece = vec4h;
alias Operand = array<Piece, PIECES>;

// `factor` is yet to multiply them.
fn rounded(low: mat4x4f, high: mat4x4f, factor: f32) -> Operand {
    let power = i32(max(magnitude_bits(peak32(low, high) * factor), LEAST_PEAK) >> 23u) - 130;
    let inverse = factor * bitcast<f32>(u32(127 - power) << 23u);
    let front = low * inverse;
    let back = high * inverse;
    return Operand(
        vec4h(front[0]),
        vec4h(front[1]),
        vec4h(front[2]),
        vec4h(front[3]),
        vec4h(back[0]),
        vec4h(back[1]),
        vec4h(back[2]),
        vec4h(back[3]),
        vec4h(f16(power)),
    );
}
