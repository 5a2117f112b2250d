// Side plane: an f16 scale for each unit.

fn unit(row: u32, index: u32) -> Unit {
    let words = codes[row * UNITS + index];
    let scale = vec2f(side_f16(row, index));
    return Unit(bytes16(nibbles(words, 0u)), bytes16(nibbles(words, 1u)), scale, -8.0 * scale);
}
