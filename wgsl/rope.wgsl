fn run(group: vec3u, thread: u32) {
    let at = locate_pair(group, thread);
    if at.head < HEADS {
        set_y2(at.batch, at.head, at.token, at.col, rotated_q(at));
    }
}
