// Flash attention for a few queries. The tiles of the keys are dealt out among parts: if SPLIT, workgroups whose
// results attention_merge.wgsl joins, unless there is only one; else the rounds of lib/finish.wgsl. A workgroup serves
// up to four query HEADS of one KV head, as the components of a vec4, so they share its loads.

const K_QUADS = (K_WIDTH + 7u) / 8u * 2u;
const V_QUADS = (V_WIDTH + 3u) / 4u;
// While summing values, each thread takes one quad of columns and every LANES-th key.
const LANES = THREADS / V_QUADS;
const TEAMS = (GROUP + 3u) / 4u;
const HEADS = min(GROUP, 4u);
const WEIGHTS = HEADS * K_QUADS;

// Each head's query, and from WEIGHTS each key's weights. In the end, each head's sums.
var<workgroup> exchange: array<vec4f, max(WEIGHTS + THREADS, HEADS * THREADS)>;

fn scores(batch: u32, kv_head: u32, key: u32) -> vec4f {
    var sums = vec4f();
    for (var quad = 0u; quad < K_QUADS; quad += 2u) {
        let own = k8(batch, kv_head, key, quad * 4u);
        for (var i = 0u; i < HEADS; i++) {
            let at = i * K_QUADS + quad;
            sums[i] = dot4(own[1], exchange[at + 1u], dot4(own[0], exchange[at], sums[i]));
        }
    }
    return sums;
}

fn run(group: vec3u, thread: u32) {
    let kv_head = group.x / TEAMS;
    let first_head = kv_head * GROUP + group.x % TEAMS * 4u;
    let last_head = kv_head * GROUP + GROUP - 1u;
    let row = group.y;
    let part = group.z;
    let batch = row / p.queries;
    let query = row % p.queries;
    let seen = visible(batch, query);
    let quad = thread % V_QUADS;
    let lane = thread / V_QUADS;

    for (var i = thread; i < WEIGHTS; i += THREADS) {
        exchange[i] = SCALE * q4(batch, min(first_head + i / K_QUADS, last_head), query, i % K_QUADS * 4u);
    }
    workgroupBarrier();

    var peak = vec4f(LOWEST);
    var mass = vec4f();
    var sums = mat4x4f();
    for (var first = seen.x + part * THREADS; first < seen.y; first += p.grid.z * THREADS) {
        let count = min(THREADS, seen.y - first);
        var score = vec4f(HIDDEN);
        if thread < count {
            score = scores(batch, kv_head, first + thread);
            for (var i = 0u; i < HEADS; i++) {
                score[i] = adjust(score[i], batch, min(first_head + i, last_head), query, first + thread);
            }
        }
        let new_peak = max(peak, max_across(score, thread));
        let fade = exp(peak - new_peak);
        let weight = exp(score - new_peak);
        peak = new_peak;
        mass = mass * fade + weight;
        sums = mat4x4f(sums[0] * fade.x, sums[1] * fade.y, sums[2] * fade.z, sums[3] * fade.w);
        exchange[WEIGHTS + thread] = weight;
        workgroupBarrier();
        // Eight keys at a time, so that their loads go out together.
        for (var start = lane; start < count && lane < LANES; start += 8u * LANES) {
            for (var i = 0u; i < 8u; i++) {
                let key = min(start + i * LANES, count - 1u);
                let value = v4(batch, kv_head, first + key, quad * 4u);
                let own = select(vec4f(), exchange[WEIGHTS + key], start + i * LANES < count);
                sums[0] = fma(value, own.xxxx, sums[0]);
                sums[1] = fma(value, own.yyyy, sums[1]);
                sums[2] = fma(value, own.zzzz, sums[2]);
                sums[3] = fma(value, own.wwww, sums[3]);
            }
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < HEADS; i++) {
        exchange[i * THREADS + thread] = sums[i];
    }
    mass = sum_across(mass, thread);
    workgroupBarrier();

    for (var i = thread; i < min(HEADS, last_head + 1u - first_head) * V_WIDTH; i += THREADS) {
        let own = i / V_WIDTH;
        let head = first_head + own;
        let col = i % V_WIDTH;
        var sum = 0.0;
        for (var other = 0u; other < LANES; other++) {
            sum += exchange[own * THREADS + other * V_QUADS + col / 4u][col % 4u];
        }
        if !SPLIT || p.grid.z == 1u {
            let share = shares(row, head, part, peak[own], mass[own], !SPLIT && col == 0u);
            finish(batch, head, query, part, col, sum, share);
        } else {
            set_state(row, head, part, col, sum);
            if col == 0u {
                set_state(row, head, part, V_WIDTH, peak[own]);
                set_state(row, head, part, V_WIDTH + 1u, mass[own]);
            }
        }
    }
}
