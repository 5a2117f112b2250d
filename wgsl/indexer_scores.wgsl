// The lightning indexer's scores of one query. Each thread holds a key, and the heads of the query pass by in turns.

const QUADS = (WIDTH + 3u) / 4u;
const AT_ONCE = min(HEADS, 512u / QUADS);

var<workgroup> queries: array<vec4f, AT_ONCE * QUADS>;

fn run(group: vec3u, thread: u32) {
    let query = group.y;
    let count = (p.tokens - p.queries + query + 1u) / STRIDE;
    if group.x * THREADS >= count {
        return;
    }
    let own = min(group.x * THREADS + thread, count - 1u);
    var key: array<vec4f, QUADS>;
    for (var quad = 0u; quad < QUADS; quad++) {
        key[quad] = k4(0u, 0u, own * STRIDE + STRIDE - 1u, quad * 4u);
    }

    var score = 0.0;
    for (var first = 0u; first < HEADS; first += AT_ONCE) {
        for (var i = thread; i < AT_ONCE * QUADS; i += THREADS) {
            queries[i] = q4(0u, min(first + i / QUADS, HEADS - 1u), query, i % QUADS * 4u);
        }
        workgroupBarrier();
        for (var head = 0u; head < min(AT_ONCE, HEADS - first); head++) {
            var product = 0.0;
            for (var quad = 0u; quad < QUADS; quad++) {
                product = dot4(key[quad], queries[head * QUADS + quad], product);
            }
            score += weights(0u, query, first + head) * max(product, 0.0);
        }
        workgroupBarrier();
    }
    if own == group.x * THREADS + thread {
        set_scores(query, own, score);
    }
}
