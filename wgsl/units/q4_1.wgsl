fn unit_q4_1(at: u32, codes: u32, factors: u32) -> Unit {
    let factor = two_scales(word(factors, at));
    return of_nibbles(quad(codes, at), factor.xx, 0.0, factor.yy);
}
