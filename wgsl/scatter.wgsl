// Writes each update over its element of `y`, which is dense.

fn run(group: vec3u, thread: u32) {
    let update = group.x * THREADS + thread;
    if update < p.updates && u32(indices(update)) < p.elements {
        y[indices(update)] = updates(update);
    }
}
