// For kernels in which each thread takes two neighbouring columns of one head of one token:
// as much as one word of an f16 cache holds.

struct Pair {
    batch: u32,
    head: u32,
    token: u32,
    col: u32,
}

fn locate_pair(group: vec3u, thread: u32) -> Pair {
    let index = group.x * THREADS + thread;
    let pairs = (WIDTH + 1u) / 2u;
    return Pair(group.z, index / pairs, group.y, index % pairs * 2u);
}
