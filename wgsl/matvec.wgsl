// Matrix times vector. A workgroup takes four rows, which share its loads of x; its threads
// take the units of those rows in turn. Codes are summed first and scaled once.

fn dot16(a: mat4x4f, b: mat4x4f) -> f32 {
    return dot(a[0], b[0]) + dot(a[1], b[1]) + dot(a[2], b[2]) + dot(a[3], b[3]);
}

fn sum16(a: mat4x4f) -> f32 {
    return dot(a[0] + a[1] + a[2] + a[3], vec4f(1.0));
}

fn product(weights: Unit, low: mat4x4f, high: mat4x4f, totals: vec2f) -> f32 {
    return dot(weights.scale, vec2f(dot16(weights.low, low), dot16(weights.high, high))) + dot(weights.offset, totals);
}

fn run(group: vec3u, thread: u32) {
    let token = group.y;
    let first = group.x * 4u;
    let rows = min(first + vec4u(0u, 1u, 2u, 3u), vec4u(p.rows - 1u));
    var sums = vec4f();
    for (var index = thread; index < UNITS; index += THREADS) {
        let low = x16(token, index * 32u);
        let high = x16(token, index * 32u + 16u);
        let totals = vec2f(sum16(low), sum16(high));
        sums += vec4f(
            product(unit(rows.x, index), low, high, totals),
            product(unit(rows.y, index), low, high, totals),
            product(unit(rows.z, index), low, high, totals),
            product(unit(rows.w, index), low, high, totals),
        );
    }
    sums = sum_across(sums, thread);
    if thread == 0u {
        store(token, first, sums);
    }
}
