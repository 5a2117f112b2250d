fn unit_q2_k(at: u32, codes: u32, scales: u32, factors: u32) -> Unit {
    let factor = two_scales(word(factors, at / 8u));
    let own = vec4f(fields(pair(scales, at), 4u));
    let low = crumbs(codes, 2u * at);
    return of_bytes(low, crumbs(codes, 2u * at + 1u), 2u, factor.x * own.xz, 0.0, -factor.y * own.yw);
}
