// The highest score in the workgroup, and the lowest token that has it. NO_TOKEN from any thread
// wins whatever its score.
fn best_across(score: f32, token: f32, thread: u32) -> vec2f {
    let top = max_across(vec4f(score), thread).x;
    let contends = score == top || token == NO_TOKEN;
    return vec2f(top, -max_across(vec4f(select(LOWEST, -token, contends)), thread).x);
}
