//! The kit that every model is written with.
//!
//! A model is a function of [`Value`]s, which [`trace`] runs once to record its graph. It finds its tensors through a
//! [`Scope`] and its configuration through [`Keys`], both under transformers' names: [`gguf`] has the table that leads
//! from those to GGUF's. Blocks are spelled in plain ops, since the passes fuse them.
//!
//! ```
//! use lanecast_base::Result;
//! use lanecast_nn::{Activation, Attention, Scope, Value, gated_mlp, rms_norm};
//!
//! /// A layer of Llama.
//! fn layer(weights: &Scope, attention: &Attention, x: Value) -> Result<Value> {
//!     let normed = rms_norm(&weights.at("input_layernorm"), x, 1e-6)?;
//!     let x = x + attention.apply(&weights.at("self_attn"), normed)?;
//!     let normed = rms_norm(&weights.at("post_attention_layernorm"), x, 1e-6)?;
//!     Ok(x + gated_mlp(&weights.at("mlp"), Activation::Silu, normed)?)
//! }
//! ```

mod attention;
mod convolution;
mod experts;
pub mod gguf;
mod keys;
mod linear;
mod mlp;
mod names;
mod norm;
mod recurrent;
mod rotary;
mod router;
mod scaling;
mod streaming;
mod trace;
mod value;
mod weights;

pub use attention::{Attention, Heads};
pub use convolution::Convolution;
pub use experts::{ChosenExperts, Experts, with_shared};
pub use keys::{Defaults, FromKey, Keys};
pub use linear::{embedding, linear, linear_parts, linear_to, project};
pub use mlp::{Activation, gate_and_up, gated_mlp, gated_mlp_by, mlp, named_mlp};
pub use names::{Aliases, spellings};
pub use norm::{Normalizer, layer_norm, rms_norm};
pub use recurrent::{depthwise_causal_conv, gated_delta_net, mamba2};
pub use rotary::{Angles, Rotary, StepPositions};
pub use router::{Affinity, Router};
pub use streaming::{StreamStart, StreamingAttention, causal_conv, downsample, upsample, with_history};
pub use trace::{
    concat, input, map, map_to, node_count, numbers, op, output, recurrent_state, reduce, tabulate, trace, trace_with,
    update, with_graph,
};
pub use value::Value;
pub use weights::{Scope, Weights};
