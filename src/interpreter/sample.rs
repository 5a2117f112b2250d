//! Sampling on the host. It draws the same random numbers as `wgsl/sample.wgsl`, so a seed gives the
//! same tokens on every backend, up to rounding.

use lanecast_ir::{NO_TOKEN, Penalties, Sampling};

use super::Array;

/// Tokens less likely than this, relative to the likeliest, are never drawn.
const NEGLIGIBLE: f32 = 1e-11;

struct Candidate {
    token: u32,
    logit: f32,
    weight: f32,
}

/// What `Op::Sample` needs for penalties.
pub struct History<'a> {
    /// All up to the step's last.
    pub tokens: &'a [u32],
    pub bias: &'a [f32],
    pub allowed: &'a [u32],
}

/// `Op::Sample`. `history` has the `past` tokens before the step's, and gets those too.
pub fn rows(args: &[Array], position: usize, past: usize, history: &mut Vec<u32>) -> Option<Vec<i32>> {
    let [logits, settings, others @ ..] = args else { return None };
    let words = |array: &Array| Vec::from_iter(array.scalars().map(|word| word.int() as u32));
    let width = *logits.shape().last()?;
    let [logits, settings] = [logits.floats()?.as_slice()?, settings.floats()?.as_slice()?];
    let [tokens, bias, allowed] = others else { return draw_rows(logits, width, settings, position, None) };
    history.resize(past, 0);
    history.extend(words(tokens));
    let history = History { tokens: history, bias: bias.floats()?.as_slice()?, allowed: &words(allowed) };
    draw_rows(logits, width, settings, position, Some(history))
}

/// A token for each row of `width` logits. The last is the one at `position`.
pub fn draw_rows(
    logits: &[f32],
    width: usize,
    settings: &[f32],
    position: usize,
    history: Option<History>,
) -> Option<Vec<i32>> {
    let (sampling, penalties) = settings.split_at(Sampling::LENGTH);
    let rows = logits.chunks(width);
    let first = position + 1 - rows.len();
    let drawn = rows.zip(first..).map(|(row, position)| {
        if !row.iter().all(|logit| logit.is_finite()) {
            return Some(NO_TOKEN);
        }
        let mut scores = row.to_vec();
        if let Some(History { tokens, bias, allowed }) = history {
            let penalties = Penalties::decode(penalties);
            if penalties.is_biased {
                scores.iter_mut().zip(bias).for_each(|(score, bias)| *score += bias);
            }
            penalize(&mut scores, penalties, tokens.get(..position)?);
            if penalties.is_masked {
                rule_out(&mut scores, allowed);
            }
        }
        Some(draw(&scores, Sampling::decode(sampling), position as u32).cast_signed())
    });
    drawn.collect()
}

/// Applies the three penalties to the scores of the token after `sequence`.
pub fn penalize(scores: &mut [f32], penalties: Penalties, sequence: &[u32]) {
    let Penalties { repetition, window, presence, frequency, reply, .. } = penalties;
    // A prompt may have tokens that the model can read but not write.
    let mut for_each_distinct = |tokens: &[u32], change: &dyn Fn(f32, f32) -> f32| {
        let mut counts = vec![0u32; scores.len()];
        let known = || tokens.iter().map(|&token| token as usize).filter(|&token| token < scores.len());
        known().for_each(|token| counts[token] += 1);
        for token in known().collect::<Vec<_>>() {
            if counts[token] > 0 {
                scores[token] = change(scores[token], std::mem::take(&mut counts[token]) as f32);
            }
        }
    };
    if repetition != 1.0 {
        let recent = &sequence[sequence.len().saturating_sub(window)..];
        for_each_distinct(recent, &|score, _| if score < 0.0 { score * repetition } else { score / repetition });
    }
    if presence != 0.0 || frequency != 0.0 {
        for_each_distinct(&sequence[reply.min(sequence.len())..], &|score, count| {
            score - (presence + frequency * count)
        });
    }
}

/// `allowed` has a bit for each token. If it is empty, all are.
pub fn rule_out(scores: &mut [f32], allowed: &[u32]) {
    for (scores, bits) in scores.chunks_mut(u32::BITS as usize).zip(allowed) {
        for (bit, score) in scores.iter_mut().enumerate() {
            *score = if bits >> bit & 1 == 1 { *score } else { f32::NEG_INFINITY };
        }
    }
}

/// A logit of minus infinity rules its token out.
pub fn draw(logits: &[f32], Sampling { temperature, top_k, top_p, min_p, seed }: Sampling, position: u32) -> u32 {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let best = logits.iter().position(|&logit| logit == top).unwrap_or(0) as u32;
    if temperature == 0.0 {
        return best;
    }
    // A cut keeps all that tie with the last token inside it.
    let mut floor = top + temperature * NEGLIGIBLE.ln();
    if (1..logits.len()).contains(&(top_k as usize)) {
        floor = floor.max(*logits.to_vec().select_nth_unstable_by(top_k as usize - 1, |a, b| b.total_cmp(a)).1);
    }
    let candidate = |(token, &logit)| Candidate { token, logit, weight: f32::exp((logit - top) / temperature) };
    let mut candidates: Vec<_> = (0..).zip(logits).filter(|&(_, &logit)| logit >= floor).map(candidate).collect();
    let nucleus = f64::from(top_p) * total_weight(&candidates);
    candidates.retain(|candidate| candidate.weight >= min_p);

    // Top-p keeps a token if those above it leave room. If it drops a winner, those race again, with the same times.
    let stream = scramble(scramble(seed).wrapping_add(position));
    while let Some(&Candidate { token, logit, .. }) = race(&candidates, stream) {
        candidates.retain(|candidate| candidate.logit > logit);
        if top_p == 1.0 || total_weight(&candidates) < nucleus {
            return token;
        }
    }
    best
}

fn total_weight(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.weight)).sum()
}

/// Each runs for a random time, exponentially distributed, and so wins in proportion to its weight.
fn race(candidates: &[Candidate], stream: u32) -> Option<&Candidate> {
    let mut winner = None;
    let mut fastest = 0.0;
    for candidate in candidates {
        let bits = scramble(stream.wrapping_add(candidate.token.wrapping_mul(0x9e37_79b9)));
        let weight = f64::from(candidate.weight);
        let uniform = (f64::from(bits) + 0.5) / 2f64.powi(32);
        // The time is at least `uniform`, which spares nearly all of the logarithms.
        if weight > fastest * uniform {
            let speed = weight / -(-uniform).ln_1p();
            if speed > fastest {
                winner = Some(candidate);
                fastest = speed;
            }
        }
    }
    winner
}

/// MurmurHash3's finalizer.
fn scramble(seed: u32) -> u32 {
    let a = (seed ^ (seed >> 16)).wrapping_mul(0x85eb_ca6b);
    let b = (a ^ (a >> 13)).wrapping_mul(0xc2b2_ae35);
    b ^ (b >> 16)
}
