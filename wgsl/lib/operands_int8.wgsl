// The operands of dots_int8.wgsl. An operand is its 32 bytes, and then factors: a weight's two scales and two offsets;
// an activation's scale, its sum, and the sums of its halves.

const PIECES = 3u;
alias Piece = vec4u;
alias Operand = array<Piece, PIECES>;

fn bytes_of(four: vec4f) -> u32 {
    let bytes = (vec4u(vec4i(four)) & vec4u(0xffu)) << vec4u(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

fn sixteen_bytes(a: mat4x4f) -> vec4u {
    return vec4u(bytes_of(a[0]), bytes_of(a[1]), bytes_of(a[2]), bytes_of(a[3]));
}

fn whole(a: mat4x4f) -> mat4x4f {
    return mat4x4f(round(a[0]), round(a[1]), round(a[2]), round(a[3]));
}

// Of activations, which `factor` is yet to multiply. Their peak becomes 127.
fn rounded(low: mat4x4f, high: mat4x4f, factor: f32) -> Operand {
    let scale = peak32(low, high) / 127.0;
    let front = whole(low * (1.0 / scale));
    let back = whole(high * (1.0 / scale));
    let sums = vec2f(dot(front * vec4f(1.0), vec4f(1.0)), dot(back * vec4f(1.0), vec4f(1.0)));
    let factors = scale * factor * vec4f(1.0, sums.x + sums.y, sums);
    return Operand(sixteen_bytes(front), sixteen_bytes(back), bitcast<vec4u>(factors));
}
