// `sums + weights * x`, with each product fused.

// `weights` has a column for each depth.
fn vector_sums(weights: mat4x4f, x: vec4f, sums: vec4f) -> vec4f {
    return fma(weights[3], x.wwww, fma(weights[2], x.zzzz, fma(weights[1], x.yyyy, fma(weights[0], x.xxxx, sums))));
}

fn accumulated(weights: mat4x4f, x: mat4x4f, sums: mat4x4f) -> mat4x4f {
    return mat4x4f(
        vector_sums(weights, x[0], sums[0]),
        vector_sums(weights, x[1], sums[1]),
        vector_sums(weights, x[2], sums[2]),
        vector_sums(weights, x[3], sums[3]),
    );
}
