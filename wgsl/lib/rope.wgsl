// Rotary position embedding of the first 2 * ANGLES columns.

// The columns that `col` and `col + 1` rotate with.
fn partners(col: u32) -> vec2u {
    let cols = vec2u(col, col + 1u);
    if INTERLEAVED {
        return cols.yx;
    }
    return select(cols - ANGLES, cols + ANGLES, cols < vec2u(ANGLES));
}

fn rotate(at: Pair, own: vec2f, partner: vec2f) -> vec2f {
    if at.col >= 2u * ANGLES {
        return own;
    }
    let cols = vec2u(at.col, at.col + 1u);
    let angles = select(cols % ANGLES, cols / 2u, INTERLEAVED);
    let signs = select(vec2f(1.0), vec2f(-1.0), cols < partners(at.col));
    let c = vec2f(cosines(at.batch, at.token, angles.x), cosines(at.batch, at.token, angles.y));
    let s = vec2f(sines(at.batch, at.token, angles.x), sines(at.batch, at.token, angles.y));
    return own * c + signs * partner * s;
}

fn rotated_q(at: Pair) -> vec2f {
    let other = partners(at.col);
    let own = vec2f(q(at.batch, at.head, at.token, at.col), q(at.batch, at.head, at.token, at.col + 1u));
    return rotate(at, own, vec2f(q(at.batch, at.head, at.token, other.x), q(at.batch, at.head, at.token, other.y)));
}
