// A byte is a fraction of 256. Multiplying it by a power of three brings one of its digits to the front.
fn trits4(bytes: u32, power: u32) -> vec4f {
    return vec4f((((fields(bytes, 8u) * power) & vec4u(0xffu)) * 3u) >> vec4u(8u));
}

// `run` counts 16 weights from the start of the block.
fn trits(codes: u32, last_codes: u32, block: u32, run: u32) -> mat4x4f {
    if run == 15u {
        let bytes = word(last_codes, block);
        return mat4x4f(trits4(bytes, 1u), trits4(bytes, 3u), trits4(bytes, 9u), trits4(bytes, 27u));
    }
    let words = quad(codes, 3u * block + select(2u, run % 2u, run < 10u));
    let digit = select(run - 10u, run / 2u, run < 10u);
    let power = select(extractBits(0x1b090301u, digit % 4u * 8u, 8u), 81u, digit == 4u);
    return mat4x4f(trits4(words.x, power), trits4(words.y, power), trits4(words.z, power), trits4(words.w, power));
}

fn unit_tq1_0(at: u32, codes: u32, last_codes: u32, scales: u32) -> Unit {
    let scale = vec2f(half(scales, at / 8u));
    let low = trits(codes, last_codes, at / 8u, at % 8u * 2u);
    return of_floats(low, trits(codes, last_codes, at / 8u, at % 8u * 2u + 1u), scale, -scale);
}
