// The lightning indexer's scores of one query. Each thread has a key, and takes the query's heads sixteen at a time.

const QUADS = (WIDTH + 3u) / 4u;

var<workgroup> queries: array<vec4f, 16u * QUADS>;

fn run(group: vec3u, thread: u32) {
    let query = group.y;
    let count = (p.tokens - p.queries + query + 1u) / STRIDE;
    if group.x * THREADS >= count {
        return;
    }
    let own = min(group.x * THREADS + thread, count - 1u);
    var score = 0.0;
    for (var first = 0u; first < HEADS; first += 16u) {
        for (var i = thread; i < 16u * QUADS; i += THREADS) {
            queries[i] = q4(0u, min(first + i % 16u, HEADS - 1u), query, i / 16u * 4u);
        }
        workgroupBarrier();
        var products = array<f32, 16>();
        for (var quad = 0u; quad < QUADS; quad++) {
            let key = k4(0u, 0u, own * STRIDE + STRIDE - 1u, quad * 4u);
            for (var i = 0u; i < 16u; i++) {
                products[i] = dot4(key, queries[quad * 16u + i], products[i]);
            }
        }
        for (var i = 0u; i < 16u; i++) {
            let weight = weights(0u, query, min(first + i, HEADS - 1u));
            score += select(0.0, weight * max(products[i], 0.0), first + i < HEADS);
        }
        workgroupBarrier();
    }
    if own == group.x * THREADS + thread {
        set_scores(query, own, score);
    }
}
