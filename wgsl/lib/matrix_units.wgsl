// For kernels on cooperative matrices of SIDE by SIDE, which multiply halves and sum in f32.
//
// Work is shared among TEAMS subgroups: as many as a workgroup surely has. If it has more, those do the
// same work again, since these ops must not stand in a branch.

var<private> team_id: u32;

// Of a tile of 32 columns. The padding spreads its rows over the banks.
const STRIDE = 40u;

@compute @workgroup_size(THREADS)
fn entry(
    @builtin(workgroup_id) id: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    team_id = subgroup % TEAMS;
    enter(id, thread);
}
