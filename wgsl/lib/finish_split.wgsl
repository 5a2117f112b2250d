// Leaves one split's results for attention_merge.wgsl. `at` is the row, the head and the split.
fn finish(at: vec3u, col: u32, sum: f32, peak: f32, mass: f32) {
    set_partial(at.x, at.y, at.z, col, sum);
    if col == 0u {
        set_partial(at.x, at.y, at.z, V_WIDTH, peak);
        set_partial(at.x, at.y, at.z, V_WIDTH + 1u, mass);
    }
}
