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

// What f16 cannot hold is stored as NaN, so that it ends in an error and not in a wrong token.
// Packing it would give an indeterminate word.
fn pack_f16(pair: vec2f) -> u32 {
    let fits = (bitcast<vec2u>(pair) & vec2u(0x7fffffffu)) <= vec2u(bitcast<u32>(65504.0f));
    return select(0x7e007e00u, pack2x16float(pair), all(fits));
}
