fn unit_tq2_0(at: u32, codes: u32, scales: u32) -> Unit {
    return centred(crumbs(codes, 2u * at), crumbs(codes, 2u * at + 1u), 2u, vec2f(half(scales, at / 8u)), 1.0);
}
