fn unit_nvfp4(at: u32, codes: u32, scales: u32) -> Unit {
    let low = nibbles(quad(codes, at), 0u);
    let high = nibbles(quad(codes, at), 1u);
    let own = fields(pair(scales, at), 8u).xy;
    let exponents = (own >> vec2u(3u)) & vec2u(15u);
    let digits = (own & vec2u(7u)) + 8u * min(exponents, vec2u(1u));
    let scale = vec2f(digits << max(exponents, vec2u(1u))) / 2048.0;
    let unset = own == vec2u(0x7fu);
    let front = fp4_16(vec4u(low.xy, high.xy));
    return of_floats(front, fp4_16(vec4u(low.zw, high.zw)), select(scale, vec2f(), unset), vec2f());
}
