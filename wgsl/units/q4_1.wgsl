fn unit_q4_1(at: u32, codes: u32, factors: u32) -> Unit {
    let words = quad(codes, at);
    return with_offset(nibbles(words, 0u), nibbles(words, 1u), unpack2x16float(word(factors, at)));
}
