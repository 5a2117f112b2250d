// Draws the token of a row in one workgroup, without sorting.
//
// A token's key is its distance below the highest logit, in 24 bits, and each filter keeps the keys below some
// end. The winner of the race among all tokens follows from sample_peaks.wgsl. If a filter drops it, those likelier
// than it race again, with the same times. So top-p needs no threshold, only the weight above a winner, and that
// is mostly one pass, over the blocks that reach so high. Top-k finds its end by a radix select.

const BLOCKS = (VOCABULARY + THREADS - 1u) / THREADS;
// A thread reads a span of 16 logits at a time.
const SPANS = (VOCABULARY + 15u) / 16u;
const LAST_KEY = 0xffffffu;
// Tokens less likely than this, relative to the likeliest, are never drawn.
const NEGLIGIBLE = 1e-11;

var<workgroup> bins: array<atomic<u32>, THREADS>;
var<workgroup> verdict: u32;
var<private> top: f32;

fn key_of(gap: f32) -> u32 {
    return min(u32(min(gap, 256.0) * 65536.0), LAST_KEY);
}

// Whether some of a span's keys may be below `end`.
fn reaches(span: u32, end: u32) -> bool {
    return key_of(top - peaks(row, span * 16u / THREADS, 0u)) < end;
}

// Negative past the end of the vocabulary.
fn four_gaps(first: u32) -> vec4f {
    let gaps = top - max(spans4(row, first), vec4f(LOWEST));
    return select(vec4f(-1.0), gaps, first + vec4u(0u, 1u, 2u, 3u) < vec4u(VOCABULARY));
}

fn gaps_of(span: u32) -> mat4x4f {
    let first = span * 16u;
    return mat4x4f(four_gaps(first), four_gaps(first + 4u), four_gaps(first + 8u), four_gaps(first + 12u));
}

fn is_below(gap: f32, end: u32) -> bool {
    return gap >= 0.0 && key_of(gap) < end;
}

// An end that at least `count` tokens are below, from the best key of each thread's blocks.
fn rough_end(own: u32, count: u32, thread: u32) -> u32 {
    atomicStore(&bins[thread], own);
    workgroupBarrier();
    var as_good = 0u;
    for (var other = 0u; other < THREADS; other++) {
        as_good += u32(atomicLoad(&bins[other]) <= own);
    }
    workgroupBarrier();
    return u32(-max_across(-f32(select(LAST_KEY, own, as_good >= count)), thread)) + 1u;
}

// The lowest end that `count` tokens are below, if that is lower than `end`.
fn radix_select(end: u32, count: u32, thread: u32) -> u32 {
    var prefix = 0u;
    var missing = count;
    for (var digit = 0u; digit < 3u; digit++) {
        let shift = 16u - 8u * digit;
        let upper = min(end, prefix + (256u << shift));
        atomicStore(&bins[thread], 0u);
        workgroupBarrier();
        for (var span = thread; span < SPANS; span += THREADS) {
            if reaches(span, upper) {
                let gaps = gaps_of(span);
                for (var i = 0u; i < 16u; i++) {
                    let gap = gaps[i / 4u][i % 4u];
                    if is_below(gap, upper) && key_of(gap) >= prefix {
                        atomicAdd(&bins[(key_of(gap) >> shift) & 255u], 1u);
                    }
                }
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
    return min(prefix + 1u, end);
}

fn weight_below(end: u32, thread: u32) -> f32 {
    var sum = 0.0;
    for (var span = thread; span < SPANS; span += THREADS) {
        if reaches(span, end) {
            let gaps = gaps_of(span);
            for (var i = 0u; i < 16u; i++) {
                let gap = gaps[i / 4u][i % 4u];
                sum += select(0.0, weight_of(abs(gap)), is_below(gap, end));
            }
        }
    }
    return sum_across(sum, thread);
}

fn faster(best: vec2f, speed: f32, token: f32) -> vec2f {
    return select(best, vec2f(speed, token), speed > best.x);
}

fn race(end: u32, thread: u32) -> f32 {
    var best = vec2f(LOWEST, 0.0);
    for (var span = thread; span < SPANS; span += THREADS) {
        if reaches(span, end) {
            let gaps = gaps_of(span);
            for (var i = 0u; i < 16u; i++) {
                let gap = gaps[i / 4u][i % 4u];
                if is_below(gap, end) {
                    best = faster(best, weight_of(gap) / time_of(span * 16u + i), f32(span * 16u + i));
                }
            }
        }
    }
    return best_across(best.x, best.y, thread).y;
}

// The first thread's opinion, in a form that may decide about barriers.
fn agreed(opinion: bool, thread: u32) -> bool {
    if thread == 0u {
        verdict = u32(opinion);
    }
    return workgroupUniformLoad(&verdict) == 1u;
}

// `own_peak` is the highest logit of this thread's blocks.
fn draw(own_peak: f32, thread: u32) -> f32 {
    let temperature = settings(0u);
    let top_k = u32(settings(1u));
    let top_p = settings(2u);
    let min_p = settings(3u);
    var total = 0.0;
    var best = vec2f(LOWEST, 0.0);
    for (var block = thread; block < BLOCKS; block += THREADS) {
        let weight = weight_of(top - peaks(row, block, 0u));
        total += weight * peaks(row, block, 2u);
        best = faster(best, weight * peaks(row, block, 3u), peaks(row, block, 4u));
    }
    var token = best_across(best.x, best.y, thread).y;
    var end = key_of(-temperature * log(NEGLIGIBLE)) + 1u;
    if top_k > 0u {
        end = radix_select(min(end, rough_end(key_of(top - own_peak), top_k, thread)), top_k, thread);
        total = weight_below(end, thread);
    } else {
        total = sum_across(total, thread);
    }
    end = min(end, key_of(max(0.0, -temperature * log(max(min_p, NEGLIGIBLE)))) + 1u);
    // The end falls in each round, and the likeliest token is always kept.
    loop {
        let key = key_of(top - max(logits(row, u32(token)), LOWEST));
        let above = weight_below(select(0u, key, key < end && top_p < 1.0), thread);
        if agreed(key == 0u || (key < end && above < top_p * total), thread) {
            break;
        }
        end = min(end, key);
        token = race(end, thread);
    }
    return token;
}

fn run(group: vec3u, thread: u32) {
    row = group.y;
    var own = vec2f(LOWEST, f32(VOCABULARY));
    for (var block = thread; block < BLOCKS; block += THREADS) {
        let peak = vec2f(peaks(row, block, 0u), peaks(row, block, 1u));
        if own.y != NO_TOKEN && (peak.x > own.x || peak.y == NO_TOKEN || block == thread) {
            own = peak;
        }
    }
    let best = best_across(own.x, own.y, thread);
    top = best.x;
    var token = best.y;
    if settings(0u) > 0.0 {
        if agreed(token != NO_TOKEN, thread) {
            token = draw(own.x, thread);
        }
    }
    if thread == 0u {
        set_drawn(row, i32(token));
        if row + 1u == p.grid.y {
            set_tokens(0u, i32(token));
        }
    }
}
