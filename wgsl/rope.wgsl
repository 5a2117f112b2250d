fn two(at: Pair, cols: vec2u) -> vec2f {
    return vec2f(q(at.batch, at.head, at.token, cols.x), q(at.batch, at.head, at.token, cols.y));
}

fn run(group: vec3u, thread: u32) {
    let at = locate_pair(group, thread);
    if at.head < HEADS {
        let rotated = rotate(at, two(at, at.col + vec2u(0u, 1u)), two(at, partners(at.col)));
        set_y2(at.batch, at.head, at.token, at.col, rotated);
    }
}
