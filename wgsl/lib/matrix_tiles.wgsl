// The two products of attention_tile.wgsl, on matrix units.

const ACROSS = 32u / SIDE;
const RIGHT = 32u * STRIDE;

// The left tile, and then the right one.
var<workgroup> operands: array<f16, 2u * RIGHT>;
var<workgroup> results: array<f32, 32u * STRIDE>;

// Of element `i` of a thread's block.
fn place(thread: u32, i: u32) -> u32 {
    return (thread / 8u * 4u + i / 4u) * STRIDE + thread % 8u * 4u + i % 4u;
}

fn put(tile: u32, block: mat4x4f, thread: u32) {
    for (var i = 0u; i < 16u; i++) {
        operands[tile + place(thread, i)] = f16(block[i / 4u][i % 4u]);
    }
}

// The left tile times the transpose of the right.
fn multiply(thread: u32) -> mat4x4f {
    workgroupBarrier();
    for (var first = 0u; first < ACROSS * ACROSS; first += TEAMS) {
        let row = (first + team_id) / ACROSS * SIDE;
        let col = (first + team_id) % ACROSS * SIDE;
        var sums = Sums();
        for (var depth = 0u; depth < 32u; depth += SIDE) {
            let left = coopLoadT<Left>(&operands[row * STRIDE + depth], STRIDE);
            sums = coopMultiplyAdd(left, coopLoad<Right>(&operands[RIGHT + col * STRIDE + depth], STRIDE), sums);
        }
        coopStoreT(sums, &results[row * STRIDE + col], STRIDE);
    }
    workgroupBarrier();
    var block: mat4x4f;
    for (var i = 0u; i < 16u; i++) {
        block[i / 4u][i % 4u] = results[place(thread, i)];
    }
    return block;
}

fn score(queries: mat4x4f, keys: mat4x4f, thread: u32) -> mat4x4f {
    put(0u, queries, thread);
    put(RIGHT, keys, thread);
    return multiply(thread);
}

fn share_weights(weights: mat4x4f, thread: u32) {
    put(0u, weights, thread);
}

fn weigh(values: mat4x4f, thread: u32) -> mat4x4f {
    put(RIGHT, transpose(values), thread % 8u * 8u + thread / 8u);
    return multiply(thread);
}
