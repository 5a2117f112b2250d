// As matmul.wgsl, on matrix units. Each row of x is first divided by its largest magnitude, in `peaks`, so
// that it fits in halves whatever its size.

const ACROSS = 64u / SIDE;
const DOWN = ACROSS / TEAMS;

var<workgroup> tile_w: array<f16, 64u * STRIDE>;
var<workgroup> tile_x: array<f16, 64u * STRIDE>;
var<workgroup> results: array<f32, 64u * 64u>;
var<workgroup> factors: array<f32, 64u>;

fn load_weights(matrix: Matrix, place: u32, first_row: u32, index: u32) {
    let weights = weights_of(matrix, first_row + place, index);
    let low = dequantize(weights.low, weights.scale.x, weights.offset.x);
    let high = dequantize(weights.high, weights.scale.y, weights.offset.y);
    for (var i = 0u; i < 16u; i++) {
        tile_w[place * STRIDE + i] = f16(low[i / 4u][i % 4u]);
        tile_w[place * STRIDE + 16u + i] = f16(high[i / 4u][i % 4u]);
    }
}

// Returns the sum of their squares.
fn load_x(place: u32, slot: u32, index: u32, scale: f32) -> f32 {
    var squares = 0.0;
    for (var i = 0u; i < 8u; i++) {
        let own = x4(slot / CHOICES, index * 32u + i * 4u);
        squares += dot(own, own);
        let scaled = gained(index * 32u + i * 4u, own) * scale;
        for (var j = 0u; j < 4u; j++) {
            tile_x[place * STRIDE + i * 4u + j] = f16(scaled[j]);
        }
    }
    return squares;
}

fn run(group: vec3u, thread: u32) {
    let matrix = matrix_of(group.z);
    // naga cannot tell that an early return would be uniform.
    if group.y * 64u < slot_count(group.z) && holds_any(matrix, group.x * 64u, 64u) {
        multiply(matrix, group.z, group.y * 64u, group.x * 64u, thread);
    }
}

fn multiply(matrix: Matrix, expert: u32, first: u32, first_row: u32, thread: u32) {
    let fetched = slot_at(expert, min(first + thread % 64u, slot_count(expert) - 1u));
    // The peak becomes 4,096, which keeps the small elements out of the subnormal halves.
    let shrunk = max(peaks(fetched / CHOICES), 1e-30) / 4096.0;
    var sums: array<Sums, DOWN * ACROSS>;
    var squares = 0.0;
    for (var index = 0u; index < UNITS; index++) {
        if thread < 64u {
            load_weights(matrix, thread, first_row, index);
        } else {
            squares += load_x(thread - 64u, fetched, index, 1.0 / shrunk);
        }
        workgroupBarrier();
        for (var depth = 0u; depth < 32u; depth += SIDE) {
            for (var down = 0u; down < DOWN; down++) {
                let left = coopLoadT<Left>(&tile_x[(team_id * DOWN + down) * SIDE * STRIDE + depth], STRIDE);
                for (var across = 0u; across < ACROSS; across++) {
                    let right = coopLoad<Right>(&tile_w[across * SIDE * STRIDE + depth], STRIDE);
                    sums[down * ACROSS + across] = coopMultiplyAdd(left, right, sums[down * ACROSS + across]);
                }
            }
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < DOWN * ACROSS; i++) {
        coopStoreT(sums[i], &results[((team_id * DOWN + i / ACROSS) * 64u + i % ACROSS) * SIDE], 64u);
    }
    if thread >= 64u {
        factors[thread - 64u] = shrunk * norm_factor(squares);
    }
    workgroupBarrier();
    for (var at = 2u * thread; at < 64u * min(64u, slot_count(expert) - first); at += 2u * THREADS) {
        let own = vec2f(results[at], results[at + 1u]) * factors[at / 64u];
        store2(matrix, slot_at(expert, first + at / 64u), first_row + at % 64u, own);
    }
}
