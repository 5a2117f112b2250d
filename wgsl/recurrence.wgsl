// An LSTM or a GRU. A workgroup takes one direction of one row through a span of steps, and a thread has every
// THREADS-th hidden unit. Each round goes on from the states that the one before it has stored.

const UNITS = (HIDDEN + THREADS - 1u) / THREADS;

var<workgroup> hidden: array<f32, HIDDEN>;

fn run(group: vec3u, thread: u32) {
    let row = group.x;
    let direction = group.y;
    var own: array<vec2f, UNITS>;
    for (var j = thread; j < HIDDEN; j += THREADS) {
        own[j / THREADS] = vec2f(past(0u, direction, row, j), past(u32(IS_LSTM), direction, row, j));
    }
    for (var count = group.z * SPAN; count < min((group.z + 1u) * SPAN, p.steps); count++) {
        let step = select(count, p.steps - 1u - count, IS_REVERSED || direction == 1u);
        for (var j = thread; j < HIDDEN; j += THREADS) {
            hidden[j] = own[j / THREADS].x;
        }
        workgroupBarrier();
        for (var j = thread; j < HIDDEN; j += THREADS) {
            // A GRU has three gates, and reads its last twice.
            let cols = vec4u(0u, 1u, 2u, 2u + u32(IS_LSTM)) * HIDDEN + j;
            var sums = vec4f(bias(direction, cols.x), bias(direction, cols.y), bias(direction, cols.z), bias(direction, cols.w));
            for (var i = 0u; i < HIDDEN; i++) {
                let gates = vec4f(r(direction, i, cols.x), r(direction, i, cols.y), r(direction, i, cols.z), r(direction, i, cols.w));
                sums += hidden[i] * gates;
            }
            let given = vec4f(x(step, row, direction, cols.x), x(step, row, direction, cols.y), x(step, row, direction, cols.z), x(step, row, direction, cols.w));
            let gates = given + sums;
            var state = own[j / THREADS];
            if IS_LSTM {
                state.y = sigmoid(gates.z) * state.y + sigmoid(gates.x) * float_tanh(gates.w);
                state.x = sigmoid(gates.y) * float_tanh(state.y);
            } else {
                state.x = (1.0 - sigmoid(gates.x)) * float_tanh(given.z + sigmoid(gates.y) * sums.z) + sigmoid(gates.x) * state.x;
            }
            let is_within = i32(step) < lengths(row);
            own[j / THREADS] = select(own[j / THREADS], state, is_within);
            set_y(step, direction, row, j, select(0.0, state.x, is_within));
        }
        workgroupBarrier();
    }
    for (var j = thread; j < HIDDEN; j += THREADS) {
        set_states(u32(IS_LSTM), direction, row, j, own[j / THREADS].y);
        set_states(0u, direction, row, j, own[j / THREADS].x);
    }
}
