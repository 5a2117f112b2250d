// Matrix times matrix in f32, in tiles of SIDE vectors by SIDE weight rows, DEEP units deep. Half of the 128 threads
// decode a unit each, and all fetch x, a step ahead. Then each thread accumulates 8 vectors by 4 rows in registers.
// A small tile needs only a team of the threads, so its teams share out the depth.

const DEEP = 64u / SIDE;
const QUADS = 8u * DEEP;
const QUARTER = SIDE / 4u;
const TEAM = SIDE * SIDE / 32u;
const TEAMS = THREADS / TEAM;

// Both are indexed by quad * SIDE + place, so that neighbouring threads touch neighbouring words.
var<workgroup> tile_w: array<vec4f, 512>;
var<workgroup> tile_x: array<vec4f, 512>;

fn put_weights(at: u32, weights: mat4x4f, is_past: bool) {
    tile_w[at] = select(weights[0], vec4f(), is_past);
    tile_w[at + SIDE] = select(weights[1], vec4f(), is_past);
    tile_w[at + 2u * SIDE] = select(weights[2], vec4f(), is_past);
    tile_w[at + 3u * SIDE] = select(weights[3], vec4f(), is_past);
}

// Past the last unit, both tiles get zeros.
fn is_past(index: u32) -> bool {
    return UNITS % DEEP != 0u && index >= UNITS;
}

// Every other quad of a unit, so that two neighbours read whole sectors.
fn fetch_x(row: u32, index: u32, odd: u32) -> mat4x4f {
    if is_past(index) {
        return mat4x4f();
    }
    let col = index * 32u + odd * 4u;
    return mat4x4f(x4(row, col), x4(row, col + 8u), x4(row, col + 16u), x4(row, col + 24u));
}

fn four_vectors(at: u32) -> mat4x4f {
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
        total += four_vectors((team * TEAM + thread) * 4u);
    }
    workgroupBarrier();
    return total;
}

fn run(group: vec3u, thread: u32) {
    let first = group.x * SIDE;
    let first_row = group.y * SIDE;
    let expert = group.z;
    let matrix = matrix_of(expert);
    if first >= vector_count(expert) || !holds_any(matrix, first_row, SIDE) {
        return;
    }
    // The four rows of one thread lie a quarter of the side apart.
    let w_place = thread % SIDE;
    let w_layer = thread % 64u / SIDE;
    let decoded = matrix.start + first_row + w_place % QUARTER * 4u + w_place / QUARTER;
    let odd = thread % 2u;
    let x_place = thread / 2u % SIDE;
    let x_layer = thread / 2u / SIDE;
    let fetched = vector_at(expert, min(first + x_place, vector_count(expert) - 1u)) / CHOICES;
    let x_at = (x_layer * 8u + odd) * SIDE + x_place;
    let own_rows = thread % QUARTER;
    let own_vectors = thread % TEAM / QUARTER * 8u;
    // A column for each vector.
    var front = mat4x4f();
    var back = mat4x4f();
    var x = fetch_x(fetched, x_layer, odd);
    for (var index = 0u; index < UNITS; index += DEEP) {
        if thread < 64u {
            let weights = unit(decoded, index + w_layer);
            put_weights(w_layer * 8u * SIDE + w_place, dequantize(weights.low), is_past(index + w_layer));
            put_weights((w_layer * 8u + 4u) * SIDE + w_place, dequantize(weights.high), is_past(index + w_layer));
        }
        tile_x[x_at] = x[0];
        tile_x[x_at + 2u * SIDE] = x[1];
        tile_x[x_at + 4u * SIDE] = x[2];
        tile_x[x_at + 6u * SIDE] = x[3];
        workgroupBarrier();
        x = fetch_x(fetched, index + DEEP + x_layer, odd);
        for (var quad = 0u; quad < QUADS; quad += TEAMS) {
            let at = (quad + thread / TEAM) * SIDE;
            let w = at + own_rows;
            let rows = mat4x4f(tile_w[w], tile_w[w + QUARTER], tile_w[w + 2u * QUARTER], tile_w[w + 3u * QUARTER]);
            front = accumulated(transpose(rows), four_vectors(at + own_vectors), front);
            back = accumulated(transpose(rows), four_vectors(at + own_vectors + 4u), back);
        }
        workgroupBarrier();
    }
    if TEAMS > 1u {
        front = joined(front, thread);
        back = joined(back, thread);
    }
    if thread < TEAM {
        store_vectors(matrix, expert, first + own_vectors, first_row + own_rows * 4u, front);
        store_vectors(matrix, expert, first + own_vectors + 4u, first_row + own_rows * 4u, back);
    }
}
