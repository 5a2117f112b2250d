// The highest score in the workgroup, and the lowest token that has it. NO_TOKEN from any thread
// wins whatever its score.
fn best_across(score: f32, token: f32, thread: u32) -> vec2f {
    let top = max_across(score, thread);
    let contends = score == top || token == NO_TOKEN;
    return vec2f(top, -max_across(select(LOWEST, -token, contends), thread));
}
