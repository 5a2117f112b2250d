fn unit_q4_k(at: u32, codes: u32, scales: u32, factors: u32) -> Unit {
    let words = quad(codes, at);
    let factor = unpack2x16float(word(factors, at / 8u)) * bytes4(pair(scales, at)).xy;
    return with_offset(nibbles(words, 0u), nibbles(words, 1u), vec2f(factor.x, -factor.y));
}
