// The part of chunked linear attention that needs no state, for all chunks at once.
//
// With S the state before a chunk, and F[t] how much of it is left at token t, the updates u obey
//     u[t] = beta[t] * (v[t] - (k[t] F[t]) S - sum over s < t of overlap(k[t], k[s]) u[s]),
// where an overlap counts the decay from s to t. That is a triangular system. This kernel inverts it
// into a matrix that mixes the chunk's `v - (k F) S` into its u. Thread (t, s) takes one pair of tokens.

var<workgroup> system: array<array<f32, CHUNK>, CHUNK>;
var<workgroup> inverse: array<array<f32, CHUNK>, CHUNK>;
var<workgroup> first_decays: array<f32, CHUNK>;

// The chunk's batch, head and first token.
var<private> chunk: vec3u;

// Over these tokens of the chunk. Differences of running sums would lose digits to a strong decay.
fn fade(start: u32, end: u32, i: u32) -> f32 {
    var sum = 0.0;
    for (var t = start; t < end; t++) {
        if DECAYS > 1u {
            sum += log_decay(chunk.x, chunk.y, chunk.z + t, i);
        } else {
            sum += first_decays[t];
        }
    }
    return exp(sum);
}

// Of token t's key, or of its query for a `member` below GROUP, with the key of token s.
fn overlap(member: u32, t: u32, s: u32) -> f32 {
    var sum = 0.0;
    for (var i = 0u; i < K_WIDTH; i++) {
        var term = key(chunk.x, chunk.y, chunk.z + s, i);
        if member < GROUP {
            term *= query(chunk.x, chunk.y * GROUP + member, chunk.z + t, i);
        } else {
            term *= key(chunk.x, chunk.y, chunk.z + t, i);
        }
        if DECAYS > 1u {
            term *= fade(s + 1u, t + 1u, i);
        }
        sum += term;
    }
    return sum * select(fade(s + 1u, t + 1u, 0u), 1.0, DECAYS > 1u);
}

fn run(group: vec3u, thread: u32) {
    let batch = group.z;
    let head = group.y;
    let first = group.x * CHUNK;
    let count = min(CHUNK, p.tokens - first);
    let t = thread / CHUNK;
    let s = thread % CHUNK;
    chunk = vec3u(batch, head, first);
    if thread < count {
        first_decays[thread] = log_decay(batch, head, first + thread, 0u);
    }
    workgroupBarrier();

    if CORRECTS && s < t && t < count {
        system[t][s] = rate(batch, head, first + t) * overlap(GROUP, t, s);
    }
    workgroupBarrier();
    // Forward substitution, a thread for each column.
    if thread < count {
        inverse[s][s] = rate(batch, head, first + s);
        for (var row = s + 1u; row < count; row++) {
            var sum = 0.0;
            for (var earlier = s; CORRECTS && earlier < row; earlier++) {
                sum -= system[row][earlier] * inverse[earlier][s];
            }
            inverse[row][s] = sum;
        }
    }
    workgroupBarrier();

    if t >= count {
        return;
    }
    for (var i = s; i < DECAYS; i += CHUNK) {
        set_prepared(batch, head, first + t, AT_FADED + i, fade(0u, t + 1u, i));
        set_prepared(batch, head, first + t, AT_REMAINING + i, fade(t + 1u, count, i));
    }
    if s <= t {
        set_prepared(batch, head, first + t, AT_MIX + s, inverse[t][s]);
        for (var member = 0u; member < GROUP; member++) {
            set_prepared(batch, head, first + t, AT_SCORES + member * CHUNK + s, overlap(member, t, s));
        }
    }
}
