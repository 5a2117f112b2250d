//! Sampling by sorting. It draws the same random numbers as `wgsl/sample.wgsl`, so a seed gives the
//! same tokens on every backend, up to rounding.

use crate::graph::{NO_TOKEN, Sampling};

pub fn sample(logits: &[f32], Sampling { temperature, top_k, top_p, min_p, seed }: Sampling, position: u32) -> i32 {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return NO_TOKEN;
    }
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let best = order[0];
    if temperature == 0.0 {
        return best as i32;
    }
    let weight = |token: usize| f64::from((logits[token] - logits[best]) / temperature).exp();
    // A cut keeps all that tie with the last token inside it.
    let cut_after = |order: &mut Vec<usize>, last: usize| order.retain(|&token| logits[token] >= logits[last]);
    if let Some(&last) = (top_k as usize).checked_sub(1).and_then(|index| order.get(index)) {
        cut_after(&mut order, last);
    }
    let mut missing = f64::from(top_p) * order.iter().map(|&token| weight(token)).sum::<f64>();
    let reaches_top_p = |&&token: &&usize| {
        missing -= weight(token);
        missing <= 0.0
    };
    if let Some(&last) = order.iter().find(reaches_top_p) {
        cut_after(&mut order, last);
    }
    order.retain(|&token| weight(token) >= f64::from(min_p));

    let stream = scramble(scramble(seed).wrapping_add(position));
    let speed = |token: usize| {
        let bits = scramble(stream.wrapping_add((token as u32).wrapping_mul(0x9e37_79b9)));
        weight(token) / -(-(f64::from(bits) + 0.5) / 2f64.powi(32)).ln_1p()
    };
    order.into_iter().max_by(|&a, &b| speed(a).total_cmp(&speed(b))).unwrap_or(best) as i32
}

/// MurmurHash3's finalizer.
fn scramble(seed: u32) -> u32 {
    let a = (seed ^ (seed >> 16)).wrapping_mul(0x85eb_ca6b);
    let b = (a ^ (a >> 13)).wrapping_mul(0xc2b2_ae35);
    b ^ (b >> 16)
}
