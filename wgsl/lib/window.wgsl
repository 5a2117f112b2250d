// Where a convolution's taps fall. Its leading spatial axes are of size one, and cost nothing,
// unless AXES says otherwise.

fn unravel(index: u32, sizes: vec3u) -> vec3i {
    if AXES == 1u {
        return vec3i(0, 0, i32(index));
    }
    let rest = index / sizes.z;
    if AXES == 2u {
        return vec3i(0, i32(rest), i32(index % sizes.z));
    }
    return vec3i(vec3u(rest / sizes.y, rest % sizes.y, index % sizes.z));
}

// What an output position contributes to the coordinates of its inputs.
fn origin(position: u32) -> vec3i {
    let at = unravel(position, output_sizes());
    return select(at * vec3i(strides()) - vec3i(padding()), at + vec3i(padding()), TRANSPOSED);
}

// What a tap contributes.
fn reach(tap: u32) -> vec3i {
    return unravel(tap, kernel_sizes()) * vec3i(dilations()) * select(1, -1, TRANSPOSED);
}

// Zero in the padding, and between the inputs of a transposed convolution.
fn input(image: u32, channel: u32, coordinates: vec3i) -> T {
    var at = vec3u(coordinates);
    if TRANSPOSED {
        if any(coordinates < vec3i()) || any(at % strides() != vec3u()) {
            return T();
        }
        at /= strides();
    }
    if any(at >= input_sizes()) {
        return T();
    }
    return x(image, channel, at.x, at.y, at.z);
}
