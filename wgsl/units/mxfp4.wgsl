fn unit_mxfp4(at: u32, codes: u32, exponents: u32) -> Unit {
    let words = quad(codes, at);
    let exponent = byte(exponents, at);
    let scale = bitcast<f32>(select((exponent - 1u) << 23u, 0x200000u << exponent, exponent < 2u));
    return of_floats(fp4_16(nibbles(words, 0u)), fp4_16(nibbles(words, 1u)), vec2f(scale), vec2f());
}
