// Matrix times matrix, in tiles of SIDE slots by SIDE weight rows, DEEP units deep. Half of the 128
// threads decode a unit each while the other half fetch x. Then each thread accumulates 8 slots
// by 4 rows in registers. A small tile needs only a team of the threads, so its teams share out the depth.

const DEEP = 64u / SIDE;
const QUARTER = SIDE / 4u;
const TEAM = SIDE * SIDE / 32u;
const TEAMS = THREADS / TEAM;

// Both are indexed by quad * SIDE + place, so that neighbouring threads touch neighbouring words.
var<workgroup> tile_w: array<vec4f, 512>;
var<workgroup> tile_x: array<vec4f, 512>;

// `at` is where the first quad goes. Past the last unit, both tiles get zeros.
fn load_weights(matrix: Matrix, at: u32, row: u32, index: u32) {
    let weights = weights_of(matrix, row, min(index, UNITS - 1u));
    let low = dequantize(weights.low, weights.scale.x, weights.offset.x);
    let high = dequantize(weights.high, weights.scale.y, weights.offset.y);
    let is_past = UNITS % DEEP != 0u && index >= UNITS;
    for (var i = 0u; i < 4u; i++) {
        tile_w[at + i * SIDE] = select(low[i], vec4f(), is_past);
        tile_w[at + (i + 4u) * SIDE] = select(high[i], vec4f(), is_past);
    }
}

// Returns the sum of their squares.
fn load_x(at: u32, slot: u32, index: u32) -> f32 {
    var squares = 0.0;
    for (var i = 0u; i < 8u; i++) {
        let col = min(index, UNITS - 1u) * 32u + i * 4u;
        let own = select(x4(slot / CHOICES, col), vec4f(), UNITS % DEEP != 0u && index >= UNITS);
        squares += dot(own, own);
        tile_x[at + i * SIDE] = gained(col, own);
    }
    return squares;
}

fn four_slots(at: u32) -> mat4x4f {
    return mat4x4f(tile_x[at], tile_x[at + 1u], tile_x[at + 2u], tile_x[at + 3u]);
}

// The first team gets the sums of all.
fn joined(sums: mat4x4f, thread: u32) -> mat4x4f {
    for (var i = 0u; i < 4u; i++) {
        tile_x[thread * 4u + i] = sums[i];
    }
    workgroupBarrier();
    var total = sums;
    for (var team = 1u; team < TEAMS && thread < TEAM; team++) {
        total += four_slots((team * TEAM + thread) * 4u);
    }
    workgroupBarrier();
    return total;
}

// If NORMED, `tile_x` has each fetcher's sum of squares by now.
fn store_slots(matrix: Matrix, expert: u32, first: u32, row: u32, sums: mat4x4f) {
    for (var at = first; at < min(first + 4u, slot_count(expert)); at++) {
        var squares = 0.0;
        for (var layer = 0u; NORMED && layer < DEEP; layer++) {
            squares += tile_x[layer * SIDE + at % SIDE].x;
        }
        store4(matrix, slot_at(expert, at), row, sums[at - first] * norm_factor(squares));
    }
}

fn run(group: vec3u, thread: u32) {
    let first_row = group.x * SIDE;
    let first = group.y * SIDE;
    let expert = group.z;
    let matrix = matrix_of(expert);
    if first >= slot_count(expert) || !holds_any(matrix, first_row, SIDE) {
        return;
    }
    let place = thread % SIDE;
    let layer = thread % 64u / SIDE;
    let fetched = slot_at(expert, min(first + place, slot_count(expert) - 1u));
    // The four rows of one thread lie a quarter of the side apart.
    let decoded = first_row + place % QUARTER * 4u + place / QUARTER;
    let own_rows = thread % QUARTER;
    let own_slots = thread % TEAM / QUARTER * 8u;
    // A column for each slot.
    var front = mat4x4f();
    var back = mat4x4f();
    var squares = 0.0;
    for (var index = 0u; index < UNITS; index += DEEP) {
        if thread < 64u {
            load_weights(matrix, layer * 8u * SIDE + place, decoded, index + layer);
        } else {
            squares += load_x(layer * 8u * SIDE + place, fetched, index + layer);
        }
        workgroupBarrier();
        for (var quad = 0u; quad < 8u * DEEP; quad += TEAMS) {
            let at = (quad + thread / TEAM) * SIDE;
            let w = at + own_rows;
            let rows = mat4x4f(tile_w[w], tile_w[w + QUARTER], tile_w[w + 2u * QUARTER], tile_w[w + 3u * QUARTER]);
            let turned = transpose(rows);
            front += turned * four_slots(at + own_slots);
            back += turned * four_slots(at + own_slots + 4u);
        }
        workgroupBarrier();
    }
    if TEAMS > 1u {
        front = joined(front, thread);
        back = joined(back, thread);
    }
    if NORMED {
        if thread >= 64u {
            tile_x[thread - 64u] = vec4f(squares);
        }
        workgroupBarrier();
    }
    if thread < TEAM {
        store_slots(matrix, expert, first + own_slots, first_row + own_rows * 4u, front);
        store_slots(matrix, expert, first + own_slots + 4u, first_row + own_rows * 4u, back);
    }
}
