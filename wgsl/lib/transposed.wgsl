// What the products with a weight that is not transposed share. Their depth runs along its rows, which `p.splits`
// workgroups share out. Each stores sums of its own, which are zeros if this part of the weight has none of its rows.

// A split's first step of so many rows, and the one after its last.
fn steps_of(matrix: Matrix, split: u32, rows: u32) -> vec2u {
    let first = matrix.first / rows;
    let count = select(0u, (matrix.end + rows - 1u) / rows - first, matrix.first < matrix.end);
    return first + vec2u(split, split + 1u) * count / p.splits;
}

// What is outside the part repeats its edge, and is dropped later.
fn unit_within(matrix: Matrix, row: u32, index: u32) -> Unit {
    return unit(min(matrix.start + row, p.rows - 1u), min(index, UNITS - 1u));
}

fn store_columns(split: u32, vector: u32, col: u32, sums: vec4f) {
    for (var i = 0u; i < 4u; i++) {
        if COLS % 64u == 0u || col + i < COLS {
            set_y(split, vector, col + i, sums[i]);
        }
    }
}
