// Takes the place of entry.wgsl in a kernel that serves several sequences. Each has parameters and a grid of its own.
// A layer of the launch has one z of all those grids, side by side, so that the rounds of attention stay in order.

fn enter(id: vec3u, thread: u32) {
    let flat = slots[0].first_group + id.y * slots[0].fold + id.x;
    if flat < slots[0].end_group {
        var slot = 0u;
        var own = flat % slots[0].layer;
        while slot + 1u < SLOTS && own >= slots[slot].grid.x * slots[slot].grid.y {
            own -= slots[slot].grid.x * slots[slot].grid.y;
            slot++;
        }
        let grid = slots[slot].grid;
        let z = flat / slots[0].layer;
        if z < grid.z {
            run(slot, vec3u(own % grid.x, own / grid.x, z), thread);
        }
    }
}
