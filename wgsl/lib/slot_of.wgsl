// The sequence of a batch that has this one of all their rows.
fn slot_of(row: u32) -> u32 {
    var slot = 0u;
    while slot + 1u < SLOTS && row >= slots[slot].end_token {
        slot++;
    }
    return slot;
}
