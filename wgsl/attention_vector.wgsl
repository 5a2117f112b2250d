// Flash attention for a few queries. The keys are split among workgroups, tile by tile, and
// attention_merge.wgsl joins their results, unless there is only one split. A workgroup serves four query heads
// of one KV head, as the components of a vec4, so they share its loads. The host gives `finish`.

const K_QUADS = (K_WIDTH + 3u) / 4u;
const V_QUADS = (V_WIDTH + 3u) / 4u;
// While summing values, each thread takes one quad of columns and every LANES-th key.
const LANES = THREADS / V_QUADS;
const TEAMS = (GROUP + 3u) / 4u;

// A column for each head.
var<workgroup> queries: array<mat4x4f, K_QUADS>;
var<workgroup> exchange: array<vec4f, THREADS>;

fn run(group: vec3u, thread: u32) {
    let split = group.x;
    let kv_head = group.y / TEAMS;
    let member = group.y % TEAMS * 4u;
    let heads = kv_head * GROUP + min(member + vec4u(0u, 1u, 2u, 3u), vec4u(GROUP - 1u));
    let batch = group.z / p.queries;
    let query = group.z % p.queries;
    let seen = visible(batch, query);
    let quad = thread % V_QUADS;
    let lane = thread / V_QUADS;

    for (var i = thread; i < K_QUADS; i += THREADS) {
        queries[i] = SCALE * mat4x4f(
            q4(batch, heads.x, query, i * 4u),
            q4(batch, heads.y, query, i * 4u),
            q4(batch, heads.z, query, i * 4u),
            q4(batch, heads.w, query, i * 4u),
        );
    }
    workgroupBarrier();

    var peak = vec4f(LOWEST);
    var mass = vec4f();
    var sums = mat4x4f();
    for (var first = seen.x + split * THREADS; first < seen.y; first += p.grid.x * THREADS) {
        let count = min(THREADS, seen.y - first);
        var score = vec4f(HIDDEN);
        if thread < count {
            score = vec4f();
            for (var i = 0u; i < K_QUADS; i++) {
                score += k4(batch, kv_head, first + thread, i * 4u) * queries[i];
            }
            for (var i = 0u; i < 4u; i++) {
                score[i] = adjust(score[i], batch, heads[i], query, first + thread);
            }
        }
        let new_peak = max(peak, max_across(score, thread));
        let fade = exp(peak - new_peak);
        let weight = exp(score - new_peak);
        peak = new_peak;
        mass = mass * fade + weight;
        sums = mat4x4f(sums[0] * fade.x, sums[1] * fade.y, sums[2] * fade.z, sums[3] * fade.w);
        exchange[thread] = weight;
        workgroupBarrier();
        for (var key = lane; key < count && lane < LANES; key += LANES) {
            let value = v4(batch, kv_head, first + key, quad * 4u);
            let w = exchange[key];
            sums += mat4x4f(value * w.x, value * w.y, value * w.z, value * w.w);
        }
        workgroupBarrier();
    }
    mass = sum_across(mass, thread);

    for (var i = 0u; i < 4u && member + i < GROUP; i++) {
        exchange[thread] = sums[i];
        workgroupBarrier();
        for (var col = thread; col < V_WIDTH; col += THREADS) {
            var sum = 0.0;
            for (var other = 0u; other < LANES; other++) {
                sum += exchange[other * V_QUADS + col / 4u][col % 4u];
            }
            finish(vec3u(group.z, heads[i], split), col, sum, peak[i], mass[i]);
        }
        workgroupBarrier();
    }
}
