//! The router of a mixture of experts: chooses the top experts of each token, and lists the tokens of each expert.

use super::builder::Kernel;
use super::{Count, Dispatch, Target, TensorView, wgsl};

/// `scores` is `[tokens, experts]`, and the results are `[tokens, chosen]`.
pub fn route(target: &Target, normalized: bool, [scores, choices, weights]: [&TensorView; 3]) -> Dispatch {
    Kernel::new("route", scores.width().next_power_of_two().clamp(32, 256) as u32, wgsl!("route"))
        .library(wgsl!("lib/ordered"))
        .constant("EXPERTS", scores.width())
        .constant("CHOSEN", choices.width())
        .constant("NORMALIZED", normalized)
        .reductions(target)
        .read("scores", scores)
        .write("choices", choices)
        .write("weights", weights)
        .launch([(&scores.shape[0]).into(), 1.into(), 1.into()])
}

/// `choices` is flat, and `members` is `[experts, 1 + tokens]`.
pub fn group(target: &Target, choices: &TensorView, members: &TensorView) -> Vec<Dispatch> {
    const MAX_VECTORS: usize = 1 << 16;
    let vectors = &choices.shape[0];
    let spans = vectors.upper_bound(target.bounds).div_ceil(MAX_VECTORS).max(1);
    let dispatches = (0..spans).map(|span| {
        Kernel::new("group", 256, wgsl!("group"))
            .parameter("vectors", vectors)
            .parameter("span", span)
            .parameter("length", Count::groups(vectors, spans as u32))
            .read("choices", choices)
            .write("members", members)
            .uncounted(|kernel| kernel.read("listed", members))
            .launch([(&members.shape[0]).into(), 1.into(), 1.into()])
    });
    dispatches.collect()
}
