// Joins the splits of attention_vector.wgsl. Each has left its weighted sum of values, then its
// largest score, then its sum of weights. A workgroup takes COLUMNS of a head, and its lanes share out the splits.

const LANES = THREADS / COLUMNS;

var<workgroup> exchange: array<vec3f, THREADS>;

// Each is a weighted sum, a sum of weights, and the score that has a weight of 1.
fn join(a: vec3f, b: vec3f) -> vec3f {
    let peak = max(a.z, b.z);
    return vec3f(a.xy * exp(a.z - peak) + b.xy * exp(b.z - peak), peak);
}

fn run(group: vec3u, thread: u32) {
    const BLOCKS = (V_WIDTH + COLUMNS - 1u) / COLUMNS;
    let row = group.y;
    let head = group.x / BLOCKS;
    let col = group.x % BLOCKS * COLUMNS + thread % COLUMNS;
    var own = vec3f(0.0, 0.0, LOWEST);
    for (var split = thread / COLUMNS; split < p.splits; split += LANES) {
        let sum = partial(row, head, split, min(col, V_WIDTH - 1u));
        let peak = partial(row, head, split, V_WIDTH);
        own = join(own, vec3f(sum, partial(row, head, split, V_WIDTH + 1u), peak));
    }
    exchange[thread] = own;
    workgroupBarrier();
    if thread < COLUMNS && col < V_WIDTH {
        for (var lane = 1u; lane < LANES; lane++) {
            own = join(own, exchange[lane * COLUMNS + thread]);
        }
        finish(row / p.queries, head, row % p.queries, 0u, col, own.x, shares(row, head, 0u, own.z, own.y, false));
    }
}
