// Elementwise. `apply` is printed from the op's expression.

fn run(group: vec3u, thread: u32) {
    let index = group.x * THREADS + thread;
    if index < p.count {
        apply(index);
    }
}
