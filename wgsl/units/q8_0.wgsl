// Side plane: an f16 scale for each unit. Flipping the sign bits makes the codes unsigned.

fn unit(row: u32, index: u32) -> Unit {
    let at = (row * UNITS + index) * 2u;
    let signs = vec4u(0x80808080u);
    let scale = vec2f(side_f16(row, index));
    return Unit(bytes16(codes[at] ^ signs), bytes16(codes[at + 1u] ^ signs), scale, -128.0 * scale);
}
