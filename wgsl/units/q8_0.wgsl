fn unit_q8_0(at: u32, codes: u32, scales: u32) -> Unit {
    // Flipping the sign bits makes the codes unsigned.
    let signs = vec4u(0x80808080u);
    let low = quad(codes, 2u * at) ^ signs;
    return centred(low, quad(codes, 2u * at + 1u) ^ signs, 8u, vec2f(half(scales, at)), 128.0);
}
