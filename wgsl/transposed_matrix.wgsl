// As transposed.wgsl, on lib/matrix_sums.wgsl. A tile's outputs are columns of the weight.

var<private> split: u32;

fn unit_at(tile: Tile, step: u32, thread: u32) -> Unit {
    return unit_within(tile.matrix, 64u * step + thread / 2u, tile.corner.y / 32u + thread % 2u);
}

fn is_padding(tile: Tile, step: u32, thread: u32) -> bool {
    return !holds_any(tile.matrix, 64u * step + thread / 2u, 1u);
}

fn right(col: u32, depth: u32) -> Right {
    return coopLoadT<Right>(&tile_w[depth * STRIDE + col / 4u], STRIDE);
}

fn store(tile: Tile, vector: u32, col: u32, sums: vec4f) {
    store_columns(split, vector, col, sums);
}

fn run(group: vec3u, thread: u32) {
    let expert = group.z / p.splits;
    let matrix = matrix_of(expert);
    split = group.z % p.splits;
    // naga cannot tell that an early return would be uniform.
    if group.x * VECTORS < vector_count(expert) {
        let steps = steps_of(matrix, group.z % p.splits, 64u);
        multiply(Tile(matrix, expert, group.xy * vec2u(VECTORS, ROWS), steps), thread);
    }
}
