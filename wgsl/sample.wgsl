// Draws a token in one workgroup, without sorting.
//
// A token's key is its distance below the highest logit, in 24 bits. Each filter keeps the tokens
// up to some key, and top-k and top-p find theirs by a radix select. Those that are left race:
// each arrives after an exponential time divided by its weight, so the first is a fair draw.

const BLOCKS = (VOCABULARY + THREADS - 1u) / THREADS;
const LAST_KEY = 0xffffffu;
// Tokens less likely than this, relative to the likeliest, are never drawn.
const NEGLIGIBLE = 1e-11;
const WHOLE = 0x1p31f;

var<workgroup> bins: array<atomic<u32>, THREADS>;
var<private> top: f32;

fn key_of_gap(gap: f32) -> u32 {
    return u32(min(gap * 65536.0, f32(LAST_KEY)));
}

// The key of this thread's token in a block, if it can be within `cut`; else more than `cut`.
fn key_in(block: u32, thread: u32, cut: u32) -> u32 {
    let token = block * THREADS + thread;
    if key_of_gap(top - peaks(block, 0u)) > cut || token >= VOCABULARY {
        return LAST_KEY + 1u;
    }
    return key_of_gap(top - logits(token));
}

fn weight_of(token: u32) -> f32 {
    return exp((logits(token) - top) / settings(0u));
}

// The lowest key up to which the tokens amount to `goal`. A token counts its weight times
// `per_weight`, plus `per_token`.
fn radix_select(cut: u32, goal: u32, per_weight: f32, per_token: f32, thread: u32) -> u32 {
    var prefix = 0u;
    var missing = goal;
    for (var digit = 0u; digit < 3u; digit++) {
        let shift = 16u - 8u * digit;
        let upper = min(cut, prefix | ((256u << shift) - 1u));
        atomicStore(&bins[thread], 0u);
        workgroupBarrier();
        for (var block = 0u; block < BLOCKS; block++) {
            let key = key_in(block, thread, upper);
            if prefix <= key && key <= upper {
                let amount = round(weight_of(block * THREADS + thread) * per_weight + per_token);
                atomicAdd(&bins[(key >> shift) & 255u], u32(amount));
            }
        }
        workgroupBarrier();
        var bin = 0u;
        for (; bin < 255u; bin++) {
            let amount = atomicLoad(&bins[bin]);
            if amount >= missing {
                break;
            }
            missing -= amount;
        }
        prefix |= bin << shift;
        workgroupBarrier();
    }
    return min(prefix, cut);
}

fn total_weight(cut: u32, thread: u32) -> f32 {
    var sum = 0.0;
    for (var block = 0u; block < BLOCKS; block++) {
        if key_in(block, thread, cut) <= cut {
            sum += weight_of(block * THREADS + thread);
        }
    }
    return sum_across(vec4f(sum), thread).x;
}

fn scramble(seed: u32) -> u32 {
    let a = (seed ^ (seed >> 16u)) * 0x85ebca6bu;
    let b = (a ^ (a >> 13u)) * 0xc2b2ae35u;
    return b ^ (b >> 16u);
}

fn exponential(bits: u32) -> f32 {
    let u = min((f32(bits) + 0.5) * 0x1p-32f, 0.9999999);
    // The short times decide the race, and there `log` is not accurate enough.
    return select(-log(1.0 - u), u * (1.0 + u * (0.5 + u / 3.0)), u < 0.02);
}

fn race(cut: u32, thread: u32) -> f32 {
    let seed = u32(settings(4u)) | (u32(settings(5u)) << 16u);
    let stream = scramble(scramble(seed) + p.position);
    var best = vec2f(LOWEST, 0.0);
    for (var block = 0u; block < BLOCKS; block++) {
        if key_in(block, thread, cut) <= cut {
            let token = block * THREADS + thread;
            let speed = weight_of(token) / exponential(scramble(stream + token * 0x9e3779b9u));
            if speed > best.x {
                best = vec2f(speed, f32(token));
            }
        }
    }
    return best_across(best.x, best.y, thread).y;
}

fn draw(thread: u32) -> f32 {
    let temperature = settings(0u);
    let top_k = u32(settings(1u));
    let top_p = settings(2u);
    let min_p = settings(3u);
    var cut = key_of_gap(-temperature * log(NEGLIGIBLE));
    if top_k > 0u {
        cut = radix_select(cut, top_k, 0.0, 1.0, thread);
    }
    if top_p < 1.0 {
        cut = radix_select(cut, u32(top_p * WHOLE), WHOLE / total_weight(cut, thread), 0.0, thread);
    }
    return race(min(cut, key_of_gap(max(0.0, -temperature * log(max(min_p, NEGLIGIBLE))))), thread);
}

fn run(group: vec3u, thread: u32) {
    var own = vec2f(LOWEST, f32(VOCABULARY));
    for (var block = thread; block < BLOCKS; block += THREADS) {
        let peak = vec2f(peaks(block, 0u), peaks(block, 1u));
        if own.y != NO_TOKEN && (peak.x > own.x || peak.y == NO_TOKEN || block == thread) {
            own = peak;
        }
    }
    let best = best_across(own.x, own.y, thread);
    top = best.x;
    var token = best.y;
    if settings(0u) > 0.0 {
        token = select(draw(thread), NO_TOKEN, best.y == NO_TOKEN);
    }
    if thread == 0u {
        set_tokens(0u, i32(token));
    }
}
