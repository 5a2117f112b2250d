//! EXAONE 4, which has its norms after the blocks: <https://arxiv.org/abs/2507.11407>

use lanecast_base::Result;
use lanecast_nn::{Activation, Angles, Rotary, gated_mlp};
use serde_json::Value as Json;

use super::layer_types::{Windows, window};
use super::llama::Config;
use super::{CausalLm, DecoderFamily, LmOutputs, gemma2};

pub const EXAONE4: DecoderFamily = DecoderFamily {
    defaults: &[("rms_norm_eps", 1e-5), ("sliding_window", 4096.0), ("sliding_window_pattern", 4.0)],
    gguf_tensors: gemma2::GGUF_TENSORS,
    ..DecoderFamily::new("exaone4", &["exaone4", "exaone4_5"], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let Config { norm, heads, .. } = Config::read(model)?;
    let has_windows = window(&model.keys)?.is_some();
    // Beside `layer_types`, the published pattern is a string.
    let is_listed = model.keys.has("layer_types");
    let keys =
        if is_listed { model.keys.clone().with("sliding_window_pattern", Json::Null) } else { model.keys.clone() };
    let windows = has_windows.then(|| Windows::periodic(&keys)).transpose()?;
    let angles = model.rope(&Rotary::read(&keys, heads.width)?)?;
    let x = model.layers(model.embed(1.0)?, &mut |weights, index, x| {
        let window = windows.as_ref().map_or(Ok(None), |windows| windows.of(index))?;
        // Where some layers have a window, the others have no positions.
        let angles = if has_windows && window.is_none() { Angles::zero()? } else { angles.clone() };
        let attended = model.attention(heads, window).qk_norm(norm).rope(angles).apply(&weights.at("self_attn"), x)?;
        let x = x + norm.apply(&weights.at("post_attention_layernorm"), attended)?;
        let fed = gated_mlp(&weights.at("mlp"), Activation::Silu, x)?;
        Ok(x + norm.apply(&weights.at("post_feedforward_layernorm"), fed)?)
    })?;
    model.finish(norm, x)
}
