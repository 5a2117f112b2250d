// Convolution as a matrix product on lib/tiles.wgsl, for each image, group and phase: output channels by
// output positions, as deep as input channels times taps. The matrix of patches is never stored.

var<private> own_phase: Phase;
var<private> result_image: u32;
var<private> first_channel: u32;
var<private> adds_bias: bool;
// Where this thread's rows of the weight and patches of the input start, and the patches' origins on each axis.
var<private> row_starts: vec4u;
var<private> patch_starts: vec4u;
var<private> origins: array<vec4u, 3>;
var<private> left_cursor: vec4u;
var<private> right_cursor: vec4u;
var<private> cursor_step: vec4u;

fn extent(slice: u32) -> vec2u {
    let phase = phase_of(slice % p.phases);
    return vec2u(volume(phase.outputs), p.inputs * volume(phase.taps));
}

fn begin(slice: u32, rows: vec4u, cols: vec4u, depths: vec2u) {
    let phase = phase_of(slice % p.phases);
    let conv_group = slice / p.phases % p.groups;
    let image = slice % p.batches / p.phases / p.groups;
    own_phase = phase;
    result_image = slice / p.phases / p.groups;
    first_channel = conv_group * p.rows;
    adds_bias = slice < p.batches;
    row_starts = (first_channel + rows) * p.weight_stride0;

    let a = origin(phase, cols.x);
    let b = origin(phase, cols.y);
    let c = origin(phase, cols.z);
    let d = origin(phase, cols.w);
    origins = array(vec4u(a.x, b.x, c.x, d.x), vec4u(a.y, b.y, c.y, d.y), vec4u(a.z, b.z, c.z, d.z));
    let starts = vec4u(input_index(0u, a), input_index(0u, b), input_index(0u, c), input_index(0u, d));
    patch_starts = image * p.x_stride0 + conv_group * p.inputs * p.x_stride1 + starts;

    left_cursor = cursor_at(phase, depths.x);
    right_cursor = cursor_at(phase, depths.y);
    cursor_step = cursor_at(phase, DEEP);
}

fn left(k: u32) -> vec4<T> {
    let at = row_starts + select(k, weight_col(own_phase, left_cursor), TRANSPOSED) * p.weight_stride1;
    left_cursor = advanced(own_phase, left_cursor, cursor_step);
    return vec4(weight(at.x), weight(at.y), weight(at.z), weight(at.w));
}

fn input(index: u32, is_inside: bool) -> T {
    if is_inside {
        return x(index);
    }
    return T();
}

fn right(k: u32) -> vec4<T> {
    let reach = right_cursor.xyz * tap_steps();
    let at = patch_starts + input_index(right_cursor.w, reach);
    right_cursor = advanced(own_phase, right_cursor, cursor_step);
    var inside = origins[2] + reach.z < input_sizes().zzzz;
    if AXES > 1u {
        inside &= origins[1] + reach.y < input_sizes().yyyy;
    }
    if AXES > 2u {
        inside &= origins[0] + reach.x < input_sizes().xxxx;
    }
    return vec4(input(at.x, inside.x), input(at.y, inside.y), input(at.z, inside.z), input(at.w, inside.w));
}

fn store(row: u32, col: u32, sum: T) {
    let channel = first_channel + row;
    set_y(result_image, channel, position(own_phase, col), sum + select(T(), bias(channel), adds_bias));
}
