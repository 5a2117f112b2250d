// The functions of reduce.wgsl on subgroups. They assume neither a subgroup size nor which threads
// share a subgroup: each subgroup's first lane publishes its result, then each gathers them all.

var<workgroup> reduced: array<vec4f, THREADS>;

// Publishes, and returns this thread's lane and the size of its subgroup.
fn publish(result: vec4f, neutral: vec4f, thread: u32) -> vec2u {
    let lane = subgroupExclusiveAdd(1u);
    reduced[thread] = select(neutral, result, lane == 0u);
    workgroupBarrier();
    return vec2u(lane, subgroupAdd(1u));
}

fn sum_across(value: vec4f, thread: u32) -> vec4f {
    if ONE_SUBGROUP {
        return subgroupAdd(value);
    }
    let lanes = publish(subgroupAdd(value), vec4f(), thread);
    var sum = vec4f();
    for (var i = lanes.x; i < THREADS; i += lanes.y) {
        sum += reduced[i];
    }
    workgroupBarrier();
    return subgroupAdd(sum);
}

fn max_across(value: vec4f, thread: u32) -> vec4f {
    if ONE_SUBGROUP {
        return subgroupMax(value);
    }
    var largest = subgroupMax(value);
    let lanes = publish(largest, largest, thread);
    for (var i = lanes.x; i < THREADS; i += lanes.y) {
        largest = max(largest, reduced[i]);
    }
    workgroupBarrier();
    return subgroupMax(largest);
}
