// What the two matrix products share: reading x and writing y. The host gives `biased` and `gained`.
//
// If NORMED, x first goes through an RMSNorm. Its gain is applied as x is read, and its factor, which is
// one number for a token, to the sums.

fn norm_factor(squares: f32) -> f32 {
    return inverseSqrt(squares / f32(COLS) + EPSILON);
}

// Stores one token's products with the four weight rows that start at `row`.
fn store(token: u32, row: u32, sums: vec4f) {
    if GATED {
        for (var i = 0u; i < 4u && row + i < p.rows; i += 2u) {
            set_y(token, (row + i) / 2u, silu(biased(row + i, sums[i])) * biased(row + i + 1u, sums[i + 1u]));
        }
    } else {
        for (var i = 0u; i < 4u && row + i < p.rows; i++) {
            set_y(token, row + i, biased(row + i, sums[i]));
        }
    }
}
