// Each thread makes one small matrix doubly stochastic.

var<private> matrix: array<f32, SIDE * SIDE>;

// Divides the rows or the columns by their sums.
fn balance(between: u32, along: u32, epsilon: f32) {
    for (var line = 0u; line < SIDE; line++) {
        var sum = 0.0;
        for (var i = 0u; i < SIDE; i++) {
            sum += matrix[line * between + i * along];
        }
        for (var i = 0u; i < SIDE; i++) {
            matrix[line * between + i * along] /= sum + epsilon;
        }
    }
}

fn run(group: vec3u, thread: u32) {
    let own = group.x * THREADS + thread;
    if own >= p.count {
        return;
    }
    for (var row = 0u; row < SIDE; row++) {
        var peak = x(own, row, 0u);
        for (var col = 1u; col < SIDE; col++) {
            peak = max(peak, x(own, row, col));
        }
        for (var col = 0u; col < SIDE; col++) {
            matrix[row * SIDE + col] = exp(x(own, row, col) - peak);
        }
    }
    balance(SIDE, 1u, 0.0);
    for (var i = 0u; i < SIDE * SIDE; i++) {
        matrix[i] += EPSILON;
    }
    balance(1u, SIDE, EPSILON);
    for (var round = 1u; round < ROUNDS; round++) {
        balance(SIDE, 1u, EPSILON);
        balance(1u, SIDE, EPSILON);
    }
    for (var i = 0u; i < SIDE * SIDE; i++) {
        set_y(own, i / SIDE, i % SIDE, matrix[i]);
    }
}
