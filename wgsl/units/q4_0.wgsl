fn unit_q4_0(at: u32, codes: u32, scales: u32) -> Unit {
    let words = quad(codes, at);
    return centred(nibbles(words, 0u), nibbles(words, 1u), vec2f(half(scales, at)), 8.0);
}
