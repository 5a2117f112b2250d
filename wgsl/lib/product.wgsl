// What the two matrix products share: reading x and writing y.

fn x16(token: u32, col: u32) -> mat4x4f {
    return mat4x4f(x4(token, col), x4(token, col + 4u), x4(token, col + 8u), x4(token, col + 12u));
}

// Stores one token's products with the four weight rows that start at `row`.
fn store(token: u32, row: u32, sums: vec4f) {
    if GATED {
        for (var i = 0u; i < 4u && row + i < p.rows; i += 2u) {
            set_y(token, (row + i) / 2u, silu(sums[i]) * sums[i + 1u]);
        }
    } else {
        for (var i = 0u; i < 4u && row + i < p.rows; i++) {
            set_y(token, row + i, sums[i]);
        }
    }
}
