// Stores a result that has all of the keys in it. `at` is the row and the head.
fn finish(at: vec3u, col: u32, sum: f32, peak: f32, mass: f32) {
    set_y(at.x / p.queries, at.y, at.x % p.queries, col, sum / normalizer(at.y, peak, mass));
}
