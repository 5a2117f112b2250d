// Side plane: a word of fifth bits for each unit, then an f16 scale for each.

fn codes16(words: vec4u, fifth: u32, half: u32) -> mat4x4f {
    let bits = (vec4u(fifth >> (4u * half)) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(0x01010101u);
    return bytes16(nibbles(words, half) | (bits << vec4u(4u)));
}

fn unit(row: u32, index: u32) -> Unit {
    let words = codes[row * UNITS + index];
    let fifth = side_word(row, index);
    let scale = vec2f(side_f16(row, 2u * UNITS + index));
    return Unit(codes16(words, fifth, 0u), codes16(words, fifth, 1u), scale, -16.0 * scale);
}
