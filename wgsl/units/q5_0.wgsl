fn unit_q5_0(at: u32, codes: u32, fifths: u32, scales: u32) -> Unit {
    let words = quad(codes, at);
    let fifth = word(fifths, at);
    let low = nibbles(words, 0u) | (flags_in_order(fifth) << vec4u(4u));
    let high = nibbles(words, 1u) | (flags_in_order(fifth >> 16u) << vec4u(4u));
    return centred(low, high, 5u, vec2f(half(scales, at)), 16.0);
}
