// Convolution with a thread for each output, for groups too narrow to fill a tile: depthwise above all.

fn run(group: vec3u, thread: u32) {
    let index = group.x * THREADS + thread;
    let position = index % p.cols;
    let channel = index / p.cols;
    if channel >= p.groups * p.rows {
        return;
    }
    let start = origin(position);
    var sum = bias(channel);
    for (var tap = 0u; tap < p.taps; tap++) {
        let at = start + reach(tap);
        for (var i = 0u; i < p.inputs; i++) {
            sum += weight(channel, i * p.taps + tap) * input(group.y, channel / p.rows * p.inputs + i, at);
        }
    }
    set_y(group.y, channel, position, sum);
}
