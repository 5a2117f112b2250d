fn unit_iq3_xxs(at: u32, grid: u32, codes: u32, rests: u32, factors: u32) -> Unit {
    let low = fours(grid, fields(word(codes, 2u * at), 8u));
    let high = fours(grid, fields(word(codes, 2u * at + 1u), 8u));
    let rest = word(rests, at);
    let scale = half(factors, at / 8u) * (0.5 + f32(rest >> 28u)) * 0.5;
    return with_signs(Entries(low, high), all_signs(fields(rest, 7u)), vec2f(scale));
}
