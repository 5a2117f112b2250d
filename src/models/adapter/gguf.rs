//! The adapters of llama.cpp.

use lanecast_base::{Result, ensure};
use lanecast_io::format::gguf::{Gguf, Metadata};

use super::Adapter;
use crate::Linears;
use crate::decoder::Naming;

pub fn check(metadata: &Metadata) -> Result<()> {
    ensure!(metadata.text("general.type")? == Some("adapter"), InvalidArgument, "it is a model, and no adapter");
    let kind = metadata.text("adapter.type")?.unwrap_or_default();
    ensure!(kind == "lora", UnsupportedArchitecture, "its adapter.type is {kind:?}, and only lora is supported");
    const ACTIVATED: &str = "adapter.alora.invocation_tokens";
    ensure!(
        metadata.numbers(ACTIVATED)?.is_none(),
        UnsupportedArchitecture,
        "it has {ACTIVATED}, and aLoRA is not supported"
    );
    Ok(())
}

pub async fn read(Gguf { metadata, tensors, .. }: &Gguf, linears: &Linears) -> Result<Adapter> {
    let [own, wanted] = [metadata.text("general.architecture")?.unwrap_or_default(), linears.architecture];
    // Granite 4 has either name.
    let is_same = own.trim_end_matches("hybrid") == wanted.trim_end_matches("hybrid");
    ensure!(is_same, InvalidArgument, "it is for the architecture {own}, and this model's is {wanted}");
    let alpha = metadata.number("adapter.lora.alpha")?.unwrap_or(0.0) as f32;
    let scale = |_: &str, rank| if alpha == 0.0 { 1.0 } else { alpha / rank as f32 };
    Adapter::read(linears, Naming::Gguf, (tensors, [".weight.lora_a", ".weight.lora_b"]), &scale).await
}
