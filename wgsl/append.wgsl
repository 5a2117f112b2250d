// Copies one head of one token into a cache. `y` starts at the first position to write.

fn run(group: vec3u, thread: u32) {
    for (var col = 2u * thread; col < WIDTH; col += 2u * THREADS) {
        let both = vec2f(x(group.z, group.x, group.y, col), x(group.z, group.x, group.y, col + 1u));
        set_y2(group.z, group.x, group.y, col, both);
    }
    flush_y(group.z, group.x, group.y, thread);
}
