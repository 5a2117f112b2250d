// Running totals, a workgroup for each row. Each thread totals a stretch of the row, then goes
// over it again, starting from the totals of the stretches before it.

var<workgroup> totals: array<T, THREADS>;

fn run(group: vec3u, thread: u32) {
    let row = group.x;
    let length = (p.width + THREADS - 1u) / THREADS;
    let first = thread * length;
    let end = min(first + length, p.width);
    var total = identity();
    for (var col = first; col < end; col++) {
        total = combine(total, x(row, col));
    }
    totals[thread] = total;
    workgroupBarrier();
    total = identity();
    for (var other = 0u; other < thread && first < end; other++) {
        total = combine(total, totals[other]);
    }
    for (var col = first; col < end; col++) {
        total = combine(total, x(row, col));
        set_y(row, col, total);
    }
}
