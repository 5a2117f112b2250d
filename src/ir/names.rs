//! The names of the inputs and outputs that all decoders share. Those of one family are beside its graph.

use crate::Name;

/// `[1, new]`: a step's token ids. `Op::Sample` writes the next token here, for the next step to read.
pub const TOKENS: &str = "tokens";

/// The settings of the sampler, as `Sampling::encode` gives them. A chat's have `Penalties` after those.
pub const SAMPLING: &str = "sampling";

/// `[vocabulary]`: what is added to the logits.
pub const LOGIT_BIAS: &str = "logit_bias";

/// `[vocabulary / 32]`: a bit for each token that may be drawn.
pub const ALLOWED_TOKENS: &str = "allowed_tokens";

/// `[1, new]`: the token after each of a step's, which a multi-token head takes. No step feeds it: the engine puts the
/// sampler's results in its place.
pub const FOLLOWING_TOKENS: &str = "following_tokens";

/// A scalar: how many of a step's last tokens are only drafts. Only a decoder with a multi-token head reads it.
pub const DRAFTED: &str = "drafted";

/// `[1, new, 5]`. First what a token is: zero if its embedding is its own, the number of its image from one on if it is
/// in the grid of one, and minus one if it is any other of an encoder's. Then how far its position is from its index:
/// in time, down and across, and if each grid takes only one position.
pub const POSITION_IDS: &str = "position_ids";

/// `[1, new, width]`: what a vision or an audio encoder gives in place of some tokens' embeddings.
pub const INPUT_EMBEDDINGS: &str = "input_embeddings";

/// Output, `[scored]`: the token that was sampled after each of a step's last tokens.
pub const NEXT_TOKEN: &str = "next token";

/// Output: the logits that they were sampled from, before any penalty.
pub const LOGITS: &str = "logits";

/// Output, `[scored, depth]`: what a multi-token head expects after each sampled token. It is computed only if wanted.
pub const DRAFT: &str = "draft";

/// The first of a training graph's gradients, which are its last outputs. They too are computed only if wanted.
pub const GRADIENTS: &str = "gradients";

/// A choice that follows from the length of the sequence, such as that between LongRoPE's tables.
pub fn switch(index: usize) -> Name {
    format!("switch.{index}").into()
}
