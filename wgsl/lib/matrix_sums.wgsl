// A tile of a matmul on matrix units: VECTORS vectors by ROWS outputs, 64 deep. x is what round_matrix.wgsl has made.
// Each thread fetches a unit of the weights and its share of x, a step ahead.
//
// A kernel defines `unit_at`, a thread's unit in a step; `is_padding`, which tells if that counts as zeros; `right`,
// which loads a matrix from the units; and `store`.

// In pieces of four halves. The padding spreads a tile's rows over the banks.
const STRIDE = 18u;
const ROWS = THREADS / 2u;
const FETCHES = VECTORS * 8u / THREADS;

// The teams form a grid, in which each has DOWN by ACROSS matrices.
const TEAMS_DOWN = min(TEAMS, 2u);
const DOWN = VECTORS / SIDE / TEAMS_DOWN;
const ACROSS = ROWS / SIDE / (TEAMS / TEAMS_DOWN);
alias Block = array<Sums, DOWN * ACROSS>;

// Two threads' units in each row.
var<workgroup> tile_w: array<vec4<f16>, ROWS * STRIDE>;
var<workgroup> tile_x: array<vec4<f16>, VECTORS * STRIDE>;
// A matrix for each team.
var<workgroup> results: array<vec4f, TEAMS * SIDE * SIDE / 4u>;

struct Tile {
    matrix: Matrix,
    expert: u32,
    // Its first vector and its first output.
    corner: vec2u,
    // Its first step, and the one after its last.
    steps: vec2u,
}

fn put_weights(at: u32, weights: mat4x4f, is_past: bool) {
    tile_w[at] = vec4<f16>(select(weights[0], vec4f(), is_past));
    tile_w[at + 1u] = vec4<f16>(select(weights[1], vec4f(), is_past));
    tile_w[at + 2u] = vec4<f16>(select(weights[2], vec4f(), is_past));
    tile_w[at + 3u] = vec4<f16>(select(weights[3], vec4f(), is_past));
}

// The first vector and the first output of a team's matrix `i`.
fn corner(team: u32, i: u32) -> vec2u {
    return vec2u(team % TEAMS_DOWN * DOWN + i / ACROSS, team / TEAMS_DOWN * ACROSS + i % ACROSS) * SIDE;
}

fn accumulate(sums: ptr<function, Block>) {
    let first = corner(team_id, 0u);
    for (var depth = 0u; depth < 64u; depth += SIDE) {
        var weights: array<Right, ACROSS>;
        for (var across = 0u; across < ACROSS; across++) {
            weights[across] = right(first.y + across * SIDE, depth);
        }
        for (var down = 0u; down < DOWN; down++) {
            let left = coopLoadT<Left>(&tile_x[(first.x + down * SIDE) * STRIDE + depth / 4u], STRIDE);
            for (var across = 0u; across < ACROSS; across++) {
                let i = down * ACROSS + across;
                (*sums)[i] = coopMultiplyAdd(left, weights[across], (*sums)[i]);
            }
        }
    }
}

fn publish(sums: Sums) {
    coopStoreT(sums, &results[team_id * SIDE * SIDE / 4u], SIDE / 4u);
}

fn multiply(tile: Tile, thread: u32) {
    let count = vector_count(tile.expert);
    var fetched: array<u32, FETCHES>;
    var x: array<vec4u, FETCHES>;
    for (var i = 0u; i < FETCHES; i++) {
        fetched[i] = vector_at(tile.expert, min(tile.corner.x + (i * THREADS + thread) / 8u, count - 1u)) / CHOICES;
        x[i] = piece(fetched[i], 8u * tile.steps.x + thread % 8u);
    }
    var weights = unit_at(tile, tile.steps.x, thread);
    var sums: Block;
    for (var step = tile.steps.x; step < tile.steps.y; step++) {
        let is_past = is_padding(tile, step, thread);
        put_weights(thread / 2u * STRIDE + thread % 2u * 8u, dequantize(weights.low), is_past);
        put_weights(thread / 2u * STRIDE + thread % 2u * 8u + 4u, dequantize(weights.high), is_past);
        for (var i = 0u; i < FETCHES; i++) {
            let at = (i * THREADS + thread) / 8u * STRIDE + thread % 8u * 2u;
            tile_x[at] = bitcast<vec4<f16>>(x[i].xy);
            tile_x[at + 1u] = bitcast<vec4<f16>>(x[i].zw);
        }
        workgroupBarrier();
        weights = unit_at(tile, step + 1u, thread);
        for (var i = 0u; i < FETCHES; i++) {
            x[i] = piece(fetched[i], 8u * step + 8u + thread % 8u);
        }
        if team_id < TEAMS {
            accumulate(&sums);
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < DOWN * ACROSS; i++) {
        if team_id < TEAMS {
            publish(sums[i]);
        }
        workgroupBarrier();
        for (var at = thread; at < TEAMS * SIDE * SIDE / 4u; at += THREADS) {
            let within = vec2u(at * 4u / SIDE, at * 4u) % SIDE;
            let own = tile.corner + corner(at * 4u / (SIDE * SIDE), i) + within;
            if own.x < count {
                let vector = vector_at(tile.expert, own.x);
                store(tile, vector, own.y, results[at] * bitcast<f32>(piece(vector / CHOICES, 8u * STEPS).x));
            }
        }
        workgroupBarrier();
    }
}
