// One round of a merge sort. `order` lists each row in sorted runs of `p.run`. Each thread finds its
// element's place in the merged run by a binary search of the neighbouring one.

fn run(group: vec3u, thread: u32) {
    let index = group.x * THREADS + thread;
    if index >= p.count {
        return;
    }
    let row = index / p.width;
    let col = index % p.width;
    let own = x(row, u32(order(row, col)));
    let is_second = col / p.run % 2u == 1u;
    let first = min(((col / p.run) ^ 1u) * p.run, p.width);
    var low = first;
    var high = min(first + p.run, p.width);
    while low < high {
        let middle = (low + high) / 2u;
        let other = x(row, u32(order(row, middle)));
        // Among equals, the first run stays first.
        if select(precedes(other, own) != 0, precedes(own, other) == 0, is_second) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    set_y(row, col - select(0u, p.run, is_second) + low - first, order(row, col));
}
