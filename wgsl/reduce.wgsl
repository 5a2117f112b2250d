// Reduces `term(output, index)` with `combine`. Each output has LANES threads in each of
// `p.grid.y` workgroups, whose partial results another dispatch joins if there are several.

var<workgroup> partial: array<T, THREADS>;

fn run(group: vec3u, thread: u32) {
    let output = (group.x * THREADS + thread) / LANES;
    let lane = thread % LANES;
    var total = identity();
    if output < p.outputs {
        for (var index = group.y * LANES + lane; index < p.count; index += p.grid.y * LANES) {
            total = combine(total, term(output, index));
        }
    }
    for (var half = LANES / 2u; half > 0u; half /= 2u) {
        partial[thread] = total;
        workgroupBarrier();
        if lane < half {
            total = combine(total, partial[thread + half]);
        }
        workgroupBarrier();
    }
    if output < p.outputs && lane == 0u {
        set_y(output, group.y, finish(total));
    }
}
