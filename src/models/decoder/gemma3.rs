//! Gemma 3, which is Gemma 2 with QK-norm, and with a RoPE of their own in the layers with a window:
//! <https://arxiv.org/abs/2503.19786>

use lanecast_base::Result;
use lanecast_nn::{Defaults, Rotary};

use super::gemma2::{self, Config};
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const DEFAULTS: Defaults = &[
    ("num_attention_heads", 8.0),
    ("num_key_value_heads", 4.0),
    ("head_dim", 256.0),
    ("max_position_embeddings", 131_072.0),
    ("query_pre_attn_scalar", 256.0),
    ("sliding_window", 4096.0),
    ("sliding_window_pattern", 6.0),
    ("rope_theta", 1e6),
];

pub(super) const GEMMA3: DecoderFamily = DecoderFamily {
    defaults: DEFAULTS,
    gguf_tensors: gemma2::GGUF_TENSORS,
    ..DecoderFamily::new("gemma3", &["gemma3_text"], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let is_27b = model.layers == 62;
    let config = Config::read(&model.keys, is_27b.then_some(168.0))?;
    let local_rope = Rotary::read_local(&model.keys, config.heads.width)?;
    let x = model.layers(gemma2::embed(model)?, &mut |weights, index, x| {
        let window = config.windows.of(index)?;
        let attention = model
            .attention(config.heads, window)
            .qk_norm(config.norm)
            .rope(model.rope(if window.is_some() { &local_rope } else { &config.rope })?)
            .scale(config.scale)
            .sees_ahead(model.input_embeddings().is_some());
        gemma2::layer(weights, config.norm, &mut |weights, x| attention.apply(weights, x), x)
    })?;
    gemma2::finish(model, config.norm, x)
}
