fn unit_iq1_m(at: u32, grid: u32, codes: u32, rests: u32, scales: u32) -> Unit {
    let rest = fields(pair(rests, at), 4u);
    let entries = eights(grid, fields(word(codes, at), 8u) | ((rest & vec4u(7u)) << vec4u(8u)));
    // The f16 is spread over the top nibbles of four pairs of bytes.
    let words = vec2u(word(scales, at / 8u * 2u), word(scales, at / 8u * 2u + 1u));
    let tops = ((words.xxyy >> vec4u(12u, 28u, 12u, 28u)) & vec4u(15u)) << vec4u(0u, 4u, 8u, 12u);
    let own = fields(pair(scales, at / 2u) >> (at % 2u * 6u), 3u).xy;
    let scale = scale_of(tops.x | tops.y | tops.z | tops.w) * vec2f(1u + 2u * own);
    // Each eight weights are an eighth higher or lower, so the codes count quarters.
    let higher = (vec4u(1u) - (rest >> vec4u(3u))) * 0x01010101u;
    return centred(4u * entries.low + higher.xxyy, 4u * entries.high + higher.zzww, 4u, 0.25 * scale, 4.5);
}
