// Linear attention, token by token. The columns of a state do not meet, so a workgroup takes COLS of
// them, and holds them in registers through a span of tokens: LANES threads share a column.

const LANES = THREADS / COLS;
const ROWS = (K_WIDTH + LANES - 1u) / LANES;

var<workgroup> shares: array<f32, THREADS>;

fn column_sum(share: f32, thread: u32) -> f32 {
    shares[thread] = share;
    workgroupBarrier();
    var sum = 0.0;
    for (var other = thread % COLS; other < THREADS; other += COLS) {
        sum += shares[other];
    }
    workgroupBarrier();
    return sum;
}

fn run(group: vec3u, thread: u32) {
    let batch = group.z;
    let head = group.y;
    let lane = thread / COLS;
    let col = min(group.x * COLS + thread % COLS, V_WIDTH - 1u);
    let rows = select(0u, K_WIDTH, group.x * COLS + thread % COLS < V_WIDTH);
    var own: array<f32, ROWS>;
    for (var i = lane; i < rows; i += LANES) {
        own[i / LANES] = past(batch, head, i, col);
    }
    let end = min((p.span + 1u) * p.steps, p.tokens);
    for (var token = p.span * p.steps; token < end; token++) {
        let common_fade = exp(log_decay(batch, head, token, 0u));
        var recalled = 0.0;
        for (var i = lane; i < rows; i += LANES) {
            if DECAYS > 1u {
                own[i / LANES] *= exp(log_decay(batch, head, token, i));
            } else {
                own[i / LANES] *= common_fade;
            }
            recalled += own[i / LANES] * key(batch, head, token, i);
        }
        var update = v(batch, head, token, col);
        if CORRECTS {
            update = (update - column_sum(recalled, thread)) * rate(batch, head, token);
        }
        for (var i = lane; i < rows; i += LANES) {
            own[i / LANES] += key(batch, head, token, i) * update;
            set_trail(batch, token, head, i, col, own[i / LANES]);
        }
        for (var member = 0u; member < GROUP; member++) {
            var share = 0.0;
            for (var i = lane; i < rows; i += LANES) {
                share += own[i / LANES] * query(batch, head * GROUP + member, token, i);
            }
            let sum = column_sum(share, thread);
            if lane == 0u && rows > 0u {
                set_y(batch, head * GROUP + member, token, col, sum);
            }
        }
    }
    for (var i = lane; i < rows; i += LANES) {
        set_state(batch, head, i, col, own[i / LANES]);
    }
}
