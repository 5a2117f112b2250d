//! Tells a file's family, and opens its keys and tensors for it.

use lanecast_base::{Result, bail, ensure, parts, sort};
use lanecast_io::format::gguf::{Gguf, required};
use lanecast_io::format::{Content, Tensors};
use lanecast_nn::{Defaults, Heads, Keys, Scope, Weights, gguf};
use serde_json::Value as Json;

use super::gemma4::ASSISTANT;
use super::{CausalLm, DecoderFamily, FAMILIES, Linears, MORE_FAMILIES};
use crate::{AS_A_GRAPH, Decoder, Head, Options, Shelf, VISION_PARTS, column_of, thinker};

const ARCHITECTURES: [&[&str]; 2] = [&column_of!(FAMILIES.architecture), &column_of!(MORE_FAMILIES.architecture)];
const MODEL_TYPES: [&[&[&str]]; 2] = [&column_of!(FAMILIES.model_types), &column_of!(MORE_FAMILIES.model_types)];

/// They hold unless a family has its own.
const DEFAULTS: Defaults = &[("max_position_embeddings", 2048.0), ("rms_norm_eps", 1e-6)];

/// Where checkpoints keep their decoder: alone, beside other parts, or without an output layer.
pub(super) const PREFIXES: &[&str] = &[
    "model",
    "model.language_model",
    "language_model.model",
    "language_model",
    "model.text_model",
    "thinker.model",
    "transformer",
    "backbone",
    "language_model.backbone",
    "",
];

/// The first steps of names that are not the decoder's, beside a vision encoder's: those of sound, of what makes
/// images or speech, of heads that predict further tokens or a reward in training, and of GGUF's RoPE factors, which are read as keys.
const OTHER_PARTS: &[&str] = &[
    "a",
    "audio_tower",
    "embed_audio",
    "encoder",
    "sound_encoder",
    "sound_projection",
    "talker",
    "token2wav",
    "vqmodel",
    "generation_embeddings",
    "generation_aligner",
    "generation_head",
    "mtp",
    "mtp_layers",
    "medusa_head",
    "v_head",
    "rope_freqs",
    "rope_factors_long",
    "rope_factors_short",
];

/// How many rows tell whether an output layer is a copy of the embedding.
const COMPARED_ROWS: usize = 64;

pub fn is_known(config: &Json) -> bool {
    MODEL_TYPES.concat().iter().any(|names| names.contains(&model_type(config)))
}

/// Which table has the family of a GGUF's `architecture`, or else of a `config`. Telling that needs no family's code.
pub fn shelf(architecture: Option<&str>, config: &Json) -> Shelf {
    let is_more = match architecture {
        Some(name) => ARCHITECTURES[1].contains(&name),
        None => MODEL_TYPES[1].iter().any(|names| names.contains(&model_type(config))),
    };
    if is_more { Shelf::More } else { Shelf::Usual }
}

pub async fn from_gguf(families: &[DecoderFamily], file: &Gguf, options: Options<'_>) -> Result<Decoder> {
    let architecture = required("general.architecture", |key| file.metadata.text(key))?;
    let Some(family) = families.iter().find(|family| family.architecture == architecture) else {
        let known = list(&ARCHITECTURES);
        bail!(UnsupportedArchitecture, "the architecture {architecture} is not supported; those that are: {known}");
    };
    let mut keys = gguf_keys(file, family).await?;
    let weights = Weights::new(family.architecture, file.tensors.clone(), true);
    let root = weights.root().aliased(family.gguf_tensors);
    // GGUF counts the layers that predict further tokens with the others, but DeepSeek V4's files only name them.
    let all: usize = keys.need("num_hidden_layers")?;
    let last = root.at("layers").index(all.saturating_sub(1));
    if !last.has("input_layernorm") || last.has("nextn.eh_proj") {
        let layers = all.saturating_sub(keys.or("num_nextn_predict_layers", 0)?);
        keys = keys.with("num_hidden_layers", layers.into());
    }
    let head = root.at("lm_head");
    let is_tied = !options.logits || !head.has("weight");
    build(family, &weights, CausalLm::new(keys, [root.clone(), root, head], is_tied, options)?, options).await
}

async fn gguf_keys<'a>(file: &'a Gguf, family: &DecoderFamily) -> Result<Keys<'a>> {
    let mut keys = Keys::gguf(&file.metadata, family.architecture).with_defaults(family.defaults);
    for (key, name) in gguf::ROPE_TENSORS {
        let Some(factors) = file.tensors.get(&format!("{name}.weight")) else { continue };
        let is_list = matches!(factors.shape[..], [pairs] if pairs <= Heads::MAX as u64);
        ensure!(is_list, InvalidModel, "tensor {name}.weight has the shape {:?}", factors.shape);
        keys = keys.with(key, factors.weight.clone()?.floats(0..1).await?.into());
    }
    // It may have a count for each layer, which is zero in those without attention.
    if let Ok(Some(counts)) = keys.get::<Vec<usize>>("num_key_value_heads") {
        keys = keys.with("num_key_value_heads", counts.into_iter().max().into());
    }
    Ok(keys)
}

pub async fn from_safetensors(
    families: &[DecoderFamily],
    config: &Json,
    tensors: &Tensors,
    options: Options<'_>,
) -> Result<Decoder> {
    let Some(family) = families.iter().find(|family| family.model_types.contains(&model_type(config))) else {
        let inner = config["text_config"].get("model_type").map(|text| format!(" around {text}"));
        let own = format!("{}{}", config["model_type"], inner.unwrap_or_default());
        let known = list(&MODEL_TYPES.concat());
        bail!(
            UnsupportedArchitecture,
            "config.json has the model_type {own}; {AS_A_GRAPH}; the decoders that load are {known}"
        );
    };
    // The reader of safetensors has decoded MXFP4.
    let method = [config, text_config(config)].into_iter().find_map(|it| it["quantization_config"].get("quant_method"));
    if let Some(method) = method.filter(|&method| method != "mxfp4") {
        bail!(UnsupportedWeightFormat, "config.json has a quantization_config of {method}, which is not supported");
    }
    let keys = Keys::json("config.json", text_config(config)).aliased(family.keys);
    let keys = keys.with_defaults(DEFAULTS).with_defaults(family.defaults).with_defaults(wrapper_defaults(config));

    let weights = Weights::new(family.architecture, tensors.clone(), false);
    let root = weights.root().aliased(family.tensors);
    let prefix = PREFIXES.iter().copied().find(|prefix| root.at(prefix).has("embed_tokens")).unwrap_or(PREFIXES[0]);
    let trunk = root.at(prefix);
    let head = root
        .at(prefix.split_once('.').map(|(outer, _)| outer).filter(|&outer| outer != "model").unwrap_or(""))
        .at("lm_head");
    // Nemotron-H gives only a list of its layers.
    let listed = keys.get::<Vec<Json>>("layers_block_type")?.map(|types| types.len());
    let keys = keys.with_default("num_hidden_layers", listed.into());
    let is_tied = match keys.get("tie_word_embeddings")? {
        _ if !options.logits => true,
        // As in transformers, the tensors overrule a configuration that ties them.
        Some(true) => !differ(&head, &trunk.at("embed_tokens")).await?,
        Some(false) => false,
        None => !head.has("weight"),
    };
    build(family, &weights, CausalLm::new(keys, [root, trunk, head], is_tied, options)?, options).await
}

async fn build(
    family: &DecoderFamily,
    weights: &Weights,
    model: CausalLm<'_>,
    options: Options<'_>,
) -> Result<Decoder> {
    let decoder = match options.head {
        Head::Assistant(file, config) => {
            parts::drafts(async || with_assistant(family, model, &file.content, config, options).await).await?
        }
        Head::None | Head::Own => {
            let decoder = model.trace(family.build)?;
            if let Some(wanted) = options.linears {
                let find = async || Linears::of(family, &model, weights, &decoder.graph).map(|all| _ = wanted.set(all));
                parts::adapters(find).await?;
            }
            decoder
        }
    };
    let is_other_part = |name: &str| {
        // Some versions of transformers saved a tower inside the decoder.
        let first = name.split('.').find(|step| !["model", "language_model", "thinker"].contains(step));
        VISION_PARTS.iter().chain(OTHER_PARTS).any(|&part| Some(part) == first)
    };
    weights.check_all_read(&is_other_part).map(|()| decoder)
}

async fn with_assistant(
    family: &DecoderFamily,
    mut model: CausalLm<'_>,
    content: &Content,
    config: &Json,
    options: Options<'_>,
) -> Result<Decoder> {
    let (keys, tensors) = match content {
        Content::Gguf(file) => (gguf_keys(file, &ASSISTANT).await?, &file.tensors),
        Content::Safetensors(tensors) => {
            let keys = Keys::json("the drafter's config.json", text_config(config));
            (keys.with_defaults(DEFAULTS).with_defaults(ASSISTANT.defaults), tensors)
        }
        Content::Onnx(_) => bail!(UnsupportedArchitecture, "Gemma 4's drafter cannot be an ONNX graph"),
    };
    let weights = Weights::new(ASSISTANT.architecture, tensors.clone(), keys.is_gguf());
    let root = weights.root().aliased(if keys.is_gguf() { ASSISTANT.gguf_tensors } else { &[] });
    let trunk = root.at(if keys.is_gguf() { "" } else { "model" });
    let head = root.at("lm_head");
    let is_tied = !head.has("weight");
    let assistant = CausalLm::new(keys, [root, trunk, head], is_tied, Options { input_embeddings: None, ..options })?;
    model.assistant = Some(&assistant);
    let decoder = model.trace(family.build)?;
    ensure!(
        decoder.head.is_some(),
        InvalidArgument,
        "the draft model is a drafter for Gemma 4, and this is no Gemma 4"
    );
    // Its clusters of tokens only spare it a part of the output layer.
    weights.check_all_read(&|name| {
        name.starts_with("masked_emb") || name.contains("embed_tokens") || name.starts_with("rope_freqs")
    })?;
    Ok(decoder)
}

/// Whether both are there and differ, as far as their first rows tell.
async fn differ(head: &Scope<'_>, embedding: &Scope<'_>) -> Result<bool> {
    if !head.has("weight") || !embedding.has("weight") {
        return Ok(false);
    }
    let head = head.rows("weight", head.matrix_sizes("weight")?[1])?;
    let table = embedding.rows("weight", embedding.matrix_sizes("weight")?[1])?;
    let rows = 0..head.rows.min(table.rows).min(COMPARED_ROWS);
    Ok(head.floats(rows.clone()).await? != table.floats(rows).await?)
}

/// The part of a `config.json` that describes the decoder.
fn text_config(config: &Json) -> &Json {
    let config = thinker(config);
    ["text_config", "language_config", "llm_config"]
        .iter()
        .map(|key| &config[key])
        .find(|text| text.is_object())
        .unwrap_or(config)
}

/// That of the decoder's family.
fn model_type(config: &Json) -> &str {
    let inner = text_config(config)["model_type"].as_str();
    // Another kind of wrapper may change what its decoder does with text.
    match config["model_type"].as_str().unwrap_or("") {
        "gemma3" => "gemma3_text",
        "gemma3n" => "gemma3n_text",
        "gemma4" => "gemma4_text",
        "gemma4_unified" => "gemma4_unified_text",
        "qwen3_5" => "qwen3_5_text",
        "qwen3_5_moe" => "qwen3_5_moe_text",
        "qwen2_5_omni" => "qwen2_5_omni_thinker",
        "granite4_vision" | "granite_speech" => "granite",
        "dots_ocr" => "qwen2",
        "kimi_k25" => inner.unwrap_or("deepseek_v3"),
        "lighton_ocr" | "step_robotics" => "qwen3",
        "lfm2_vl" => "lfm2",
        "mistral3" => inner.unwrap_or("mistral"),
        "idefics3" | "smolvlm" | "llava" | "llava_next" | "janus" | "voxtral" | "glmasr" => inner.unwrap_or("llama"),
        "qwen3_asr" => inner.unwrap_or("qwen3"),
        "internvl" | "qwen2_audio" | "audioflamingo3" | "musicflamingo" => inner.unwrap_or("qwen2"),
        "minicpmv4_6" => inner.unwrap_or("qwen3_5_text"),
        own => own,
    }
}

/// These wrappers have defaults of their own for the decoder.
fn wrapper_defaults(config: &Json) -> Defaults {
    match config["model_type"].as_str() {
        Some("llava" | "llava_next") => {
            &[("hidden_size", 4096.0), ("num_hidden_layers", 32.0), ("num_attention_heads", 32.0)]
        }
        Some("voxtral") => &[("rope_theta", 1e8), ("head_dim", 128.0), ("num_key_value_heads", 8.0)],
        _ => &[],
    }
}

/// For a message.
fn list(names: &[&[&str]]) -> String {
    let mut all = names.concat();
    sort::by(&mut all, Ord::cmp);
    all.dedup();
    all.join(", ")
}
