// Side plane: two words of upper bits for each unit, then two signed bytes of scale for each,
// then an f16 factor for each eight.

fn codes16(words: vec4u, row: u32, index: u32, half: u32) -> mat4x4f {
    let bits = (vec4u(side_word(row, 2u * index + half)) >> vec4u(0u, 2u, 4u, 6u)) & vec4u(0x03030303u);
    return bytes16(nibbles(words, half) | (bits << vec4u(4u)));
}

fn unit(row: u32, index: u32) -> Unit {
    let words = codes[row * UNITS + index];
    let scales = bytes4(side_pair(row, 4u * UNITS + index) ^ 0x8080u).xy - 128.0;
    let scale = side_f16(row, 5u * UNITS + index / 8u) * scales;
    return Unit(codes16(words, row, index, 0u), codes16(words, row, index, 1u), scale, -32.0 * scale);
}
