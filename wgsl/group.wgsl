// Lists the slots that chose an expert, after their number. Their order varies, which changes no result.

var<workgroup> count: atomic<u32>;

fn run(group: vec3u, thread: u32) {
    if thread == 0u {
        atomicStore(&count, 0u);
    }
    workgroupBarrier();
    for (var slot = thread; slot < p.slots; slot += THREADS) {
        if u32(choices(slot)) == group.x {
            set_members(group.x, 1u + atomicAdd(&count, 1u), i32(slot));
        }
    }
    workgroupBarrier();
    if thread == 0u {
        set_members(group.x, 0u, i32(atomicLoad(&count)));
    }
}
