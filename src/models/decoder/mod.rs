//! The text decoders. Each family is one file and one row of `FAMILIES`, and reads GGUF and safetensors alike.

mod causal_lm;
mod checkpoint;
pub(crate) mod gemma2;
pub(crate) mod gemma3;
mod gemma3n;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod granite_hybrid;
pub(crate) mod layer_types;
mod lfm2;
mod llama;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod smollm3;

use lanecast_base::Result;
use lanecast_nn::{Aliases, Defaults, Value};

use causal_lm::CausalLm;
pub use checkpoint::{from_gguf, from_safetensors, is_known};

/// Of those with one `architecture`, the first reads its GGUF files.
const FAMILIES: &[DecoderFamily] = &[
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
    gemma3n::GEMMA3N,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED,
    lfm2::LFM2,
    phi3::PHI3,
    granite::GRANITE,
    granite_hybrid::GRANITE_HYBRID,
    gpt2::GPT2,
    gpt_oss::GPT_OSS,
];

struct DecoderFamily {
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
