// What the decoders of the formats with lookup grids share. `grid` is where theirs starts in `grids`.

// The bytes of a unit.
struct Entries {
    low: vec4u,
    high: vec4u,
}

fn fours(grid: u32, entries: vec4u) -> vec4u {
    let at = grid + entries;
    return vec4u(grids[at.x], grids[at.y], grids[at.z], grids[at.w]);
}

fn eights(grid: u32, entries: vec4u) -> Entries {
    let sides = vec4u(0u, 1u, 0u, 1u);
    return Entries(fours(grid, 2u * entries.xxyy + sides), fours(grid, 2u * entries.zzww + sides));
}

// Of eight signs seven are stored, and the last makes the number of minuses even.
fn all_signs(sevens: vec4u) -> u32 {
    let bytes = (sevens | ((countOneBits(sevens) & vec4u(1u)) << vec4u(7u))) << vec4u(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

// No entry is zero, so negating four bytes at once carries nothing from one to the next. 128 is added to each.
fn negated(bytes: vec4u, signs: u32) -> vec4u {
    let ones = flags_in_order(signs);
    return ((bytes ^ (ones * 0xffu)) + ones) ^ vec4u(0x80808080u);
}

fn with_signs(entries: Entries, signs: u32, scale: vec2f) -> Unit {
    return centred(negated(entries.low, signs), negated(entries.high, signs >> 16u), 8u, scale, 128.0);
}
