// What the products with a weight share. The host gives `biased`, `gained` and how experts are chosen.
//
// A slot is a row of y: a token, or one of its choices of an expert. CHOICES slots share a row of x.
// If NORMED, x first goes through an RMSNorm. Its gain is applied as x is read, and its factor, which is
// one number for a token, to the sums.

// An expert's rows from `first` up to `end` are in this part of the stack. A plain weight is the only expert.
struct Matrix {
    // Where its row 0 is in the part, or would be.
    start: u32,
    first: u32,
    end: u32,
}

fn matrix_of(expert: u32) -> Matrix {
    let start = expert * p.height - p.first_row;
    let held = vec2u(clamp(vec2i(0, i32(p.rows)) - i32(start), vec2i(), vec2i(i32(p.height))));
    return Matrix(start, held.x, held.y);
}

fn holds_any(matrix: Matrix, first: u32, count: u32) -> bool {
    return max(first, matrix.first) < min(first + count, matrix.end);
}

// Rows that it lacks repeat another, and are dropped later.
fn weights_of(matrix: Matrix, row: u32, index: u32) -> Unit {
    return unit(matrix.start + clamp(row, matrix.first, matrix.end - 1u), index);
}

fn norm_factor(squares: f32) -> f32 {
    return select(1.0, inverseSqrt(squares / f32(COLS) + EPSILON), NORMED);
}

fn gate(x: f32) -> f32 {
    if GELU {
        return x * sigmoid((x * x * 0.044715 + 1.0) * x * 1.5957691);
    }
    return silu(x);
}

// Stores a slot's products with an even row and the next.
fn store2(matrix: Matrix, slot: u32, row: u32, sums: vec2f) {
    let at = matrix.start + row;
    if GATED {
        if holds_any(matrix, row, 1u) {
            set_y(slot, row / 2u, gate(biased(at, sums.x)) * biased(at + 1u, sums.y));
        }
    } else {
        for (var i = 0u; i < 2u; i++) {
            if holds_any(matrix, row + i, 1u) {
                set_y(slot, row + i, biased(at + i, sums[i]));
            }
        }
    }
}

fn store4(matrix: Matrix, slot: u32, row: u32, sums: vec4f) {
    store2(matrix, slot, row, sums.xy);
    store2(matrix, slot, row + 2u, sums.zw);
}
