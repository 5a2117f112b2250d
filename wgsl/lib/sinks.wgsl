// What divides an attention's weighted sum, given its largest score and its sum of weights.
fn normalizer(head: u32, peak: f32, mass: f32) -> f32 {
    var total = mass;
    if SINKS {
        total += exp(min(sinks(head) - peak, 80.0));
    }
    // A query that sees no key has a sum of zero, which stays so.
    return select(total, 1.0, total == 0.0);
}
