fn unit_q5_k(at: u32, codes: u32, fifths: u32, scales: u32, factors: u32) -> Unit {
    let words = quad(codes, at);
    let low = nibbles(words, 0u) | (flags(word(fifths, at), 0u) << vec4u(4u));
    let high = nibbles(words, 1u) | (flags(word(fifths, at), 1u) << vec4u(4u));
    let factor = two_scales(word(factors, at / 8u)) * bytes4(pair(scales, at)).xy;
    return of_bytes(low, high, 5u, factor.xx, 0.0, -factor.yy);
}
