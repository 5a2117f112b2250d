// For kernels on cooperative matrices of SIDE by SIDE, which multiply halves and sum in f32.
//
// Work is shared among TEAMS subgroups: as many as a workgroup surely has. If it has more, those only fetch. naga
// allows these ops in a branch only through a call.

var<private> team_id: u32;

@compute @workgroup_size(THREADS)
fn entry(
    @builtin(workgroup_id) id: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    team_id = subgroup;
    enter(id, thread);
}
