// Convolution with a thread for each output, for groups too narrow to fill a tile: depthwise above all.

fn run(group: vec3u, thread: u32) {
    let phase = phase_of(group.z);
    let cols = volume(phase.outputs);
    let index = group.x * THREADS + thread;
    if index >= cols * p.groups * p.rows {
        return;
    }
    let col = index % cols;
    let channel = index / cols;
    let start = origin(phase, col);
    let first_input = channel / p.rows * p.inputs;
    var sum = bias(channel);
    var cursor = vec4u();
    for (var tap = 0u; tap < volume(phase.taps); tap++) {
        let at = start + cursor.xyz * tap_steps();
        if all(at < input_sizes()) {
            var of_weight = channel * p.weight_stride0 + weight_col(phase, cursor) * p.weight_stride1;
            var of_input = group.y * p.x_stride0 + input_index(first_input, at);
            for (var i = 0u; i < p.inputs; i++) {
                sum += weight(of_weight) * x(of_input);
                of_weight += p.taps * p.weight_stride1;
                of_input += p.x_stride1;
            }
        }
        cursor = advanced(phase, cursor, vec4u(0u, 0u, 1u, 0u));
    }
    set_y(group.y, channel, position(phase, col), sum);
}
