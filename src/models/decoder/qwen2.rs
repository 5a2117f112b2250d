//! Qwen2 and 2.5, which are Llama with biases: <https://arxiv.org/abs/2407.10671>. Their VL models turn RoPE by height
//! and width too: <https://arxiv.org/abs/2409.12191>

use lanecast_base::Result;
use lanecast_nn::{Angles, Keys, Rotary};

use super::causal_lm::Axes;
use super::layer_types::{self, Windows};
use super::llama::{self, Config};
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const QWEN2: DecoderFamily = DecoderFamily {
    defaults: &[("max_position_embeddings", 32_768.0), ("sliding_window", 4096.0), ("max_window_layers", 28.0)],
    ..DecoderFamily::new("qwen2", &["qwen2"], |model| build(model, &|rotary| model.rope(rotary)))
};

pub const QWEN2_VL: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 8.0),
        ("max_position_embeddings", 32_768.0),
        ("rms_norm_eps", 1e-5),
        ("rope_theta", 1e6),
        ("sliding_window", 4096.0),
        ("max_window_layers", 80.0),
    ],
    ..DecoderFamily::new("qwen2vl", &["qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker"], |model| {
        build(model, &|rotary| model.mrope(rotary, Axes::InSections([16, 24, 24])))
    })
};

fn build(model: &CausalLm, rope: &dyn Fn(&Rotary) -> Result<Angles>) -> Result<LmOutputs> {
    let config = Config::read(model)?;
    let windows = windows(&model.keys)?;
    let angles = rope(&Rotary::read(&model.keys, config.heads.width)?)?;
    llama::decoder(model, &config, &|index| Ok(model.attention(config.heads, windows.of(index)?).rope(angles.clone())))
}

/// Qwen's configurations name a window also where they do not use it.
pub fn window(keys: &Keys) -> Result<Option<usize>> {
    let is_used = keys.or("use_sliding_window", false)?;
    Ok(layer_types::window(keys)?.filter(|_| is_used))
}

/// The first `max_window_layers` have none.
pub fn windows(keys: &Keys) -> Result<Windows> {
    let first = keys.or("max_window_layers", 0)?;
    Windows::new(keys, window(keys)?, Box::new(move |index| index < first))
}
