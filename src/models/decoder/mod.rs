//! The text decoders. Each family is one file and one row of a table of them, and reads GGUF and safetensors alike.

mod causal_lm;
mod checkpoint;
mod cogvlm;
mod deepseek2;
mod deepseek4;
mod deepseek_ocr;
mod exaone4;
pub(crate) mod gemma2;
pub(crate) mod gemma3;
mod gemma3n;
mod gemma4;
mod glm;
mod gpt2;
mod gpt_oss;
mod granite;
mod granite_hybrid;
mod hunyuan;
mod hyper_connections;
pub(crate) mod layer_types;
mod lfm2;
mod linears;
mod llama;
mod llama4;
mod mimo2;
mod minimax;
mod mistral;
mod muse_glimmer;
mod nemotron_h;
mod paddleocr;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod smollm3;
mod step3_5;

use lanecast_base::Result;
use lanecast_nn::{Aliases, Defaults, Value};

use causal_lm::CausalLm;
pub use checkpoint::{from_gguf, from_safetensors, is_known, shelf};
pub use linears::{Linear, Linears, Naming};

/// Those that most pages use. See [`Shelf`](crate::Shelf). Of those with one `architecture`, the first reads its GGUF
/// files.
pub const FAMILIES: &[DecoderFamily] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    mistral::MIXTRAL,
    mistral::MINISTRAL3,
    smollm3::SMOLLM3,
    qwen2::QWEN2,
    qwen2::QWEN2_VL,
    qwen3::QWEN3,
    qwen3::QWEN3_VL,
    qwen3_moe::QWEN3_MOE,
    qwen3_5::QWEN3_5,
    gemma2::GEMMA2,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED,
    lfm2::LFM2,
    phi3::PHI3,
    granite::GRANITE,
    granite_hybrid::GRANITE_HYBRID,
    gpt2::GPT2,
    gpt_oss::GPT_OSS,
];

pub const MORE_FAMILIES: &[DecoderFamily] = &[
    llama::INTERNLM2,
    qwen3_moe::QWEN3_VL_MOE,
    qwen3_5::QWEN3_5_MOE,
    gemma3n::GEMMA3N,
    paddleocr::PADDLEOCR,
    hunyuan::HUNYUAN_VL,
    glm::GLM,
    glm::GLM4,
    glm::GLM4V,
    glm::GLM4_MOE,
    deepseek2::DEEPSEEK2,
    deepseek4::DEEPSEEK4,
    deepseek_ocr::DEEPSEEK_OCR,
    llama4::LLAMA4,
    exaone4::EXAONE4,
    mimo2::MIMO2,
    minimax::MINIMAX_M3,
    step3_5::STEP3_5,
    muse_glimmer::MUSE_GLIMMER,
    nemotron_h::NEMOTRON_H,
    nemotron_h::NEMOTRON_H_MOE,
    cogvlm::COGVLM,
];

pub struct DecoderFamily {
    /// GGUF's name for it.
    architecture: &'static str,
    /// transformers' names. A checkpoint with further parts has one of these in its `text_config`.
    model_types: &'static [&'static str],
    build: fn(&CausalLm) -> Result<LmOutputs>,
    defaults: Defaults,
    /// Its keys in `config.json`, where they are not Llama's.
    keys: Aliases,
    /// Its tensors in a checkpoint, where they are not called as Llama's.
    tensors: Aliases,
    /// Its tensors in GGUF, where they are not called as `lanecast_nn::gguf` has it.
    gguf_tensors: Aliases,
}

impl DecoderFamily {
    const fn new(
        architecture: &'static str,
        model_types: &'static [&'static str],
        build: fn(&CausalLm) -> Result<LmOutputs>,
    ) -> Self {
        Self { architecture, model_types, build, defaults: &[], keys: &[], tensors: &[], gguf_tensors: &[] }
    }
}

/// Each is `[1, tokens, width]`.
struct LmOutputs {
    /// After the last norm.
    hidden: Value,
    logits: Value,
}
