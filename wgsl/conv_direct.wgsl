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
    let row_start = p.weight_start + channel * p.weight_stride0 + first_weight(phase);
    let group_start = p.x_start + group.y * p.x_stride0 + channel / p.rows * p.inputs * p.x_stride1;
    var sum = bias(channel);
    var cursor = vec4u();
    for (var tap = 0u; tap < volume(phase.taps); tap++) {
        let at = start + cursor.xyz * tap_steps();
        if all(at < input_sizes()) {
            var of_weight = row_start + weight_offset(cursor);
            var of_input = group_start + input_index(0u, at);
            for (var i = 0u; i < p.inputs; i++) {
                sum += weight(of_weight) * x(of_input);
                of_weight += p.weight_stride1;
                of_input += p.x_stride1;
            }
        }
        cursor = advanced(phase, cursor, vec4u(0u, 0u, 1u, 0u));
    }
    set_y(group.y, channel, position(phase, col), sum);
}
