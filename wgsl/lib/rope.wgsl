// Rotary position embedding of the first 2 * PAIRS columns.

// The columns that `col` and `col + 1` rotate with.
fn partners(col: u32) -> vec2u {
    let cols = vec2u(col, col + 1u);
    if INTERLEAVED {
        return cols.yx;
    }
    return select(cols - PAIRS, cols + PAIRS, cols < vec2u(PAIRS));
}

fn rotate(at: Pair, own: vec2f, partner: vec2f) -> vec2f {
    if at.col >= 2u * PAIRS {
        return own;
    }
    let cols = vec2u(at.col, at.col + 1u);
    let angles = select(select(cols % PAIRS, cols / 2u, INTERLEAVED), cols, PER_COLUMN);
    let signs = select(vec2f(1.0), vec2f(-1.0), cols < partners(at.col));
    let c = vec2f(cosines(at.batch, at.token, angles.x), cosines(at.batch, at.token, angles.y));
    let s = vec2f(sines(at.batch, at.token, angles.x), sines(at.batch, at.token, angles.y));
    return own * c + signs * partner * s;
}
