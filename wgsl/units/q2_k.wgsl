fn unit_q2_k(at: u32, codes: u32, scales: u32, factors: u32) -> Unit {
    let factor = unpack2x16float(word(factors, at / 8u));
    let own = vec4f(fields(pair(scales, at), 4u));
    let low = bytes16(crumbs(codes, 2u * at));
    return Unit(low, bytes16(crumbs(codes, 2u * at + 1u)), factor.x * own.xz, -factor.y * own.yw);
}
