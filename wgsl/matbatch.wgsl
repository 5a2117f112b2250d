// Matrix times a few vectors. A workgroup takes two rows, and decodes each of their units once for
// BATCH tokens. Four rows would not fit in registers. The loops have constant bounds so that `sums` can.

fn run(group: vec3u, thread: u32) {
    let row = group.x * 2u;
    let first = group.y * BATCH;
    let matrix = matrix_of(0u);
    // Each token's two products, and its sum of squares.
    var sums: array<vec3f, BATCH>;
    for (var index = thread; index < UNITS; index += THREADS) {
        let even = weights_of(matrix, row, index);
        let odd = weights_of(matrix, row + 1u, index);
        for (var i = 0u; i < BATCH; i++) {
            if first + i < p.slots {
                let own = columns(first + i, index);
                sums[i] += vec3f(product(even, own), product(odd, own), own.squares);
            }
        }
    }
    for (var i = 0u; i < BATCH; i++) {
        if first + i < p.slots {
            let total = sum_across(vec4f(sums[i], 0.0), thread);
            if thread == 0u {
                store2(matrix, first + i, row, total.xy * norm_factor(total.z));
            }
        }
    }
}
