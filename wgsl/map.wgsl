// A formula at each position, or at four in a row. `apply` is printed from it.

fn run(group: vec3u, thread: u32) {
    let index = (group.x * THREADS + thread) * ELEMENTS;
    if index < p.count {
        apply(index);
    }
}
