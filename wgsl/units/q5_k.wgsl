fn unit_q5_k(at: u32, codes: u32, fifths: u32, scales: u32, factors: u32) -> Unit {
    let words = quad(codes, at);
    let low = nibbles(words, 0u) | (flags(word(fifths, at), 0u) << vec4u(4u));
    let high = nibbles(words, 1u) | (flags(word(fifths, at), 1u) << vec4u(4u));
    let factor = unpack2x16float(word(factors, at / 8u)) * bytes4(pair(scales, at)).xy;
    return with_offset(low, high, vec2f(factor.x, -factor.y));
}
