fn unit_q6_k(at: u32, codes: u32, uppers: u32, scales: u32, factors: u32) -> Unit {
    let words = quad(codes, at);
    let low = nibbles(words, 0u) | (crumbs(uppers, 2u * at) << vec4u(4u));
    let high = nibbles(words, 1u) | (crumbs(uppers, 2u * at + 1u) << vec4u(4u));
    return centred(low, high, 6u, half(factors, at / 8u) * (bytes4(pair(scales, at) ^ 0x8080u).xy - 128.0), 32.0);
}
