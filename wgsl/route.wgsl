// Chooses a token's best experts. Each is ranked by counting those before it, so nothing is sorted.

var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> best: array<f32, CHOSEN>;

fn run(group: vec3u, thread: u32) {
    let token = group.x;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        keys[expert] = ordered(scores(token, expert));
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let own = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            rank += u32(keys[other] > own || (keys[other] == own && other < expert));
        }
        if rank < CHOSEN {
            set_choices(token, rank, i32(expert));
            best[rank] = scores(token, expert);
        }
    }
    workgroupBarrier();
    var mass = 0.0;
    for (var i = thread; i < select(EXPERTS, CHOSEN, NORMALIZED); i += THREADS) {
        mass += exp(select(scores(token, i), best[i % CHOSEN], NORMALIZED) - best[0]);
    }
    mass = sum_across(mass, thread);
    for (var rank = thread; rank < CHOSEN; rank += THREADS) {
        set_weights(token, rank, exp(best[rank] - best[0]) / mass);
    }
}
