// Which keys a query sees, and with what score. The host gives `row_bounds`, `mask` and `slopes`.

// The score of a key that is not seen: so far below LOWEST that its weight is zero.
const HIDDEN = 2.0 * LOWEST;

fn position_of(batch: u32, query: u32) -> i32 {
    let row = row_bounds(batch);
    let unpadded = i32(query) + clamp(row.x, -i32(UNBOUNDED), i32(UNBOUNDED));
    return select(unpadded, min(unpadded, row.y - 1), PADDED_ROWS);
}

// The first key, and the end. Neither falls as the query rises.
fn visible(batch: u32, query: u32) -> vec2u {
    let position = position_of(batch, query);
    let before = select(p.before, u32(position) % (p.before + 1u), CHUNKED);
    let reach = position + vec2i(-i32(before), i32(p.after) + 1);
    return vec2u(clamp(reach, vec2i(), vec2i(clamp(row_bounds(batch).y, 0, i32(p.keys)))));
}

fn adjust(scaled: f32, batch: u32, head: u32, query: u32, key: u32) -> f32 {
    var score = scaled;
    if SOFTCAP != 0.0 {
        score = SOFTCAP * float_tanh(score * PER_SOFTCAP);
    }
    if SLOPED {
        score -= slopes(head) * f32(abs(i32(key) - position_of(batch, query)));
    }
    if MASKED {
        // A finite mask hides nothing: where all keys have the lowest float, they weigh the same.
        let bias = mask(batch, head, query, key);
        score = select(float_max(score + bias, LOWEST), HIDDEN, bitcast<u32>(bias) == (INFINITY_BITS | SIGN_BIT));
    }
    return score;
}
