// Rotates the queries, rotates the keys into their cache, and copies the values into theirs.
// The threads past the query heads take the KV heads.

fn run(group: vec3u, thread: u32) {
    let at = locate_pair(group, thread);
    if at.head < HEADS {
        set_y2(at.batch, at.head, at.token, at.col, rotated_q(at));
    } else if at.head < HEADS + KV_HEADS {
        let head = at.head - HEADS;
        let other = partners(at.col);
        let key = vec2f(k(at.batch, head, at.token, at.col), k(at.batch, head, at.token, at.col + 1u));
        let partner = vec2f(k(at.batch, head, at.token, other.x), k(at.batch, head, at.token, other.y));
        let value = vec2f(v(at.batch, head, at.token, at.col), v(at.batch, head, at.token, at.col + 1u));
        set_keys2(at.batch, head, at.token, at.col, rotate(at, key, partner));
        set_values2(at.batch, head, at.token, at.col, value);
    }
}
