// The operands of dots_f16.wgsl. An operand is its 32 halves, and then their scale. Each has a peak of 16,
// so that a sum of 32 products neither overflows nor is subnormal. Such sums are then added up in f32.

const PIECES = 5u;
alias Operand = array<vec4u, PIECES>;

fn eight_halves(a: vec4f, b: vec4f) -> vec4u {
    return vec4u(pack2x16float(a.xy), pack2x16float(a.zw), pack2x16float(b.xy), pack2x16float(b.zw));
}

// `factor` is yet to multiply them.
fn rounded(low: mat4x4f, high: mat4x4f, factor: f32) -> Operand {
    let scale = peak32(low, high) / 16.0;
    let front = low * (1.0 / scale);
    let back = high * (1.0 / scale);
    return array(
        eight_halves(front[0], front[1]),
        eight_halves(front[2], front[3]),
        eight_halves(back[0], back[1]),
        eight_halves(back[2], back[3]),
        vec4u(bitcast<u32>(scale * factor)),
    );
}
