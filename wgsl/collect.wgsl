// Stores what one trip of a loop gives, in that trip's row.

fn run(group: vec3u, thread: u32) {
    let index = group.x * THREADS + thread;
    if index < p.count {
        set_y(u32(trip()), index, x(index));
    }
}
