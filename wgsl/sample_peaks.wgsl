// The highest logit of each block of the vocabulary, and its token. With these, sample.wgsl need
// not read the blocks that cannot matter.

fn run(group: vec3u, thread: u32) {
    let token = min(group.x * THREADS + thread, VOCABULARY - 1u);
    let logit = logits(token);
    // By the bits, since WGSL may assume that a float is finite.
    let finite = (bitcast<u32>(logit) & 0x7f800000u) != 0x7f800000u;
    let best = best_across(select(LOWEST, max(logit, LOWEST), finite), select(NO_TOKEN, f32(token), finite), thread);
    if thread == 0u {
        set_peaks(group.x, 0u, best.x);
        set_peaks(group.x, 1u, best.y);
    }
}
