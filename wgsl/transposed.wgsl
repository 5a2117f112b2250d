// Vectors times a weight that is not transposed, which gives the gradient of a matmul's input. It works in f32, in tiles
// of 64 vectors by 64 columns, 32 rows deep. Half of the 128 threads decode a unit each, and all fetch x, a step ahead.
// Then each thread accumulates 8 vectors by 4 columns in registers.

var<workgroup> tile_w: array<vec4f, 512>;
// Indexed by quad * 64 + vector.
var<workgroup> tile_x: array<vec4f, 512>;

// Each unit's quads are in another order, so that the threads that decode write to different banks.
fn place(row: u32, quad: u32) -> u32 {
    return row * 16u + (quad ^ ((2u * row + quad / 8u) % 8u));
}

fn put_weights(row: u32, quad: u32, weights: mat4x4f, is_held: bool) {
    tile_w[place(row, quad)] = select(vec4f(), weights[0], is_held);
    tile_w[place(row, quad + 1u)] = select(vec4f(), weights[1], is_held);
    tile_w[place(row, quad + 2u)] = select(vec4f(), weights[2], is_held);
    tile_w[place(row, quad + 3u)] = select(vec4f(), weights[3], is_held);
}

fn weights_at(row: u32, quad: u32) -> vec4f {
    return tile_w[place(row, quad)];
}

// Every other quad of a step, so that two neighbours read whole sectors.
fn fetch_x(vector: u32, step: u32, odd: u32) -> mat4x4f {
    let col = min(step, (p.height - 1u) / 32u) * 32u + odd * 4u;
    return mat4x4f(x4(vector, col), x4(vector, col + 8u), x4(vector, col + 16u), x4(vector, col + 24u));
}

fn four_vectors(at: u32) -> mat4x4f {
    return mat4x4f(tile_x[at], tile_x[at + 1u], tile_x[at + 2u], tile_x[at + 3u]);
}

fn run(group: vec3u, thread: u32) {
    let first = group.x * 64u;
    let expert = group.z / p.splits;
    let count = vector_count(expert);
    if first >= count {
        return;
    }
    let matrix = matrix_of(expert);
    let steps = steps_of(matrix, group.z % p.splits, 32u);
    let odd = thread % 2u;
    let fetched = vector_at(expert, min(first + thread / 2u, count - 1u));
    let own_cols = thread % 16u;
    let own_vectors = thread / 16u * 8u;
    // A column for each vector.
    var front = mat4x4f();
    var back = mat4x4f();
    var x = fetch_x(fetched, steps.x, odd);
    for (var step = steps.x; step < steps.y; step++) {
        if thread < 64u {
            let row = 32u * step + thread / 2u;
            let weights = unit_within(matrix, row, 2u * group.y + odd);
            put_weights(thread / 2u, 8u * odd, dequantize(weights.low), holds_any(matrix, row, 1u));
            put_weights(thread / 2u, 8u * odd + 4u, dequantize(weights.high), holds_any(matrix, row, 1u));
        }
        let at = odd * 64u + thread / 2u;
        tile_x[at] = x[0];
        tile_x[at + 128u] = x[1];
        tile_x[at + 256u] = x[2];
        tile_x[at + 384u] = x[3];
        workgroupBarrier();
        x = fetch_x(fetched, step + 1u, odd);
        for (var row = 0u; row < 32u; row += 4u) {
            let rows = mat4x4f(
                weights_at(row, own_cols),
                weights_at(row + 1u, own_cols),
                weights_at(row + 2u, own_cols),
                weights_at(row + 3u, own_cols),
            );
            front = accumulated(rows, four_vectors(row * 16u + own_vectors), front);
            back = accumulated(rows, four_vectors(row * 16u + own_vectors + 4u), back);
        }
        workgroupBarrier();
    }
    for (var i = first + own_vectors; i < min(first + own_vectors + 8u, count); i++) {
        store_columns(group.z % p.splits, vector_at(expert, i), group.y * 64u + own_cols * 4u, front[0]);
        front = mat4x4f(front[1], front[2], front[3], back[0]);
        back = mat4x4f(back[1], back[2], back[3], back[3]);
    }
}
