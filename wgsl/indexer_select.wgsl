// Lists a query's best keys. The least score among them is found a bit at a time, so nothing is sorted.

// How many of each thread's keys are above that score, and how many have it.
var<workgroup> tallies: array<vec2u, THREADS>;

// Minus zero is zero.
fn merit(query: u32, key: u32) -> u32 {
    let score = scores(query, key);
    return select(ordered(score), 0x80000000u, score == 0.0);
}

fn run(group: vec3u, thread: u32) {
    let query = group.x;
    let count = (p.tokens - p.queries + query + 1u) / STRIDE;
    var least = 0u;
    for (var bit = select(0u, 1u << 31u, count > CHOSEN); bit > 0u; bit >>= 1u) {
        var reaching = 0.0;
        for (var key = thread; key < count; key += THREADS) {
            reaching += f32(merit(query, key) >= (least | bit));
        }
        least |= select(0u, bit, sum_across(reaching, thread) >= f32(CHOSEN));
    }

    let span = (count + THREADS - 1u) / THREADS;
    let end = min(thread * span + span, count);
    var tally = vec2u();
    for (var key = thread * span; key < end; key++) {
        tally += vec2u(u32(merit(query, key) > least), u32(merit(query, key) == least));
    }
    tallies[thread] = tally;
    workgroupBarrier();

    var before = vec2u();
    var ties = CHOSEN;
    for (var other = 0u; other < THREADS; other++) {
        before += select(vec2u(), tallies[other], other < thread);
        ties -= tallies[other].x;
    }
    for (var key = thread * span; key < end; key++) {
        let own = vec2u(u32(merit(query, key) > least), u32(merit(query, key) == least));
        if own.x == 1u || (own.y == 1u && before.y < ties) {
            set_y(0u, 0u, query, before.x + min(before.y, ties), i32(key * STRIDE + STRIDE - 1u));
        }
        before += own;
    }
    for (var place = count + thread; place < CHOSEN; place += THREADS) {
        set_y(0u, 0u, query, place, -1);
    }
}
