// As store.wgsl, for queries, keys and values: it rotates the first two, and writes the last two to their
// caches. A thread's four rows are two columns of a head and their partners, which are APART from them.

const APART = select(WIDTH / 2u, 2u, INTERLEAVED);

fn first_of(four: u32) -> u32 {
    return select(four * 4u / WIDTH * WIDTH + four * 2u % APART, 4u * four, INTERLEAVED);
}

fn store4(matrix: Matrix, vector: u32, row: u32, sums: vec4f) {
    {
        // In a batch, this hides the function's own `slot`, so that `p` is that of the vector's sequence.
        let slot = slot_of(vector);
        store_token(vector - p.first_token, row, sums);
    }
}

fn store_token(token: u32, row: u32, sums: vec4f) {
    let head = row / WIDTH;
    let col = row % WIDTH;
    var near = vec2f(biased(row, sums.x), biased(row + 1u, sums.y));
    var far = vec2f(biased(row + APART, sums.z), biased(row + APART + 1u, sums.w));
    if head < HEADS + KV_HEADS {
        let rotated = rotate(Pair(0u, head, token, col), near, select(far, near.yx, INTERLEAVED));
        far = rotate(Pair(0u, head, token, col + APART), far, select(near, far.yx, INTERLEAVED));
        near = rotated;
    }
    if head < HEADS {
        set_y2(0u, head, token, col, near);
        set_y2(0u, head, token, col + APART, far);
    } else if head < HEADS + KV_HEADS {
        set_keys2(0u, head - HEADS, token, col, near);
        set_keys2(0u, head - HEADS, token, col + APART, far);
    } else if row < p.rows {
        set_values2(0u, head - HEADS - KV_HEADS, token, col, near);
        set_values2(0u, head - HEADS - KV_HEADS, token, col + APART, far);
    }
}
