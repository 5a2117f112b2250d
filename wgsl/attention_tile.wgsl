// Flash attention for prompts: an online softmax over tiles of 32 queries by 32 keys. Head columns
// pass through workgroup memory 32 at a time, so any head size fits in it.
//
// The 64 threads form 8 teams of 8. A team owns four queries, the columns of its matrices. Its
// members take four keys each while scoring, and four columns each while summing values.
//
// The host gives the products, `score` and `weigh`. They take and give each thread's block of a tile: four
// tokens by four columns.

const K_CHUNKS = (K_WIDTH + 31u) / 32u;
const V_CHUNKS = (V_WIDTH + 31u) / 32u;

var<workgroup> exchange: array<vec4f, 64>;

// Tokens past the end repeat the last one, and are masked or dropped later.
fn four_tokens(first: u32, end: u32) -> vec4u {
    return min(first + vec4u(0u, 1u, 2u, 3u), vec4u(end - 1u));
}

fn scale_columns(m: mat4x4f, by: vec4f) -> mat4x4f {
    return mat4x4f(m[0] * by.x, m[1] * by.y, m[2] * by.z, m[3] * by.w);
}

fn run(group: vec3u, thread: u32) {
    let batch = group.z;
    let head = group.y;
    let kv_head = head / GROUP;
    let team = thread / 8u;
    let member = thread % 8u;
    let first_query = group.x * 32u + team * 4u;
    let queries = four_tokens(first_query, p.queries);
    var seen: array<vec2u, 4>;
    for (var i = 0u; i < 4u; i++) {
        seen[i] = visible(batch, queries[i]);
    }
    let start = visible(batch, group.x * 32u).x;
    let end = visible(batch, min(group.x * 32u + 32u, p.queries) - 1u).y;

    var peak = vec4f(LOWEST);
    var mass = vec4f();
    var sums: array<mat4x4f, V_CHUNKS>;
    for (var first = start; first < end; first += 32u) {
        let keys = four_tokens(first + team * 4u, end);
        var scores = mat4x4f();
        for (var chunk = 0u; chunk < K_CHUNKS; chunk++) {
            let col = chunk * 32u + member * 4u;
            let own_queries = mat4x4f(
                q4(batch, head, queries.x, col),
                q4(batch, head, queries.y, col),
                q4(batch, head, queries.z, col),
                q4(batch, head, queries.w, col),
            );
            let own_keys = mat4x4f(
                k4(batch, kv_head, keys.x, col),
                k4(batch, kv_head, keys.y, col),
                k4(batch, kv_head, keys.z, col),
                k4(batch, kv_head, keys.w, col),
            );
            scores += score(own_queries, own_keys, thread);
        }

        // From here to the store of the weights, there is a column for each key.
        var by_key = transpose(scores) * SCALE;
        let own_key = first + member * 4u;
        for (var i = 0u; i < 4u; i++) {
            let key = own_key + i;
            for (var j = 0u; j < 4u; j++) {
                let adjusted = adjust(by_key[i][j], batch, head, queries[j], min(key, end - 1u));
                by_key[i][j] = select(HIDDEN, adjusted, key >= seen[j].x && key < seen[j].y);
            }
        }
        exchange[thread] = max(max(by_key[0], by_key[1]), max(by_key[2], by_key[3]));
        workgroupBarrier();
        var new_peak = peak;
        for (var i = 0u; i < 8u; i++) {
            new_peak = max(new_peak, exchange[team * 8u + i]);
        }
        let fade = exp(peak - new_peak);
        peak = new_peak;
        mass *= fade;
        for (var i = 0u; i < 4u; i++) {
            by_key[i] = exp(by_key[i] - peak);
            mass += by_key[i];
        }
        share_weights(transpose(by_key), thread);

        for (var chunk = 0u; chunk < V_CHUNKS; chunk++) {
            let col = chunk * 32u + member * 4u;
            let own_values = mat4x4f(
                v4(batch, kv_head, keys.x, col),
                v4(batch, kv_head, keys.y, col),
                v4(batch, kv_head, keys.z, col),
                v4(batch, kv_head, keys.w, col),
            );
            sums[chunk] = scale_columns(sums[chunk], fade) + weigh(own_values, thread);
        }
    }

    exchange[thread] = mass;
    workgroupBarrier();
    var total = vec4f();
    for (var i = 0u; i < 8u; i++) {
        total += exchange[team * 8u + i];
    }
    for (var i = 0u; i < 4u; i++) {
        total[i] = normalizer(head, peak[i], total[i]);
    }
    for (var chunk = 0u; chunk < V_CHUNKS; chunk++) {
        let result = scale_columns(sums[chunk], 1.0 / total);
        for (var i = 0u; i < 16u; i++) {
            let query = first_query + i / 4u;
            let col = chunk * 32u + member * 4u + i % 4u;
            if query < p.queries && col < V_WIDTH {
                set_y(batch, head, query, col, result[i / 4u][i % 4u]);
            }
        }
    }
}
