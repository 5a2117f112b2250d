// Sums and maxima over a workgroup, as a tree in workgroup memory. All threads must call these,
// and all get the result. THREADS is a power of two.

var<workgroup> reduced: array<vec4f, THREADS>;

fn across(value: vec4f, thread: u32, largest: bool) -> vec4f {
    reduced[thread] = value;
    workgroupBarrier();
    for (var half = THREADS / 2u; half > 0u; half /= 2u) {
        if thread < half {
            let own = reduced[thread];
            let other = reduced[thread + half];
            reduced[thread] = select(own + other, max(own, other), largest);
        }
        workgroupBarrier();
    }
    let result = reduced[0];
    workgroupBarrier();
    return result;
}

fn sum_across(value: vec4f, thread: u32) -> vec4f {
    return across(value, thread, false);
}

fn max_across(value: vec4f, thread: u32) -> vec4f {
    return across(value, thread, true);
}
