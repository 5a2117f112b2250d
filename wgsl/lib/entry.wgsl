// Every kernel starts here. The host folds the grid into rows of `p.fold` workgroups, so that no
// axis passes WebGPU's limit; this unfolds it.

// Stands in for minus infinity, which WGSL may assume away.
const LOWEST = -1e30f;

@compute @workgroup_size(THREADS)
fn entry(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let flat = id.y * p.fold + id.x;
    let outer = flat / p.grid.x;
    let group = vec3u(flat % p.grid.x, outer % p.grid.y, outer / p.grid.y);
    if group.z < p.grid.z {
        run(group, thread);
    }
}
