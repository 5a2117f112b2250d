// The product of two tensors with two batch axes, on lib/tiles.wgsl.

var<private> outer: u32;
var<private> inner: u32;
var<private> rows: vec4u;
var<private> cols: vec4u;

fn begin(batch: u32, own_rows: vec4u, own_cols: vec4u) {
    outer = batch / p.inner;
    inner = batch % p.inner;
    rows = own_rows;
    cols = own_cols;
}

fn from_a(row: u32, k: u32) -> T {
    return a(outer, inner, row, k);
}

fn from_b(k: u32, col: u32) -> T {
    return b(outer, inner, k, col);
}

fn left(k: u32) -> vec4<T> {
    return vec4(from_a(rows.x, k), from_a(rows.y, k), from_a(rows.z, k), from_a(rows.w, k));
}

fn right(k: u32) -> vec4<T> {
    return vec4(from_b(k, cols.x), from_b(k, cols.y), from_b(k, cols.z), from_b(k, cols.w));
}

fn store(row: u32, col: u32, sum: T) {
    set_y(outer, inner, row, col, sum);
}
