// In place of lib/scores.wgsl, for a query that is a `row` of its own. Its first WINDOW keys are the tokens up to its
// own, and the others are at its COUNT `positions`.

const HIDDEN = 2.0 * LOWEST;

fn visible(row: u32, query: u32) -> vec2u {
    return vec2u(WINDOW - min(WINDOW, p.tokens - p.rows + row + 1u), WINDOW + COUNT);
}

fn near(row: u32, key: u32) -> u32 {
    return p.tokens - p.rows + row + 1u + key - WINDOW;
}

fn far(row: u32, kv_head: u32, key: u32) -> u32 {
    return min(u32(max(positions(0u, kv_head, row, key - WINDOW), 0)), p.tokens - 1u);
}

fn k8(row: u32, kv_head: u32, key: u32, col: u32) -> mat2x4f {
    if key < WINDOW {
        return near_k8(0u, kv_head, near(row, key), col);
    }
    return far_k8(0u, kv_head, far(row, kv_head, key), col);
}

fn v4(row: u32, kv_head: u32, key: u32, col: u32) -> vec4f {
    if key < WINDOW {
        return near_v4(0u, kv_head, near(row, key), col);
    }
    return far_v4(0u, kv_head, far(row, kv_head, key), col);
}

fn adjust(score: f32, row: u32, head: u32, query: u32, key: u32) -> f32 {
    return select(score, HIDDEN, key >= WINDOW && positions(0u, head / GROUP, row, key - WINDOW) < 0);
}
