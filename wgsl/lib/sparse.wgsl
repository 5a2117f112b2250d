// In place of lib/scores.wgsl, for a query that is a `row` of its own. Its first WINDOW keys are the tokens up to its
// own, and the others are at its COUNT `positions`.

const HIDDEN = 2.0 * LOWEST;

fn visible(row: u32, query: u32) -> vec2u {
    return vec2u(WINDOW - min(WINDOW, p.tokens - p.rows + row + 1u), WINDOW + COUNT);
}

// Both are read for every key, since a branch would make each load wait for the one before it.
fn near(row: u32, key: u32) -> u32 {
    return p.tokens - p.rows + row + min(key + 1u, WINDOW) - WINDOW;
}

fn far(row: u32, kv_head: u32, key: u32) -> i32 {
    return positions(0u, kv_head, row, max(key, WINDOW) - WINDOW);
}

fn k8(row: u32, kv_head: u32, key: u32, col: u32) -> mat2x4f {
    let chosen = far_k8(0u, kv_head, u32(clamp(far(row, kv_head, key), 0, i32(p.tokens) - 1)), col);
    let recent = near_k8(0u, kv_head, near(row, key), col);
    return mat2x4f(select(chosen[0], recent[0], key < WINDOW), select(chosen[1], recent[1], key < WINDOW));
}

fn v4(row: u32, kv_head: u32, key: u32, col: u32) -> vec4f {
    let chosen = far_v4(0u, kv_head, u32(clamp(far(row, kv_head, key), 0, i32(p.tokens) - 1)), col);
    return select(chosen, near_v4(0u, kv_head, near(row, key), col), key < WINDOW);
}

fn adjust(score: f32, row: u32, head: u32, query: u32, key: u32) -> f32 {
    return select(score, HIDDEN, key >= WINDOW && far(row, head / GROUP, key) < 0);
}
