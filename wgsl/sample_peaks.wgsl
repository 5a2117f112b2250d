// Sums up each block of the vocabulary, so that sample.wgsl seldom has to read it: its highest logit and that
// token; and unless the draw is greedy, its weight relative to that token, and its fastest token's speed and id.

fn run(group: vec3u, thread: u32) {
    row = group.y;
    let token = min(group.x * THREADS + thread, VOCABULARY - 1u);
    // By the bits, since WGSL may assume that a float is finite.
    let finite = (bitcast<u32>(logits(row, token)) & 0x7f800000u) != 0x7f800000u;
    let logit = penalized(group.x, thread, select(LOWEST, max(logits(row, token), LOWEST), finite));
    let best = best_across(logit, select(NO_TOKEN, f32(token), finite), thread);
    if thread == 0u {
        set_peaks(row, group.x, 0u, best.x);
        set_peaks(row, group.x, 1u, best.y);
    }
    if settings(0u) > 0.0 {
        let weight = select(0.0, weight_of(best.x - logit), token == group.x * THREADS + thread);
        let total = sum_across(weight, thread);
        let fastest = best_across(weight / time_of(token), f32(token), thread);
        if thread == 0u {
            set_peaks(row, group.x, 2u, total);
            set_peaks(row, group.x, 3u, fastest.x);
            set_peaks(row, group.x, 4u, fastest.y);
        }
    }
}
