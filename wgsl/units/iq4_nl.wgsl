fn unit_iq4_nl(at: u32, codes: u32, scales: u32) -> Unit {
    return iq4(quad(codes, at), half(scales, at));
}
