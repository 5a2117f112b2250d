// Running totals, a workgroup for each part of each row. Each thread totals a stretch of the part, then goes
// over it again, starting from the totals of the stretches before it. `carried` is the running total at the
// end of each part; TOTALS_ONLY is the pass that finds what each part adds to that.

var<workgroup> totals: array<T, THREADS>;

fn run(group: vec3u, thread: u32) {
    let row = group.x;
    let part = group.y;
    let stretches = THREADS * p.grid.y;
    let length = (p.width + stretches - 1u) / stretches;
    let first = (part * THREADS + thread) * length;
    let end = min(first + length, p.width);
    var total = identity();
    for (var col = first; col < end; col++) {
        total = combine(total, x(row, col));
    }
    totals[thread] = total;
    workgroupBarrier();
    total = identity();
    if TOTALS_ONLY {
        if thread == 0u {
            for (var other = 0u; other < THREADS; other++) {
                total = combine(total, totals[other]);
            }
            set_y(row, part, total);
        }
        return;
    }
    if part > 0u {
        total = carried(row, part - 1u);
    }
    for (var other = 0u; other < thread && first < end; other++) {
        total = combine(total, totals[other]);
    }
    for (var col = first; col < end; col++) {
        total = combine(total, x(row, col));
        set_y(row, col, total);
    }
}
