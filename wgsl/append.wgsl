// Copies tokens into a cache. `y` starts at the first position to write.

fn run(group: vec3u, thread: u32) {
    let at = locate_pair(group, thread);
    if at.head < HEADS {
        let pair = vec2f(x(at.batch, at.head, at.token, at.col), x(at.batch, at.head, at.token, at.col + 1u));
        set_y2(at.batch, at.head, at.token, at.col, pair);
    }
}
