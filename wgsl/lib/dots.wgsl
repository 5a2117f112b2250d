// Products of a unit with 32 columns of x, in registers. Codes are summed first and scaled once.

struct Columns {
    low: mat4x4f,
    high: mat4x4f,
    totals: vec2f,
    // From before any gain.
    squares: f32,
}

fn dot16(a: mat4x4f, b: mat4x4f) -> f32 {
    return dot(a[0], b[0]) + dot(a[1], b[1]) + dot(a[2], b[2]) + dot(a[3], b[3]);
}

fn sum16(a: mat4x4f) -> f32 {
    return dot(a[0] + a[1] + a[2] + a[3], vec4f(1.0));
}

fn x16(row: u32, col: u32) -> mat4x4f {
    return mat4x4f(x4(row, col), x4(row, col + 4u), x4(row, col + 8u), x4(row, col + 12u));
}

fn gained16(col: u32, a: mat4x4f) -> mat4x4f {
    return mat4x4f(gained(col, a[0]), gained(col + 4u, a[1]), gained(col + 8u, a[2]), gained(col + 12u, a[3]));
}

fn columns(slot: u32, index: u32) -> Columns {
    let front = x16(slot / CHOICES, index * 32u);
    let back = x16(slot / CHOICES, index * 32u + 16u);
    let low = gained16(index * 32u, front);
    let high = gained16(index * 32u + 16u, back);
    let squares = select(0.0, dot16(front, front) + dot16(back, back), NORMED);
    return Columns(low, high, vec2f(sum16(low), sum16(high)), squares);
}

fn product(weights: Unit, own: Columns) -> f32 {
    let sums = vec2f(dot16(weights.low, own.low), dot16(weights.high, own.high));
    return dot(weights.scale, sums) + dot(weights.offset, own.totals);
}
