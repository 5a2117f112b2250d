//! The decoder of PaddleOCR-VL, which is ERNIE 4.5 with M-RoPE: <https://arxiv.org/abs/2510.14528>

use lanecast_base::Result;
use lanecast_nn::Rotary;

use super::causal_lm::Axes;
use super::llama::{self, Config};
use super::{CausalLm, DecoderFamily, LmOutputs};

pub const PADDLEOCR: DecoderFamily = DecoderFamily {
    defaults: &[
        ("num_key_value_heads", 2.0),
        ("head_dim", 128.0),
        ("max_position_embeddings", 131_072.0),
        ("rms_norm_eps", 1e-5),
        ("rope_theta", 5e5),
    ],
    ..DecoderFamily::new("paddleocr", &["paddleocr_vl"], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    let config = Config::read(model)?;
    let angles = model.mrope(&Rotary::read(&model.keys, config.heads.width)?, Axes::InSections([16, 24, 24]))?;
    llama::decoder(model, &config, &|_| Ok(model.attention(config.heads, None).rope(angles.clone())))
}
