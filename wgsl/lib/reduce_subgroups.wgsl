// The functions of reduce.wgsl on subgroups. They assume neither a subgroup size nor which threads
// share a subgroup: each subgroup's first lane publishes its result, then each gathers them all.

var<workgroup> reduced: array<Reduced, THREADS>;

// Publishes, and returns this thread's lane and the size of its subgroup.
fn publish(result: Reduced, neutral: Reduced, thread: u32) -> vec2u {
    let lane = subgroupExclusiveAdd(1u);
    reduced[thread] = select(neutral, result, lane == 0u);
    workgroupBarrier();
    return vec2u(lane, subgroupAdd(1u));
}

fn sum_across(value: Reduced, thread: u32) -> Reduced {
    if ONE_SUBGROUP {
        return subgroupAdd(value);
    }
    let lanes = publish(subgroupAdd(value), Reduced(), thread);
    var sum = Reduced();
    for (var i = lanes.x; i < THREADS; i += lanes.y) {
        sum += reduced[i];
    }
    workgroupBarrier();
    return subgroupAdd(sum);
}

fn max_across(value: Reduced, thread: u32) -> Reduced {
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
