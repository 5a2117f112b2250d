//! Streams weights to a backend piece by piece, in the order of the files, with progress.

use std::ops::Range;

use lanecast_base::{Reporter, Result, sort};

use super::Weight;

/// Hands `sink` each piece: the index of its entry in `wanted`, its first row, and its bytes.
pub async fn stream(
    wanted: &[(&Weight, Range<usize>)],
    reporter: &Reporter,
    mut sink: impl AsyncFnMut(usize, usize, Vec<u8>) -> Result<()>,
) -> Result<()> {
    let starts: Vec<_> =
        wanted.iter().map(|(weight, _)| weight.spans().into_iter().map(|span| span.position()).min()).collect();
    let order = sort::indices(wanted.len(), &|a, b| starts[a].cmp(&starts[b]));
    wanted.iter().flat_map(|(weight, _)| weight.spans()).for_each(|span| span.expect());

    // Progress counts bytes of the files, as it does for a download.
    let share = |weight: &Weight, rows: usize| {
        let stored: u64 = weight.spans().iter().map(|span| span.length()).sum();
        (u128::from(stored) * rows as u128 / weight.rows as u128) as u64
    };
    let total = wanted.iter().map(|(weight, rows)| share(weight, rows.len())).sum();
    let mut done = 0;
    reporter.progress(0, total);
    for index in order {
        let (weight, rows) = &wanted[index];
        for piece in weight.pieces(rows.clone()) {
            sink(index, piece.start, weight.read(piece.clone()).await?).await?;
            reporter.progress(done + share(weight, piece.end - rows.start), total);
        }
        done += share(weight, rows.len());
    }
    Ok(())
}
