// ONNX's 4-bit blocks. Side plane: a scale for each block, then a nibble of zero point for each.

// The scale and offset of the block that holds a column.
fn factors(row: u32, col: u32) -> vec2f {
    let block = min(col / BLOCK, BLOCKS - 1u);
    var scale: f32;
    if HALF_SCALES {
        scale = side_f16(row, block);
    } else {
        scale = bitcast<f32>(side_word(row, block));
    }
    var zero = 8u;
    if ZERO_POINTS {
        let nibble = BLOCKS * select(8u, 4u, HALF_SCALES) + block;
        zero = (side_word(row, nibble / 8u) >> (4u * (nibble % 8u))) & 15u;
    }
    return vec2f(scale, -scale * f32(zero));
}

fn unit(row: u32, index: u32) -> Unit {
    let words = codes[row * UNITS + index];
    let low = factors(row, index * 32u);
    var high = low;
    if BLOCK == 16u {
        high = factors(row, index * 32u + 16u);
    }
    return Unit(bytes16(nibbles(words, 0u)), bytes16(nibbles(words, 1u)), vec2f(low.x, high.x), vec2f(low.y, high.y));
}
