fn unit_iq2_xxs(at: u32, grid: u32, codes: u32, factors: u32) -> Unit {
    let rest = word(codes, 2u * at + 1u);
    let scale = half(factors, at / 8u) * (0.5 + f32(rest >> 28u)) * 0.25;
    return with_signs(eights(grid, fields(word(codes, 2u * at), 8u)), all_signs(fields(rest, 7u)), vec2f(scale));
}
