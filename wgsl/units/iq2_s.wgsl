fn unit_iq2_s(at: u32, grid: u32, codes: u32, signs: u32, uppers: u32, scales: u32, factors: u32) -> Unit {
    let entries = fields(word(codes, at), 8u) | (fields(byte(uppers, at), 2u) << vec4u(8u));
    let scale = half(factors, at / 8u) * (0.5 + vec2f(fields(byte(scales, at), 4u).xy)) * 0.25;
    return with_signs(eights(grid, entries), word(signs, at), scale);
}
