// Sums and maxima over a workgroup, as a tree in workgroup memory. All threads must call these,
// and all get the result. THREADS is a power of two, and `Reduced` is a float or a vector of them.

var<workgroup> reduced: array<Reduced, THREADS>;

fn across(value: Reduced, thread: u32, largest: bool) -> Reduced {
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

fn sum_across(value: Reduced, thread: u32) -> Reduced {
    return across(value, thread, false);
}

fn max_across(value: Reduced, thread: u32) -> Reduced {
    return across(value, thread, true);
}
