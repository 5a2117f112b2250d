fn unit_iq1_s(at: u32, grid: u32, codes: u32, rests: u32, factors: u32) -> Unit {
    let rest = pair(rests, at);
    let entries = eights(grid, fields(word(codes, at), 8u) | (fields(rest, 3u) << vec4u(8u)));
    let scale = half(factors, at / 8u) * f32(1u + 2u * extractBits(rest, 12u, 3u));
    return centred(entries.low, entries.high, 2u, vec2f(scale), select(0.875, 1.125, rest >= 0x8000u));
}
