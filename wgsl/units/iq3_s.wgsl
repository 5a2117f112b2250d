fn unit_iq3_s(at: u32, grid: u32, codes: u32, uppers: u32, signs: u32, scales: u32, factors: u32) -> Unit {
    let upper = byte(uppers, at);
    let low = fours(grid, fields(word(codes, 2u * at), 8u) | (fields(upper, 1u) << vec4u(8u)));
    let high = fours(grid, fields(word(codes, 2u * at + 1u), 8u) | (fields(upper >> 4u, 1u) << vec4u(8u)));
    let scale = half(factors, at / 8u) * f32(1u + 2u * extractBits(word(scales, at / 8u), at % 8u * 4u, 4u));
    return with_signs(Entries(low, high), word(signs, at), vec2f(scale));
}
