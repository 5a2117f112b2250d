// Products of units in f16, two at a time.

fn operand_of(weights: Unit) -> Operand {
    return rounded(dequantize(weights.low), dequantize(weights.high), 1.0);
}

fn dot2(a: u32, b: u32, sums: vec2h) -> vec2h {
    return fma(bitcast<vec2h>(a), bitcast<vec2h>(b), sums);
}

fn dot8(a: vec4u, b: vec4u, sums: vec2h) -> vec2h {
    return dot2(a.w, b.w, dot2(a.z, b.z, dot2(a.y, b.y, dot2(a.x, b.x, sums))));
}

fn product(weights: Operand, x: Operand, sum: f32) -> f32 {
    let sums = dot8(weights[3], x[3], dot8(weights[2], x[2], dot8(weights[1], x[1], dot8(weights[0], x[0], vec2h()))));
    return fma(bitcast<f32>(weights[4].x) * bitcast<f32>(x[4].x), f32(sums.x + sums.y), sum);
}
