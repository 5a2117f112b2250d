//! The decoder of DeepSeek-OCR, which is Llama with the experts of DeepSeek V2: <https://arxiv.org/abs/2510.18234>

use lanecast_base::Result;
use lanecast_nn::Rotary;
use serde_json::Value as Json;

use super::llama::{self, Config};
use super::{CausalLm, DecoderFamily, LmOutputs, deepseek2};

pub const DEEPSEEK_OCR: DecoderFamily = DecoderFamily {
    tensors: &[("shared_mlp", "mlp.shared_experts")],
    ..DecoderFamily::new("deepseek2-ocr", &["deepseek_vl_v2", "DeepseekOCR", "deepseek_ocr2", "unlimited_ocr"], build)
};

fn build(model: &CausalLm) -> Result<LmOutputs> {
    // GGUF's converter writes the width of latent attention's RoPE, which is zero here.
    let keys = model.keys.clone().with("rope.dimension_count", Json::Null);
    keys.refuse("use_mla", true)?;
    // Unlimited-OCR's window leaves all of the prompt in view, and no step knows where that ends.
    let are_all_full =
        keys.get::<Vec<String>>("layer_types")?.is_some_and(|all| all.iter().all(|it| it == "full_attention"));
    if let Some(key) = ["sliding_window", "sliding_window_size"].into_iter().find(|key| keys.has(key) && !are_all_full)
    {
        return Err(keys.unsupported(key));
    }
    let Config { norm, heads, .. } = Config::read(model)?;
    let attention = model.attention(heads, None).rope(model.rope(&Rotary::read(&keys, heads.width)?)?);
    llama::with_router(model, norm, deepseek2::router(&keys)?, &|weights, _, x| attention.apply(weights, x))
}
