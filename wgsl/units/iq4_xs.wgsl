fn unit_iq4_xs(at: u32, codes: u32, heads: u32) -> Unit {
    let head = word(heads, at / 8u * 2u);
    let low = extractBits(word(heads, at / 8u * 2u + 1u), at % 8u * 4u, 4u);
    let scale = low | (extractBits(head, 16u + at % 8u * 2u, 2u) << 4u);
    return iq4(quad(codes, at), scale_of(head) * (f32(scale) - 32.0));
}
