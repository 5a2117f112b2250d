// Every kernel starts here. The host launches a run of the grid's workgroups, folded into rows of `p.fold`
// so that no axis passes WebGPU's limit; this unfolds it.

fn enter(id: vec3u, thread: u32) {
    let flat = p.first_group + id.y * p.fold + id.x;
    let outer = flat / p.grid.x;
    if flat < p.end_group {
        run(vec3u(flat % p.grid.x, outer % p.grid.y, outer / p.grid.y), thread);
    }
}
