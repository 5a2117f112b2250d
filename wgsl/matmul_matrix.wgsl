// Matrix times matrix on matrix units, on lib/matrix_sums.wgsl. A tile's outputs are rows of the weight.

fn unit_at(tile: Tile, step: u32, thread: u32) -> Unit {
    return unit(tile.matrix.start + tile.corner.y + thread / 2u, (2u * step + thread % 2u) / PARTS);
}

fn is_padding(tile: Tile, step: u32, thread: u32) -> bool {
    return UNITS * PARTS % 2u == 1u && 2u * step + thread % 2u >= UNITS;
}

fn right(row: u32, depth: u32) -> Right {
    return coopLoad<Right>(&tile_w[row * STRIDE + depth / 4u], STRIDE);
}

fn store(tile: Tile, vector: u32, row: u32, sums: vec4f) {
    store4(tile.matrix, vector, row, sums);
}

fn run(group: vec3u, thread: u32) {
    let matrix = matrix_of(group.z);
    // naga cannot tell that an early return would be uniform.
    if group.x * VECTORS < vector_count(group.z) && holds_any(matrix, group.y * ROWS, ROWS) {
        multiply(Tile(matrix, group.z, group.xy * vec2u(VECTORS, ROWS), vec2u(0u, STEPS)), thread);
    }
}
