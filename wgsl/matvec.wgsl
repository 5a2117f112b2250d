// Matrix times vector. A workgroup takes 2, 4 or 8 ROWS, which share its loads of x; its threads
// take the units of those rows in turn. The rows are spelled out, so that their loads overlap.

fn two_rows(matrix: Matrix, row: u32, index: u32, own: Columns) -> vec2f {
    return vec2f(product(weights_of(matrix, row, index), own), product(weights_of(matrix, row + 1u, index), own));
}

fn four_rows(matrix: Matrix, row: u32, index: u32, own: Columns) -> vec4f {
    if ROWS == 2u {
        return vec4f(two_rows(matrix, row, index, own), 0.0, 0.0);
    }
    return vec4f(two_rows(matrix, row, index, own), two_rows(matrix, row + 2u, index, own));
}

fn run(group: vec3u, thread: u32) {
    let slot = group.y;
    let first = group.x * ROWS;
    let matrix = matrix_of(expert_of(slot));
    if !holds_any(matrix, first, ROWS) {
        return;
    }
    var sums = mat2x4f();
    var squares = 0.0;
    for (var index = thread; index < UNITS; index += THREADS) {
        let own = columns(slot, index);
        squares += own.squares;
        sums[0] += four_rows(matrix, first, index, own);
        if ROWS == 8u {
            sums[1] += four_rows(matrix, first + 4u, index, own);
        }
    }
    sums[0] = sum_across(sums[0], thread);
    if ROWS == 8u {
        sums[1] = sum_across(sums[1], thread);
    }
    if NORMED {
        sums *= norm_factor(sum_across(vec4f(squares), thread).x);
    }
    // A thread for each pair of rows, so that the loads of their epilogues overlap too.
    if thread < ROWS / 2u {
        let four = select(sums[0], sums[1], thread >= 2u);
        store2(matrix, slot, first + 2u * thread, select(four.xy, four.zw, thread % 2u == 1u));
    }
}
