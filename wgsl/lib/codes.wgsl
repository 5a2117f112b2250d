// What the decoders of quantized formats share.

fn bytes4(word: u32) -> vec4f {
    return vec4f((vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xffu));
}

fn bytes16(words: vec4u) -> mat4x4f {
    return mat4x4f(bytes4(words.x), bytes4(words.y), bytes4(words.z), bytes4(words.w));
}

// Codes 0 to 15 of a unit are in the low nibbles, 16 to 31 in the high ones.
fn nibbles(words: vec4u, half: u32) -> vec4u {
    return (words >> vec4u(4u * half)) & vec4u(0x0f0f0f0fu);
}

fn side_word(row: u32, index: u32) -> u32 {
    return side[row * SIDE_WORDS + index];
}

// `index` counts pairs of bytes from the start of the row.
fn side_pair(row: u32, index: u32) -> u32 {
    return (side_word(row, index / 2u) >> (16u * (index % 2u))) & 0xffffu;
}

fn side_f16(row: u32, index: u32) -> f32 {
    return unpack2x16float(side_pair(row, index)).x;
}
