fn unit_q4_k(at: u32, codes: u32, scales: u32, factors: u32) -> Unit {
    let factor = two_scales(word(factors, at / 8u)) * bytes4(pair(scales, at)).xy;
    return of_nibbles(quad(codes, at), factor.xx, 0.0, -factor.yy);
}
