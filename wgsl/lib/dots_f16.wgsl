// Products of units in f16, two at a time.

fn operand_of(weights: Unit) -> Operand {
    return rounded(dequantize(weights.low), dequantize(weights.high), 1.0);
}

fn dot8(a: Piece, b: Piece, c: Piece, d: Piece, sums: vec2h) -> vec2h {
    return fma(c.zw, d.zw, fma(c.xy, d.xy, fma(a.zw, b.zw, fma(a.xy, b.xy, sums))));
}

fn scale_in(operand: Operand) -> f32 {
    return bitcast<f32>(u32(127 + i32(operand[8].x)) << 23u);
}

fn product(w: Operand, x: Operand, sum: f32) -> f32 {
    var sums = dot8(w[2], x[2], w[3], x[3], dot8(w[0], x[0], w[1], x[1], vec2h()));
    sums = dot8(w[6], x[6], w[7], x[7], dot8(w[4], x[4], w[5], x[5], sums));
    return fma(scale_in(w) * scale_in(x), f32(sums.x + sums.y), sum);
}
