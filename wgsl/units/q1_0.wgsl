fn unit_q1_0(at: u32, codes: u32, scales: u32) -> Unit {
    let bits = word(codes, at);
    let scale = vec2f(2.0 * half(scales, at / 4u));
    return centred(flags_in_order(bits), flags_in_order(bits >> 16u), 2u, scale, 0.5);
}
