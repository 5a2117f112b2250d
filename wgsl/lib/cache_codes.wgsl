// A quantized cache is written a head at a time: the threads stage its columns, and then each takes a block.

var<workgroup> staged: array<vec2f, WIDTH / 2u>;

fn staged_at(col: u32) -> f32 {
    return select(0.0, staged[min(col, WIDTH - 1u) / 2u][col % 2u], col < WIDTH);
}

// The scale of the block that starts at `first`, and then its codes.
fn quantize(first: u32, bits: u32) -> array<u32, 9> {
    var extreme = 0.0;
    for (var col = first; col < first + 32u; col++) {
        // By their bits, so that a NaN wins and spoils the scale.
        extreme = select(extreme, staged_at(col), magnitude_bits(staged_at(col)) > magnitude_bits(extreme));
    }
    let most = f32((1u << (bits - 1u)) - 1u);
    let scale = select(extreme / -(most + 1.0), abs(extreme) / most, bits == 8u);
    var words: array<u32, 9>;
    words[0] = bitcast<u32>(scale);
    for (var i = 0u; i < 32u; i++) {
        let code = clamp(round(staged_at(first + i) / select(scale, 1.0, scale == 0.0)), -(most + 1.0), most);
        words[1u + i * bits / 32u] |= (u32(i32(code)) & ((1u << bits) - 1u)) << (i * bits % 32u);
    }
    return words;
}
