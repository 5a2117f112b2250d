//! MODEL, and how it is loaded.

use clap::Args;
use lanecast::internal::OpenModel;
use lanecast::{Backend, Draft, KvCache, LoadOptions, Pooling, Quantize, Result};

use crate::args::{one_of, size};
use crate::{console, host};

#[derive(Args)]
#[command(next_help_heading = "Loading")]
pub struct LoadArgs {
    /// A repository, URL, file or folder
    #[arg(index = 1, help_heading = None)]
    pub model: String,
    /// A backend that is missing is an error
    #[arg(long, default_value = "auto", value_parser = one_of::<Backend>(&["auto", "vulkan", "metal", "dx12", "cuda", "cpu"]))]
    backend: Backend,
    /// Keep to WebGPU's default limits, with no optional feature
    #[arg(long)]
    baseline: bool,
    /// Quantize float weights while they load
    #[arg(long, default_value = "none", value_parser = one_of::<Quantize>(&["none", "q8_0", "q4_0"]))]
    quantize: Quantize,
    /// How keys and values are stored
    #[arg(long, default_value = "f16", value_parser = one_of::<KvCache>(&["f32", "f16", "bf16", "q8_0", "q4_0"]))]
    kv_cache: KvCache,
    /// The most tokens in a prompt and its reply [default: the model's]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The most GPU memory to use, such as 4GiB; the context is lowered to fit
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
    /// What proposes tokens for speculative decoding: auto, off, or a smaller model with the same vocabulary
    #[arg(long, value_name = "auto|off|MODEL", default_value = "auto")]
    draft: String,
    /// A LoRA adapter: a folder of PEFT's or a GGUF, named as MODEL is
    #[arg(long, value_name = "ADAPTER")]
    pub lora: Option<String>,
    /// How an embedder makes one vector of its tokens' [default: as its files say]
    #[arg(long, value_parser = one_of::<Pooling>(&["mean", "cls", "max", "last"]))]
    pooling: Option<Pooling>,
    /// Turn off an optimizer pass, or all; repeatable
    #[arg(long, value_name = "NAME")]
    disable_pass: Vec<String>,
    /// Let a pass, or all, fire even where the cost model expects a loss; repeatable
    #[arg(long, value_name = "NAME")]
    force_pass: Vec<String>,
}

impl LoadArgs {
    /// The model with its adapter and its draft model, if those are named.
    pub async fn with_companions(&self, opened: OpenModel) -> Result<OpenModel> {
        let opened = self.with_lora(opened).await?;
        match self.draft.as_str() {
            "auto" | "off" => Ok(opened),
            name => opened.with_draft(host::locate(name, &console::reporter()).await?).await,
        }
    }

    pub async fn with_lora(&self, opened: OpenModel) -> Result<OpenModel> {
        match &self.lora {
            Some(name) => opened.with_lora(host::locate(name, &console::reporter()).await?),
            None => Ok(opened),
        }
    }

    pub fn options(&self) -> LoadOptions {
        LoadOptions {
            backend: self.backend,
            baseline: self.baseline,
            quantize: self.quantize,
            kv_cache: self.kv_cache,
            context: self.context,
            memory_limit: self.memory_limit,
            draft: if self.draft == "off" { Draft::Off } else { Draft::Auto },
            pooling: self.pooling,
            image_upscale: None,
            parallel: Some(1),
            disable_pass: self.disable_pass.clone(),
            force_pass: self.force_pass.clone(),
        }
    }
}
