// Greedy non-maximum suppression, in blocks of `p.length` candidates. All start flagged, and each dispatch settles
// one block of each row. First a workgroup for each block from that one on clears those that overlap a box kept in
// the block before. Then, within the block, each that is still flagged when its turn comes clears the later ones.
// `tallies` is `[blocks, rows]`: how many boxes have been kept by the end of each block.

var<workgroup> word: i32;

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

fn overlaps_last_block(row: u32, index: u32) -> bool {
    let own = corners(row, index);
    for (var earlier = (p.block - 1u) * p.length; earlier < p.block * p.length; earlier++) {
        if flags[row * p.width + earlier] != 0 && overlaps(corners(row, earlier), own) {
            return true;
        }
    }
    return false;
}

fn run(group: vec3u, thread: u32) {
    let row = group.y;
    let start = row * p.width;
    let first = (p.block + group.x) * p.length;
    let end = min(first + p.length, p.width);
    let count = min(u32(counts(row)), end);
    if thread == 0u {
        word = 0;
        if p.block > 0u {
            word = tallies[(p.block - 1u) * p.grid.y + row];
        }
    }
    var kept = workgroupUniformLoad(&word);
    for (var index = first + thread; index < end; index += THREADS) {
        if p.block == 0u {
            flags[start + index] = i32(index < count && limit() > 0);
        } else if flags[start + index] != 0 && (kept == limit() || overlaps_last_block(row, index)) {
            flags[start + index] = 0;
        }
    }
    if group.x > 0u {
        return;
    }
    for (var index = first; index < count && kept < limit(); index++) {
        storageBarrier();
        if thread == 0u {
            word = flags[start + index];
        }
        if workgroupUniformLoad(&word) != 0 {
            kept++;
            for (var later = index + 1u + thread; later < count; later += THREADS) {
                if kept == limit() || overlaps(corners(row, index), corners(row, later)) {
                    flags[start + later] = 0;
                }
            }
        }
    }
    if thread == 0u {
        tallies[p.block * p.grid.y + row] = kept;
    }
}
