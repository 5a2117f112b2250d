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

fn left(k: u32) -> vec4<T> {
    return vec4(a(outer, inner, rows.x, k), a(outer, inner, rows.y, k), a(outer, inner, rows.z, k), a(outer, inner, rows.w, k));
}

fn right(k: u32) -> vec4<T> {
    return vec4(b(outer, inner, k, cols.x), b(outer, inner, k, cols.y), b(outer, inner, k, cols.z), b(outer, inner, k, cols.w));
}

fn store(row: u32, col: u32, sum: T) {
    set_y(outer, inner, row, col, sum);
}
