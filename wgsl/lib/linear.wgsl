// What the kernels of linear attention share. `head` is a head of the state; GROUP heads of the result
// read each. The host gives `log_decay` and `rate`, which are 0 and 1 where the op has no such input.

// Tokens in a chunk.
const CHUNK = 16u;

// Where `linear_prepare` leaves what, in the row of a token.
const AT_MIX = 0u;
const AT_FADED = CHUNK;
const AT_REMAINING = AT_FADED + DECAYS;
const AT_SCORES = AT_REMAINING + DECAYS;

fn key(batch: u32, head: u32, token: u32, i: u32) -> f32 {
    return k(batch, head / HEADS_PER_KEY, token, i);
}

fn query(batch: u32, output: u32, token: u32, i: u32) -> f32 {
    return SCALE * q(batch, output / OUTPUTS_PER_QUERY, token, i);
}
