// Linear attention, a chunk at a time, from what linear_prepare.wgsl has left. A workgroup holds COLS
// columns of a state, and has a thread for each of them and each token of a chunk.

var<workgroup> held: array<array<f32, COLS>, K_WIDTH>;
var<workgroup> surprises: array<array<f32, COLS>, CHUNK>;
var<workgroup> updates: array<array<f32, COLS>, CHUNK>;

fn run(group: vec3u, thread: u32) {
    let batch = group.z;
    let head = group.y;
    let t = thread / COLS;
    let j = thread % COLS;
    let col = group.x * COLS + j;
    let rows = select(0u, K_WIDTH, col < V_WIDTH);
    for (var i = t; i < rows; i += CHUNK) {
        held[i][j] = past(batch, head, i, col);
    }
    workgroupBarrier();

    let end = min((p.span + 1u) * p.steps * CHUNK, p.tokens);
    for (var first = p.span * p.steps * CHUNK; first < end; first += CHUNK) {
        let count = min(CHUNK, p.tokens - first);
        let token = first + t;
        let takes_part = t < count && rows > 0u;
        if takes_part {
            var surprise = v(batch, head, token, col);
            for (var i = 0u; CORRECTS && i < K_WIDTH; i++) {
                surprise -= key(batch, head, token, i) * prepared(batch, head, token, AT_FADED + i % DECAYS) * held[i][j];
            }
            surprises[t][j] = surprise;
        }
        workgroupBarrier();

        if takes_part {
            var update = 0.0;
            for (var s = 0u; s <= t; s++) {
                update += prepared(batch, head, token, AT_MIX + s) * surprises[s][j];
            }
            updates[t][j] = update;
        }
        workgroupBarrier();

        for (var member = 0u; takes_part && member < GROUP; member++) {
            let output = head * GROUP + member;
            var sum = 0.0;
            for (var i = 0u; i < K_WIDTH; i++) {
                sum += query(batch, output, token, i) * prepared(batch, head, token, AT_FADED + i % DECAYS) * held[i][j];
            }
            for (var s = 0u; s <= t; s++) {
                sum += prepared(batch, head, token, AT_SCORES + member * CHUNK + s) * updates[s][j];
            }
            set_y(batch, output, token, col, sum);
        }
        workgroupBarrier();

        for (var i = t; i < rows; i += CHUNK) {
            var sum = held[i][j] * prepared(batch, head, first + count - 1u, AT_FADED + i % DECAYS);
            for (var s = 0u; s < count; s++) {
                let remaining = prepared(batch, head, first + s, AT_REMAINING + i % DECAYS);
                sum += key(batch, head, first + s, i) * remaining * updates[s][j];
            }
            held[i][j] = sum;
        }
        workgroupBarrier();
    }

    for (var i = t; i < rows; i += CHUNK) {
        set_state(batch, head, i, col, held[i][j]);
    }
}
