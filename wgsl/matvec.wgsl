// Matrix times vector. A workgroup takes four rows, which share its loads of x; its threads
// take the units of those rows in turn. Codes are summed first and scaled once.

fn dot16(a: mat4x4f, b: mat4x4f) -> f32 {
    return dot(a[0], b[0]) + dot(a[1], b[1]) + dot(a[2], b[2]) + dot(a[3], b[3]);
}

fn sum16(a: mat4x4f) -> f32 {
    return dot(a[0] + a[1] + a[2] + a[3], vec4f(1.0));
}

fn x16(token: u32, col: u32) -> mat4x4f {
    return mat4x4f(x4(token, col), x4(token, col + 4u), x4(token, col + 8u), x4(token, col + 12u));
}

fn gained16(col: u32, a: mat4x4f) -> mat4x4f {
    return mat4x4f(gained(col, a[0]), gained(col + 4u, a[1]), gained(col + 8u, a[2]), gained(col + 12u, a[3]));
}

fn product(weights: Unit, low: mat4x4f, high: mat4x4f, totals: vec2f) -> f32 {
    return dot(weights.scale, vec2f(dot16(weights.low, low), dot16(weights.high, high))) + dot(weights.offset, totals);
}

fn run(group: vec3u, thread: u32) {
    let token = group.y;
    let first = group.x * 4u;
    let rows = min(first + vec4u(0u, 1u, 2u, 3u), vec4u(p.rows - 1u));
    var sums = vec4f();
    var squares = 0.0;
    for (var index = thread; index < UNITS; index += THREADS) {
        var low = x16(token, index * 32u);
        var high = x16(token, index * 32u + 16u);
        if NORMED {
            squares += dot16(low, low) + dot16(high, high);
            low = gained16(index * 32u, low);
            high = gained16(index * 32u + 16u, high);
        }
        let totals = vec2f(sum16(low), sum16(high));
        sums += vec4f(
            product(unit(rows.x, index), low, high, totals),
            product(unit(rows.y, index), low, high, totals),
            product(unit(rows.z, index), low, high, totals),
            product(unit(rows.w, index), low, high, totals),
        );
    }
    sums = sum_across(sums, thread);
    if NORMED {
        sums *= norm_factor(sum_across(vec4f(squares), thread).x);
    }
    if thread == 0u {
        store(token, first, sums);
    }
}
