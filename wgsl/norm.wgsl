// RMSNorm, a workgroup for each row. `element` and `keep` are given by the host: for the fused
// form they add the residual and store the sum.

fn run(group: vec3u, thread: u32) {
    let row = group.x;
    var squares = 0.0;
    for (var col = thread; col < WIDTH; col += THREADS) {
        let value = element(row, col);
        keep(row, col, value);
        squares += value * value;
    }
    let factor = inverseSqrt(sum_across(vec4f(squares), thread).x / f32(WIDTH) + EPSILON);
    for (var col = thread; col < WIDTH; col += THREADS) {
        set_y(row, col, element(row, col) * factor * gain(col));
    }
}
