// The two products of attention_tile.wgsl, without matrix units.

var<workgroup> tile_q: array<mat4x4f, 64>;
var<workgroup> tile_kv: array<mat4x4f, 64>;
var<workgroup> tile_weights: array<mat4x4f, 64>;

fn score(queries: mat4x4f, keys: mat4x4f, thread: u32) -> mat4x4f {
    tile_q[thread] = queries;
    tile_kv[thread] = keys;
    workgroupBarrier();
    var sum = mat4x4f();
    for (var i = 0u; i < 8u; i++) {
        // Members start at different quads, which spreads their reads over the banks.
        let at = (i + thread) % 8u;
        sum += transpose(tile_kv[thread % 8u * 8u + at]) * tile_q[thread / 8u * 8u + at];
    }
    workgroupBarrier();
    return sum;
}

fn share_weights(weights: mat4x4f, thread: u32) {
    tile_weights[thread] = weights;
}

fn weigh(values: mat4x4f, thread: u32) -> mat4x4f {
    tile_kv[thread] = values;
    workgroupBarrier();
    var sum = mat4x4f();
    for (var i = 0u; i < 8u; i++) {
        sum += tile_kv[i * 8u + thread % 8u] * tile_weights[thread / 8u * 8u + i];
    }
    workgroupBarrier();
    return sum;
}
