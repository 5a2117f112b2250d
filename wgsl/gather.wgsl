// Looks up rows of a weight, a unit for each thread. Of a weight that is split, each dispatch
// serves the indices that fall in its part.

fn store16(token: u32, first: u32, weights: mat4x4f) {
    for (var i = 0u; i < 16u && first + i < COLS; i++) {
        set_y(token, first + i, weights[i / 4u][i % 4u]);
    }
}

fn run(group: vec3u, thread: u32) {
    let token = group.y;
    let index = group.x * THREADS + thread;
    let row = u32(row_of(token)) + select(0u, p.all_rows, row_of(token) < 0) - p.first_row;
    if index < UNITS && row < p.rows {
        let weights = unit(row, index);
        store16(token, index * 32u, dequantize(weights.low));
        store16(token, index * 32u + 16u, dequantize(weights.high));
    }
}
