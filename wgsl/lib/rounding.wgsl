// What the kernels that round activations share. A workgroup takes a row, and its RMSNorm too if NORMED.

fn norm_factor(row: u32, thread: u32) -> f32 {
    if !NORMED {
        return 1.0;
    }
    var squares = 0.0;
    for (var col = 4u * thread; col < COLS; col += 4u * THREADS) {
        squares += dot(x4(row, col), x4(row, col));
    }
    return inverseSqrt(sum_across(squares, thread) / f32(COLS) + EPSILON);
}
