fn unit_q2_0(at: u32, codes: u32, scales: u32) -> Unit {
    let scale = vec2f(half(scales, at / 2u));
    let low = crumbs_in_order(word(codes, 2u * at));
    return of_floats(low, crumbs_in_order(word(codes, 2u * at + 1u)), scale, -scale);
}
