//! Sends tokens to experts.

use super::builder::Kernel;
use super::{Dispatch, Target, Tensor, wgsl};

/// `scores` is `[tokens, experts]`, and the results are `[tokens, chosen]`.
pub fn route(target: &Target, normalized: bool, [scores, choices, weights]: [&Tensor; 3]) -> Dispatch {
    Kernel::new("route", scores.width().next_power_of_two().clamp(32, 256) as u32, wgsl!("route"))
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
pub fn group(choices: &Tensor, members: &Tensor) -> Dispatch {
    Kernel::new("group", 256, wgsl!("group"))
        .parameter("slots", &choices.shape[0])
        .read("choices", choices)
        .write("members", members)
        .launch([(&members.shape[0]).into(), 1.into(), 1.into()])
}
