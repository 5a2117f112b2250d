// As norm.wgsl, for a row that fits in registers, HELD quads to a thread. In a decode step it is the only workgroup,
// so all that counts is its latency: every load comes first, and they make one trip to memory together.

fn total(quad: vec4f) -> f32 {
    return (quad.x + quad.y) + (quad.z + quad.w);
}

fn column(i: u32, thread: u32) -> u32 {
    return (i * THREADS + thread) * 4u;
}

fn run(group: vec3u, thread: u32) {
    let row = group.x;
    var own: array<vec4f, HELD>;
    var gains: array<vec4f, HELD>;
    var biases: array<vec4f, HELD>;
    for (var i = 0u; i < HELD; i++) {
        // A branch would keep the loads apart, so those past the end repeat the last.
        let col = min(column(i, thread), p.width - 4u);
        own[i] = element(row, col);
        gains[i] = gain4(col);
        biases[i] = bias4(col);
    }
    var mean = 0.0;
    if CENTERED {
        for (var i = 0u; i < HELD; i++) {
            mean += select(0.0, total(own[i]), column(i, thread) < p.width);
        }
        mean = sum_across(vec4f(mean), thread).x / f32(p.width);
    }
    var squares = 0.0;
    for (var i = 0u; i < HELD; i++) {
        let centered = own[i] - mean;
        squares += select(0.0, dot(centered, centered), column(i, thread) < p.width);
    }
    let factor = inverseSqrt(sum_across(vec4f(squares), thread).x / select(f32(p.width), 1.0, SUMMED) + EPSILON);
    for (var i = 0u; i < HELD; i++) {
        let col = column(i, thread);
        if col < p.width {
            set_stream4(row, col, own[i]);
            set_y4(row, col, (own[i] - mean) * factor * gains[i] + biases[i]);
        }
    }
}
