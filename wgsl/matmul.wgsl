// Matrix times matrix, in tiles of 64 tokens by 64 weight rows, one unit deep. Half of the 128
// threads decode a unit each while the other half fetch x. Then each thread accumulates 8 tokens
// by 4 rows in registers.

// Both are indexed by quad * 64 + slot, so that neighbouring threads touch neighbouring words.
var<workgroup> tile_w: array<vec4f, 512>;
var<workgroup> tile_x: array<vec4f, 512>;

fn load_weights(slot: u32, first_row: u32, index: u32) {
    // The four rows of one thread lie 16 slots apart.
    let weights = unit(min(first_row + slot % 16u * 4u + slot / 16u, p.rows - 1u), index);
    let low = dequantize(weights.low, weights.scale.x, weights.offset.x);
    let high = dequantize(weights.high, weights.scale.y, weights.offset.y);
    for (var quad = 0u; quad < 4u; quad++) {
        tile_w[quad * 64u + slot] = low[quad];
        tile_w[(quad + 4u) * 64u + slot] = high[quad];
    }
}

// Returns the sum of their squares.
fn load_x(slot: u32, first_token: u32, index: u32) -> f32 {
    var squares = 0.0;
    let token = min(first_token + slot, p.tokens - 1u);
    for (var quad = 0u; quad < 8u; quad++) {
        let own = x4(token, index * 32u + quad * 4u);
        squares += dot(own, own);
        tile_x[quad * 64u + slot] = gained(index * 32u + quad * 4u, own);
    }
    return squares;
}

fn four_tokens(at: u32) -> mat4x4f {
    return mat4x4f(tile_x[at], tile_x[at + 1u], tile_x[at + 2u], tile_x[at + 3u]);
}

// If NORMED, `tile_x` has each token's factor by now.
fn store_tokens(first: u32, row: u32, sums: mat4x4f) {
    for (var token = first; token < min(first + 4u, p.tokens); token++) {
        store(token, row, sums[token - first] * select(1.0, tile_x[token % 64u].x, NORMED));
    }
}

fn run(group: vec3u, thread: u32) {
    let first_row = group.x * 64u;
    let first_token = group.y * 64u;
    let own_rows = thread % 16u;
    let own_tokens = thread / 16u * 8u;
    // A column for each token.
    var front = mat4x4f();
    var back = mat4x4f();
    var squares = 0.0;
    for (var index = 0u; index < UNITS; index++) {
        if thread < 64u {
            load_weights(thread, first_row, index);
        } else {
            squares += load_x(thread - 64u, first_token, index);
        }
        workgroupBarrier();
        for (var at = 0u; at < 512u; at += 64u) {
            let w = at + own_rows;
            let rows = transpose(mat4x4f(tile_w[w], tile_w[w + 16u], tile_w[w + 32u], tile_w[w + 48u]));
            front += rows * four_tokens(at + own_tokens);
            back += rows * four_tokens(at + own_tokens + 4u);
        }
        workgroupBarrier();
    }
    if NORMED {
        if thread >= 64u {
            tile_x[thread - 64u] = vec4f(norm_factor(squares));
        }
        workgroupBarrier();
    }
    store_tokens(first_token + own_tokens, first_row + own_rows * 4u, front);
    store_tokens(first_token + own_tokens + 4u, first_row + own_rows * 4u, back);
}
