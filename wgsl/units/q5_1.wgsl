fn unit_q5_1(at: u32, codes: u32, fifths: u32, factors: u32) -> Unit {
    let words = quad(codes, at);
    let fifth = word(fifths, at);
    let low = nibbles(words, 0u) | (flags_in_order(fifth) << vec4u(4u));
    let high = nibbles(words, 1u) | (flags_in_order(fifth >> 16u) << vec4u(4u));
    let factor = two_scales(word(factors, at));
    return of_bytes(low, high, 5u, factor.xx, 0.0, factor.yy);
}
