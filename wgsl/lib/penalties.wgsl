// Changes a block of logits as `Penalties` in src/ir/sampling.rs tells, and leaves them in `scores`.
//
// The tokens are counted anew at each step, from the `history` of the sequence. So there is no count to undo when a
// sequence is cut back.

// For each token of the block: how often the window has it, and how often the reply.
var<workgroup> in_window: array<atomic<u32>, THREADS>;
var<workgroup> in_reply: array<atomic<u32>, THREADS>;

fn token_at(position: u32) -> u32 {
    if position < p.past {
        return u32(earlier(position));
    }
    return u32(tokens(position - p.past));
}

fn count_tokens(block: u32, thread: u32) {
    let end = p.position + row;
    let window = end - min(end, u32(settings(8u)));
    let reply = u32(settings(11u));
    atomicStore(&in_window[thread], 0u);
    atomicStore(&in_reply[thread], 0u);
    workgroupBarrier();
    let first = select(min(window, reply), reply, settings(7u) == 1.0);
    for (var position = first + thread; position < end; position += THREADS) {
        let token = token_at(position);
        if token / THREADS == block {
            atomicAdd(&in_window[token % THREADS], u32(position >= window));
            atomicAdd(&in_reply[token % THREADS], u32(position >= reply));
        }
    }
    workgroupBarrier();
}

fn penalized(block: u32, thread: u32, logit: f32) -> f32 {
    if block == 0u && row + 1u == p.grid.y {
        for (var position = p.past + thread; position < p.position + row; position += THREADS) {
            set_history(position, tokens(position - p.past));
        }
    }
    let token = min(block * THREADS + thread, VOCABULARY - 1u);
    var score = logit;
    if settings(6u) != 0.0 {
        score += bias(token);
    }
    let repetition = settings(7u);
    if repetition != 1.0 || settings(9u) != 0.0 || settings(10u) != 0.0 {
        count_tokens(block, thread);
        if atomicLoad(&in_window[token % THREADS]) > 0u {
            score = select(score / repetition, score * repetition, score < 0.0);
        }
        let count = f32(atomicLoad(&in_reply[token % THREADS]));
        score -= settings(9u) * min(count, 1.0) + settings(10u) * count;
    }
    if settings(12u) != 0.0 && ((u32(allowed(token / 32u)) >> (token % 32u)) & 1u) == 0u {
        score = LOWEST;
    }
    score = max(score, LOWEST);
    set_scores(row, token, score);
    return score;
}
