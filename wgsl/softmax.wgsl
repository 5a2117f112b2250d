// Softmax or its logarithm, a workgroup for each row.

fn run(group: vec3u, thread: u32) {
    let row = group.x;
    var peak = x(row, 0u);
    for (var col = thread; col < p.width; col += THREADS) {
        peak = max(peak, x(row, col));
    }
    peak = max_across(vec2f(peak), thread).x;
    // The peaks are counted apart, so that the logarithm keeps a mass that is tiny beside theirs.
    var masses = vec2f();
    for (var col = thread; col < p.width; col += THREADS) {
        let shifted = x(row, col) - peak;
        masses += select(vec2f(float_exp(shifted), 0.0), vec2f(0.0, 1.0), shifted == 0.0);
    }
    masses = sum_across(masses, thread);
    let excess = masses.x + settled(masses.y - 1.0);
    for (var col = thread; col < p.width; col += THREADS) {
        let shifted = x(row, col) - peak;
        if LOG {
            set_y(row, col, settled(shifted) - float_log1p(excess));
        } else {
            set_y(row, col, float_exp(shifted) / (1.0 + excess));
        }
    }
}
