// Matrix times vector. A workgroup takes four rows, which share its loads of x; its threads
// take the units of those rows in turn.

fn run(group: vec3u, thread: u32) {
    let slot = group.y;
    let first = group.x * 4u;
    let matrix = matrix_of(expert_of(slot));
    if !holds_any(matrix, first, 4u) {
        return;
    }
    var sums = vec4f();
    var squares = 0.0;
    for (var index = thread; index < UNITS; index += THREADS) {
        let own = columns(slot, index);
        squares += own.squares;
        sums += vec4f(
            product(weights_of(matrix, first, index), own),
            product(weights_of(matrix, first + 1u, index), own),
            product(weights_of(matrix, first + 2u, index), own),
            product(weights_of(matrix, first + 3u, index), own),
        );
    }
    sums = sum_across(sums, thread);
    if NORMED {
        sums *= norm_factor(sum_across(vec4f(squares), thread).x);
    }
    if thread == 0u {
        store4(matrix, slot, first, sums);
    }
}
