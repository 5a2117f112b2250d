// A matrix product in tiles of SIDE by SIDE, over floats or integers. In each round, each of the 256 threads
// fetches four rows of the left matrix and four columns of the right at one depth; then it accumulates
// 4 by 4 results in registers. A small tile needs only a team of the threads, so its teams share out the depth.
//
// A kernel defines `begin`, which learns the batch and the rows and columns that this thread will
// fetch, then `left`, `right` and `store`.

const QUADS = SIDE / 4u;
const DEEP = THREADS / QUADS;
const TEAM = QUADS * QUADS;
const TEAMS = THREADS / TEAM;

// Indexed by depth * QUADS + quad.
var<workgroup> tile_left: array<vec4<T>, 256>;
var<workgroup> tile_right: array<vec4<T>, 256>;

// The depth and the quad that a thread fetches, so that its neighbours read neighbouring words.
fn share(thread: u32, along_depth: bool) -> vec2u {
    return select(vec2u(thread / QUADS, thread % QUADS), vec2u(thread % DEEP, thread / DEEP), along_depth);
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

// The first team gets the sums of all.
fn joined(sums: vec4<T>, thread: u32) -> vec4<T> {
    tile_left[thread] = sums;
    workgroupBarrier();
    var total = sums;
    for (var team = 1u; team < TEAMS && thread < TEAM; team++) {
        total += tile_left[team * TEAM + thread];
    }
    workgroupBarrier();
    return total;
}

fn run(group: vec3u, thread: u32) {
    let of_left = share(thread, LEFT_ALONG_DEPTH);
    let of_right = share(thread, RIGHT_ALONG_DEPTH);
    begin(group.z, four(group.y * SIDE + of_left.y * 4u, p.rows), four(group.x * SIDE + of_right.y * 4u, p.cols));
    var sums: array<vec4<T>, 4>;
    for (var first = 0u; first < p.depth; first += DEEP) {
        var a = vec4<T>();
        var b = vec4<T>();
        if first + of_left.x < p.depth {
            a = left(first + of_left.x);
        }
        if first + of_right.x < p.depth {
            b = right(first + of_right.x);
        }
        tile_left[of_left.x * QUADS + of_left.y] = a;
        tile_right[of_right.x * QUADS + of_right.y] = b;
        workgroupBarrier();
        for (var depth = 0u; depth < DEEP; depth += TEAMS) {
            let at = (depth + thread / TEAM) * QUADS;
            a = tile_left[at + thread % TEAM / QUADS];
            b = tile_right[at + thread % QUADS];
            sums[0] += a.x * b;
            sums[1] += a.y * b;
            sums[2] += a.z * b;
            sums[3] += a.w * b;
        }
        workgroupBarrier();
    }
    if TEAMS > 1u {
        sums = array(joined(sums[0], thread), joined(sums[1], thread), joined(sums[2], thread), joined(sums[3], thread));
    }
    if thread < TEAM {
        let row = group.y * SIDE + thread / QUADS * 4u;
        let col = group.x * SIDE + thread % QUADS * 4u;
        store_row(row, col, sums[0]);
        store_row(row + 1u, col, sums[1]);
        store_row(row + 2u, col, sums[2]);
        store_row(row + 3u, col, sums[3]);
    }
}
