// Where a convolution's taps fall. Its leading spatial axes are of size one, and cost nothing, unless AXES says
// otherwise. Coordinates in the padding wrap around, so one comparison finds them.
//
// A transposed convolution is a plain one for each of its phases: the outputs that are a stride apart meet the same
// taps, which are `periods()` apart, and no others. So it multiplies none of the zeros between its inputs.

struct Phase {
    first_output: vec3u,
    outputs: vec3u,
    first_tap: vec3u,
    taps: vec3u,
    // What the first tap of the first output meets.
    first_input: vec3u,
}

fn volume(sizes: vec3u) -> u32 {
    return sizes.x * sizes.y * sizes.z;
}

fn ravel(at: vec3u, sizes: vec3u) -> u32 {
    return (at.x * sizes.y + at.y) * sizes.z + at.z;
}

fn unravel(index: u32, sizes: vec3u) -> vec3u {
    if AXES == 1u {
        return vec3u(0u, 0u, index);
    }
    let rest = index / sizes.z;
    if AXES == 2u {
        return vec3u(0u, rest, index % sizes.z);
    }
    return vec3u(rest / sizes.y, rest % sizes.y, index % sizes.z);
}

fn phase_of(index: u32) -> Phase {
    if !TRANSPOSED {
        return Phase(vec3u(), output_sizes(), vec3u(), kernel_sizes(), vec3u() - padding());
    }
    // Where a stride and a dilation share a factor, the phases past the first period meet no tap.
    let own = unravel(index, strides());
    let first_tap = own % periods();
    let taps = select((kernel_sizes() + periods() - 1u - first_tap) / periods(), vec3u(), own >= periods());
    // The output that input 0 reaches by the first tap, and how many strides that is past the first output.
    let reached = vec3i(first_tap * dilations() + own / periods() - padding());
    let stride = vec3i(strides());
    let ahead = select(reached, reached - stride + 1, reached < vec3i()) / stride;
    let first_output = vec3u(reached - ahead * stride);
    let outputs = (output_sizes() + strides() - 1u - first_output) / strides();
    return Phase(first_output, outputs, first_tap, taps, vec3u(-ahead));
}

// What the first tap of one of a phase's outputs meets.
fn origin(phase: Phase, col: u32) -> vec3u {
    return phase.first_input + unravel(col, phase.outputs) * select(strides(), vec3u(1u), TRANSPOSED);
}

// Of one of a phase's outputs, among all of them.
fn position(phase: Phase, col: u32) -> u32 {
    return select(col, ravel(phase.first_output + unravel(col, phase.outputs) * strides(), output_sizes()), TRANSPOSED);
}

// A cursor is one of a phase's taps, and then a channel.
fn cursor_at(phase: Phase, k: u32) -> vec4u {
    let taps = volume(phase.taps);
    return vec4u(unravel(k % taps, phase.taps), k / taps);
}

// Adding with carries spares the divisions.
fn advanced(phase: Phase, cursor: vec4u, step: vec4u) -> vec4u {
    var next = cursor + step;
    var carry = next.z >= phase.taps.z;
    next.z -= select(0u, phase.taps.z, carry);
    if AXES > 1u {
        next.y += u32(carry);
        carry = next.y >= phase.taps.y;
        next.y -= select(0u, phase.taps.y, carry);
    }
    if AXES > 2u {
        next.x += u32(carry);
        carry = next.x >= phase.taps.x;
        next.x -= select(0u, phase.taps.x, carry);
    }
    return vec4u(select(0u, next.x, AXES > 2u), select(0u, next.y, AXES > 1u), next.z, next.w + u32(carry));
}

// From the start of a row of the weight to a phase's first tap.
fn first_weight(phase: Phase) -> u32 {
    return ravel(phase.first_tap, kernel_sizes()) * p.weight_stride2;
}

// And from there to a cursor.
fn weight_offset(cursor: vec4u) -> u32 {
    let sizes = kernel_sizes();
    return dot(cursor, vec4u(vec3u(sizes.y * sizes.z, sizes.z, 1u) * periods() * p.weight_stride2, p.weight_stride1));
}

// From the start of an image.
fn input_index(channel: u32, at: vec3u) -> u32 {
    return channel * p.x_stride1 + at.x * p.x_stride2 + at.y * p.x_stride3 + at.z * p.x_stride4;
}
