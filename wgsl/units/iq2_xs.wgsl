fn unit_iq2_xs(at: u32, grid: u32, codes: u32, scales: u32, factors: u32) -> Unit {
    let words = vec2u(word(codes, 2u * at), word(codes, 2u * at + 1u));
    let groups = (words.xxyy >> vec4u(0u, 16u, 0u, 16u)) & vec4u(0xffffu);
    let scale = half(factors, at / 8u) * (0.5 + vec2f(fields(byte(scales, at), 4u).xy)) * 0.25;
    return with_signs(eights(grid, groups & vec4u(511u)), all_signs(groups >> vec4u(9u)), scale);
}
