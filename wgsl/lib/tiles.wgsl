// A matrix product in tiles of 64 by 64, 16 deep, over floats or integers. At each depth, each of
// the 256 threads fetches four rows of the left matrix and four columns of the right; then it
// accumulates 4 by 4 results in registers.
//
// A kernel defines `begin`, which learns the batch and the rows and columns that this thread will
// fetch, then `left`, `right` and `store`.

// Indexed by depth * 16 + quad.
var<workgroup> tile_left: array<vec4<T>, 256>;
var<workgroup> tile_right: array<vec4<T>, 256>;

// The depth and the quad that a thread fetches, so that its neighbours read neighbouring words.
fn share(thread: u32, along_depth: bool) -> vec2u {
    let parts = vec2u(thread / 16u, thread % 16u);
    return select(parts, parts.yx, along_depth);
}

// Those past the end repeat the last, and are dropped later.
fn four(first: u32, end: u32) -> vec4u {
    return min(first + vec4u(0u, 1u, 2u, 3u), vec4u(end - 1u));
}

fn store_row(row: u32, col: u32, sums: vec4<T>) {
    for (var i = 0u; i < 4u && row < p.rows && col + i < p.cols; i++) {
        store(row, col + i, sums[i]);
    }
}

fn run(group: vec3u, thread: u32) {
    let of_left = share(thread, LEFT_ALONG_DEPTH);
    let of_right = share(thread, RIGHT_ALONG_DEPTH);
    begin(group.z, four(group.y * 64u + of_left.y * 4u, p.rows), four(group.x * 64u + of_right.y * 4u, p.cols));
    var sums: array<vec4<T>, 4>;
    for (var first = 0u; first < p.depth; first += 16u) {
        var a = vec4<T>();
        var b = vec4<T>();
        if first + of_left.x < p.depth {
            a = left(first + of_left.x);
        }
        if first + of_right.x < p.depth {
            b = right(first + of_right.x);
        }
        tile_left[of_left.x * 16u + of_left.y] = a;
        tile_right[of_right.x * 16u + of_right.y] = b;
        workgroupBarrier();
        for (var at = 0u; at < 256u; at += 16u) {
            a = tile_left[at + thread / 16u];
            b = tile_right[at + thread % 16u];
            sums[0] += a.x * b;
            sums[1] += a.y * b;
            sums[2] += a.z * b;
            sums[3] += a.w * b;
        }
        workgroupBarrier();
    }
    let row = group.y * 64u + thread / 16u * 4u;
    let col = group.x * 64u + thread % 16u * 4u;
    store_row(row, col, sums[0]);
    store_row(row + 1u, col, sums[1]);
    store_row(row + 2u, col, sums[2]);
    store_row(row + 3u, col, sums[3]);
}
