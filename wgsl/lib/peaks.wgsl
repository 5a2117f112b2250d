// Largest magnitudes, by their bits, so that a NaN wins and spoils the scale. Needs scalar.wgsl.

// Far enough from zero to divide by.
const LEAST_PEAK = 0x0d000000u;

fn peak4(four: vec4f) -> u32 {
    let bits = bitcast<vec4u>(four) & vec4u(~SIGN_BIT);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

fn peak16(a: mat4x4f) -> u32 {
    return max(max(peak4(a[0]), peak4(a[1])), max(peak4(a[2]), peak4(a[3])));
}

fn peak32(low: mat4x4f, high: mat4x4f) -> f32 {
    return bitcast<f32>(max(max(peak16(low), peak16(high)), LEAST_PEAK));
}
