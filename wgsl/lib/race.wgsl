// A draw as an exponential race, which is the Gumbel-max trick: each token arrives after an exponential time divided
// by its weight, so the first of any set of tokens is a fair draw among them.

// The row of logits that this workgroup draws from.
var<private> row: u32;

// Of a token whose logit is `gap` below that of one with a weight of 1.
fn weight_of(gap: f32) -> f32 {
    return exp(-min(gap, 80.0 * settings(0u)) / settings(0u));
}

fn scramble(seed: u32) -> u32 {
    let a = (seed ^ (seed >> 16u)) * 0x85ebca6bu;
    let b = (a ^ (a >> 13u)) * 0xc2b2ae35u;
    return b ^ (b >> 16u);
}

fn time_of(token: u32) -> f32 {
    let seed = u32(settings(4u)) | (u32(settings(5u)) << 16u);
    let bits = scramble(scramble(scramble(seed) + p.position + row) + token * 0x9e3779b9u);
    let u = min((f32(bits) + 0.5) * 0x1p-32f, 0.9999999);
    // The short times decide the race, and there `log` is not accurate enough.
    return select(-log(1.0 - u), u * (1.0 + u * (0.5 + u / 3.0)), u < 0.02);
}
