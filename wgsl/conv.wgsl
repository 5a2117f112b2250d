// Convolution as a matrix product on lib/tiles.wgsl, for each image and group: output channels by
// output positions, as deep as input channels times taps. The matrix of patches is never stored.

var<private> image: u32;
var<private> conv_group: u32;
var<private> channels: vec4u;
var<private> origins: array<vec3i, 4>;

fn begin(batch: u32, rows: vec4u, cols: vec4u) {
    image = batch / p.groups;
    conv_group = batch % p.groups;
    channels = conv_group * p.rows + rows;
    origins = array(origin(cols.x), origin(cols.y), origin(cols.z), origin(cols.w));
}

fn left(k: u32) -> vec4<T> {
    return vec4(weight(channels.x, k), weight(channels.y, k), weight(channels.z, k), weight(channels.w, k));
}

fn right(k: u32) -> vec4<T> {
    let channel = conv_group * p.inputs + k / p.taps;
    let offset = reach(k % p.taps);
    return vec4(
        input(image, channel, origins[0] + offset),
        input(image, channel, origins[1] + offset),
        input(image, channel, origins[2] + offset),
        input(image, channel, origins[3] + offset),
    );
}

fn store(row: u32, col: u32, sum: T) {
    let channel = conv_group * p.rows + row;
    set_y(image, channel, col, sum + bias(channel));
}
