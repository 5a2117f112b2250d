// The backward pass of FlashAttention-2: https://arxiv.org/abs/2307.08691. Scores are computed again, and never stored.
//
// A workgroup owns 64 queries, or 64 keys, and goes through the other side in rounds of 32. In each it works out the
// weights of 4 by 4 pairs a thread, and adds their product with SLABS times 64 columns of the others. A dispatch has one
// span of the rounds, and goes on from what the span before has stored.

// For each query: the logarithm of its softmax's denominator, and `y . dy`.
const TOTALS = 0u;
const QUERIES = 1u;
const KEYS = 2u;
const VALUES = 3u;
const OWNS_KEYS = PASS >= KEYS;
const OUT_WIDTH = select(K_WIDTH, V_WIDTH, PASS == VALUES);

// Eight quads of the own rows, by quad * 64 + row; then the pairs' weights, by quad of others * 64 + own row.
var<workgroup> tile_own: array<vec4f, 512>;
// Eight quads of the other rows, by quad * 32 + row; then a slab of those, by row * 16 + quad.
var<workgroup> tile_other: array<vec4f, 512>;

var<private> batch: u32;
var<private> head: u32;

// Of q or k, or else of dy or v. A token past the last repeats that.
fn quad_of(is_key: bool, is_value: bool, token: u32, col: u32) -> vec4f {
    if col >= select(K_WIDTH, V_WIDTH, is_value) {
        return vec4f();
    }
    if is_key {
        let key = min(token, p.keys - 1u);
        if is_value {
            return v4(batch, head / GROUP, key, col);
        }
        return k4(batch, head / GROUP, key, col);
    }
    let query = min(token, p.queries - 1u);
    if is_value {
        return dy4(batch, head, query, col);
    }
    return q4(batch, head, query, col);
}

// A thread's own rows are 16 apart.
fn own_rows(at: u32) -> mat4x4f {
    return mat4x4f(tile_own[at], tile_own[at + 16u], tile_own[at + 32u], tile_own[at + 48u]);
}

fn other_rows(at: u32, step: u32) -> mat4x4f {
    return mat4x4f(tile_other[at], tile_other[at + step], tile_other[at + 2u * step], tile_other[at + 3u * step]);
}

// `q . k` or `dy . v`, with a column for each own row. `first` has the first token of each side.
fn products(is_value: bool, first: vec2u, thread: u32) -> mat4x4f {
    var sums = mat4x4f();
    for (var col = 0u; col < select(K_WIDTH, V_WIDTH, is_value); col += 32u) {
        // Two neighbours read whole sectors.
        for (var quad = thread % 2u; quad < 8u; quad += 2u) {
            tile_own[quad * 64u + thread / 2u] = quad_of(OWNS_KEYS, is_value, first.x + thread / 2u, col + 4u * quad);
        }
        for (var quad = thread / 64u * 2u + thread % 2u; quad < 8u; quad += 4u) {
            let row = thread % 64u / 2u;
            tile_other[quad * 32u + row] = quad_of(!OWNS_KEYS, is_value, first.y + row, col + 4u * quad);
        }
        workgroupBarrier();
        for (var quad = 0u; quad < 8u; quad++) {
            let others = transpose(other_rows(quad * 32u + thread / 16u * 4u, 1u));
            sums = accumulated(others, own_rows(quad * 64u + thread % 16u), sums);
        }
        workgroupBarrier();
    }
    return sums;
}

// The query and the key of a pair.
fn pair_of(own: u32, other: u32) -> vec2u {
    return select(vec2u(own, other), vec2u(other, own), OWNS_KEYS);
}

fn score_of(product: f32, pair: vec2u) -> f32 {
    let seen = visible(batch, pair.x);
    if pair.x >= p.queries || pair.y < seen.x || pair.y >= seen.y {
        return HIDDEN;
    }
    return adjust(product * SCALE, batch, head, pair.x, pair.y);
}

// What the other row of a pair is multiplied by: its softmax weight, or the gradient of its product.
fn weight_of(product: f32, of_values: f32, pair: vec2u) -> f32 {
    let query = min(pair.x, p.queries - 1u);
    let weight = exp(score_of(product, pair) - totals(batch, head, query, 0u));
    if PASS == VALUES {
        return weight;
    }
    var slope = SCALE;
    if SOFTCAP != 0.0 {
        let squashed = float_tanh(product * SCALE * PER_SOFTCAP);
        slope *= 1.0 - squashed * squashed;
    }
    return weight * (of_values - totals(batch, head, query, 1u)) * slope;
}

// Of two peaks, each with the mass that is relative to it.
fn joined(a: vec2f, b: vec2f) -> vec2f {
    let peak = max(a.x, b.x);
    return vec2f(peak, a.y * exp(a.x - peak) + b.y * exp(b.x - peak));
}

fn store_totals(query: u32, thread: u32) {
    var total = vec2f(LOWEST, 0.0);
    if p.span > 0u {
        total = vec2f(so_far(batch, head, query, 0u), 1.0);
    } else if SINKS {
        total = vec2f(max(sinks(head), LOWEST), 1.0);
    }
    for (var i = 0u; i < 8u; i++) {
        total = joined(total, tile_own[i * 64u + thread].xy);
    }
    var sums = vec4f();
    for (var col = 0u; col < V_WIDTH; col += 4u) {
        sums += y4(batch, head, query, col) * dy4(batch, head, query, col);
    }
    set_out(batch, head, query, 0u, total.x + log(max(total.y, 1.0)));
    set_out(batch, head, query, 1u, sums.x + sums.y + sums.z + sums.w);
}

fn store_row(token: u32, col: u32, sums: vec4f) {
    for (var i = 0u; i < 4u && col + i < OUT_WIDTH; i++) {
        set_out(batch, head, token, col + i, sums[i] + select(0.0, so_far(batch, head, token, col + i), p.span > 0u));
    }
}

// The first round in which 64 own rows have a pair, and the one after the last.
fn rounds_of(first: u32) -> vec2u {
    let reach = select(vec2u(p.before, p.after), vec2u(p.after, p.before), OWNS_KEYS);
    let end = min(first + 64u + reach.y, select(p.keys, p.queries, OWNS_KEYS));
    let all = vec2u(first - min(first, reach.x), end + 31u) / 32u;
    return clamp(all, vec2u(p.span * p.rounds), vec2u((p.span + 1u) * p.rounds));
}

fn run(group: vec3u, thread: u32) {
    batch = group.x / HEADS;
    head = group.x % HEADS;
    // Under a causal mask the last queries have the most pairs, so they go first.
    let first = select(p.grid.y - 1u - group.y, group.y, OWNS_KEYS) * 64u;
    let first_col = group.z * SLABS * 64u;
    let own = first + thread % 16u;
    let rounds = rounds_of(first);
    var masses = array(vec2f(LOWEST, 0.0), vec2f(LOWEST, 0.0), vec2f(LOWEST, 0.0), vec2f(LOWEST, 0.0));
    // Two quads of each slab, with a column for each own row.
    var sums: array<mat4x4f, 2u * SLABS>;
    for (var round = rounds.x; round < rounds.y; round++) {
        let other = round * 32u + thread / 16u * 4u;
        let of_keys = products(false, vec2u(first, round * 32u), thread);
        var of_values = mat4x4f();
        if PASS == QUERIES || PASS == KEYS {
            of_values = products(true, vec2u(first, round * 32u), thread);
        }
        for (var i = 0u; i < 4u; i++) {
            var four = vec4f();
            for (var j = 0u; j < 4u; j++) {
                let pair = pair_of(own + 16u * i, other + j);
                if PASS == TOTALS {
                    four[j] = score_of(of_keys[i][j], pair);
                } else {
                    four[j] = weight_of(of_keys[i][j], of_values[i][j], pair);
                }
            }
            if PASS == TOTALS {
                let peak = max(max(max(four.x, four.y), max(four.z, four.w)), LOWEST);
                masses[i] = joined(masses[i], vec2f(peak, dot(exp(four - peak), vec4f(1.0))));
            } else {
                tile_own[thread / 16u * 64u + thread % 16u + 16u * i] = four;
            }
        }
        for (var slab = 0u; slab < SLABS && PASS != TOTALS; slab++) {
            for (var at = thread; at < 512u; at += THREADS) {
                let col = first_col + slab * 64u + at % 16u * 4u;
                tile_other[at] = quad_of(!OWNS_KEYS, PASS == VALUES, round * 32u + at / 16u, col);
            }
            workgroupBarrier();
            for (var quad = 0u; quad < 8u; quad++) {
                let weights = own_rows(quad * 64u + thread % 16u);
                let at = quad * 64u + thread / 16u;
                sums[2u * slab] = accumulated(other_rows(at, 16u), weights, sums[2u * slab]);
                sums[2u * slab + 1u] = accumulated(other_rows(at + 8u, 16u), weights, sums[2u * slab + 1u]);
            }
            workgroupBarrier();
        }
    }
    let count = select(p.queries, p.keys, OWNS_KEYS);
    if PASS == TOTALS {
        for (var i = 0u; i < 4u; i++) {
            tile_own[thread / 16u * 64u + thread % 16u + 16u * i] = vec4f(masses[i], 0.0, 0.0);
        }
        workgroupBarrier();
        if thread < 64u && first + thread < count {
            store_totals(first + thread, thread);
        }
        return;
    }
    for (var half = 0u; half < 2u * SLABS; half++) {
        for (var i = 0u; i < 4u; i++) {
            if own + 16u * i < count {
                store_row(own + 16u * i, first_col + half * 32u + thread / 16u * 4u, sums[half][i]);
            }
        }
    }
}
