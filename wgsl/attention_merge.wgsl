// Joins the splits of attention_vector.wgsl. Each has left its weighted sum of values, then its
// largest score, then its sum of weights.

fn run(group: vec3u, thread: u32) {
    let col = group.x * THREADS + thread;
    if col >= V_WIDTH {
        return;
    }
    var peak = LOWEST;
    for (var split = 0u; split < p.splits; split++) {
        peak = max(peak, partial(group.z, group.y, split, V_WIDTH));
    }
    var sum = 0.0;
    var mass = 0.0;
    for (var split = 0u; split < p.splits; split++) {
        let fade = exp(partial(group.z, group.y, split, V_WIDTH) - peak);
        sum += fade * partial(group.z, group.y, split, col);
        mass += fade * partial(group.z, group.y, split, V_WIDTH + 1u);
    }
    finish(group.zyx, col, sum, peak, mass);
}
