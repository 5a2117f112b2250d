// A formula at each position. `apply` is printed from it.

fn run(group: vec3u, thread: u32) {
    let index = group.x * THREADS + thread;
    if index < p.count {
        apply(index);
    }
}
