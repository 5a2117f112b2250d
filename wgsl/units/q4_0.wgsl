fn unit_q4_0(at: u32, codes: u32, scales: u32) -> Unit {
    return of_nibbles(quad(codes, at), vec2f(half(scales, at)), 8.0, vec2f());
}
