// Integers in the order of the floats. Even NaNs have a place, so every choice is made.
fn ordered(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}
