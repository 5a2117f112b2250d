// Stores an attention's results. A row is a query of a batch.
//
// So that no thread's loop grows with the context, the keys may be taken in rounds, which the host runs in turn. Each
// mixes its result into y, and leaves its largest score and its sum of weights for the next, which reads `partial`.

// What multiplies the result so far, and the new weighted sum. One thread for each row and head `keeps` the state.
fn shares(row: u32, head: u32, round: u32, peak: f32, mass: f32, keeps: bool) -> vec2f {
    var before = select(vec2f(LOWEST, 0.0), vec2f(max(sinks(head), LOWEST), 1.0), SINKS);
    if round > 0u {
        before = vec2f(partial(row, head, (round - 1u) % 2u, 0u), partial(row, head, (round - 1u) % 2u, 1u));
    }
    let top = max(peak, before.x);
    let both = vec2f(before.y * exp(before.x - top), exp(peak - top));
    let total = both.x + mass * both.y;
    if keeps {
        set_state(row, head, round % 2u, 0u, top);
        set_state(row, head, round % 2u, 1u, total);
    }
    // A query that sees no key has a sum of zero, which stays so.
    return both / select(total, 1.0, total == 0.0);
}

fn finish(batch: u32, head: u32, query: u32, round: u32, col: u32, sum: f32, share: vec2f) {
    var result = sum * share.y;
    if round > 0u {
        result += so_far(batch, head, query, col) * share.x;
    }
    set_y(batch, head, query, col, result);
}
