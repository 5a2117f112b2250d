// Greedy non-maximum suppression, a workgroup for each row. All candidates start flagged; each
// that is still flagged when its turn comes clears the later ones that overlap it too much.

var<workgroup> is_kept: i32;

fn corners(row: u32, index: u32) -> vec4f {
    return vec4f(boxes(row, index, 0u), boxes(row, index, 1u), boxes(row, index, 2u), boxes(row, index, 3u));
}

fn area(box: vec4f) -> f32 {
    let sides = max(box.zw - box.xy, vec2f());
    return sides.x * sides.y;
}

fn overlaps(a: vec4f, b: vec4f) -> bool {
    let common_area = area(vec4f(max(a.xy, b.xy), min(a.zw, b.zw)));
    return common_area > 0.0 && common_area / (area(a) + area(b) - common_area) > threshold();
}

fn run(group: vec3u, thread: u32) {
    let row = group.x;
    let first = row * p.width;
    let count = min(u32(counts(row)), p.width);
    for (var index = thread; index < p.width; index += THREADS) {
        flags[first + index] = i32(index < count && limit() > 0);
    }
    var kept = 0;
    for (var index = 0u; index < count && kept < limit(); index++) {
        storageBarrier();
        if thread == 0u {
            is_kept = flags[first + index];
        }
        if workgroupUniformLoad(&is_kept) != 0 {
            kept++;
            for (var later = index + 1u + thread; later < count; later += THREADS) {
                if kept == limit() || overlaps(corners(row, index), corners(row, later)) {
                    flags[first + later] = 0;
                }
            }
        }
    }
}
