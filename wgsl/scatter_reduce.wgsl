// Reduces each update into its element of `y`, which is dense. Every thread reads all the indices of a span
// and applies those that it owns, in order: that needs no atomics, serves every type, and gives
// the same sum in every run.

fn run(group: vec3u, thread: u32) {
    let end = min((p.span + 1u) * p.length, p.updates);
    for (var update = p.span * p.length; update < end; update++) {
        let element = u32(indices(update));
        if element % THREADS == thread && element < p.elements {
            y[element] = combine(y[element], updates(update));
        }
    }
}
