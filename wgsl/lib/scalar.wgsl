// The scalar functions that an elementwise expression can name.

fn sigmoid(x: f32) -> f32 {
    // The bound keeps exp finite.
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

// To nearest, ties to even. The built-in conversions may round either way.
fn drop_bits(x: f32, count: u32) -> f32 {
    let bits = bitcast<u32>(x);
    let mask = (1u << count) - 1u;
    let rounded = (bits + (mask >> 1u) + ((bits >> count) & 1u)) & ~mask;
    return bitcast<f32>(select(rounded, bits, (bits & 0x7f800000u) == 0x7f800000u));
}

fn round_to_bf16(x: f32) -> f32 {
    return drop_bits(x, 16u);
}

fn round_to_f16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    if abs(x) >= 65520.0 {
        return bitcast<f32>((bits & 0x80000000u) | 0x7f800000u);
    }
    return select(drop_bits(x, 13u), round(x * 0x1p24f) * 0x1p-24f, abs(x) < 0x1p-14f);
}
