// Matrix times matrix, in tiles of 64 slots by 64 weight rows, one unit deep. Half of the 128
// threads decode a unit each while the other half fetch x. Then each thread accumulates 8 slots
// by 4 rows in registers.

// Both are indexed by quad * 64 + place, so that neighbouring threads touch neighbouring words.
var<workgroup> tile_w: array<vec4f, 512>;
var<workgroup> tile_x: array<vec4f, 512>;

fn load_weights(matrix: Matrix, place: u32, first_row: u32, index: u32) {
    // The four rows of one thread lie 16 places apart.
    let weights = weights_of(matrix, first_row + place % 16u * 4u + place / 16u, index);
    let low = dequantize(weights.low, weights.scale.x, weights.offset.x);
    let high = dequantize(weights.high, weights.scale.y, weights.offset.y);
    for (var i = 0u; i < 4u; i++) {
        tile_w[i * 64u + place] = low[i];
        tile_w[(i + 4u) * 64u + place] = high[i];
    }
}

// Returns the sum of their squares.
fn load_x(place: u32, slot: u32, index: u32) -> f32 {
    var squares = 0.0;
    for (var i = 0u; i < 8u; i++) {
        let own = x4(slot / CHOICES, index * 32u + i * 4u);
        squares += dot(own, own);
        tile_x[i * 64u + place] = gained(index * 32u + i * 4u, own);
    }
    return squares;
}

fn four_slots(at: u32) -> mat4x4f {
    return mat4x4f(tile_x[at], tile_x[at + 1u], tile_x[at + 2u], tile_x[at + 3u]);
}

// If NORMED, `tile_x` has each token's factor by now.
fn store_slots(matrix: Matrix, expert: u32, first: u32, row: u32, sums: mat4x4f) {
    for (var at = first; at < min(first + 4u, slot_count(expert)); at++) {
        store4(matrix, slot_at(expert, at), row, sums[at - first] * select(1.0, tile_x[at % 64u].x, NORMED));
    }
}

fn run(group: vec3u, thread: u32) {
    let first_row = group.x * 64u;
    let first = group.y * 64u;
    let expert = group.z;
    let matrix = matrix_of(expert);
    if first >= slot_count(expert) || !holds_any(matrix, first_row, 64u) {
        return;
    }
    let fetched = slot_at(expert, min(first + thread % 64u, slot_count(expert) - 1u));
    let own_rows = thread % 16u;
    let own_slots = thread / 16u * 8u;
    // A column for each slot.
    var front = mat4x4f();
    var back = mat4x4f();
    var squares = 0.0;
    for (var index = 0u; index < UNITS; index++) {
        if thread < 64u {
            load_weights(matrix, thread, first_row, index);
        } else {
            squares += load_x(thread - 64u, fetched, index);
        }
        workgroupBarrier();
        for (var at = 0u; at < 512u; at += 64u) {
            let w = at + own_rows;
            let rows = transpose(mat4x4f(tile_w[w], tile_w[w + 16u], tile_w[w + 32u], tile_w[w + 48u]));
            front += rows * four_slots(at + own_slots);
            back += rows * four_slots(at + own_slots + 4u);
        }
        workgroupBarrier();
    }
    if NORMED {
        if thread >= 64u {
            tile_x[thread - 64u] = vec4f(norm_factor(squares));
        }
        workgroupBarrier();
    }
    store_slots(matrix, expert, first + own_slots, first_row + own_rows * 4u, front);
    store_slots(matrix, expert, first + own_slots + 4u, first_row + own_rows * 4u, back);
}
