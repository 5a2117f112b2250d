fn unit_q3_k(at: u32, codes: u32, thirds: u32, scales: u32, factors: u32) -> Unit {
    let low = crumbs(codes, 2u * at) | (flags(word(thirds, at), 0u) << vec4u(2u));
    let high = crumbs(codes, 2u * at + 1u) | (flags(word(thirds, at), 1u) << vec4u(2u));
    let first = at / 8u * 6u;
    let low_bits = (pair(scales, first + at % 4u) >> (at % 8u / 4u * 4u)) & 0x0f0fu;
    let high_bits = (pair(scales, first + 4u + at % 2u) >> (at % 8u / 2u * 2u)) & 0x0303u;
    return centred(low, high, 3u, half(factors, at / 8u) * (bytes4(low_bits | (high_bits << 4u)).xy - 32.0), 4.0);
}
