//! What a model is good for.

use lanecast_base::{Result, bail};
use lanecast_io::format::gguf::Gguf;
use lanecast_io::format::onnx::{OnnxHeader, ValueInfo};
use lanecast_io::format::{Content, ModelFile, Tensors};
use lanecast_io::source::Location;
use serde_json::Value as Json;

use super::audio::{speech, whisper};
use super::encoder;

/// For a model that no task here drives.
pub const AS_A_GRAPH: &str = "an ONNX export of it runs with InferenceSession from 'lanecast/onnx', with `lanecast run`, \
    or in a pipeline of transformers.js with 'lanecast/transformers'";

/// GGUF's `pooling_type` of a reranker.
const RANK: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Generator,
    Encoder,
    /// A decoder whose hidden state is the embedding.
    PooledDecoder,
    /// A reranker is one too.
    Classifier(Scoring),
    Transcriber,
    Speaker,
    /// A voice of Piper.
    Voice,
    /// Any other ONNX graph.
    Graph,
}

/// What a caller wants a model for.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    Generate,
    Embed,
    Classify,
    Transcribe,
    Speak,
}

impl Task {
    /// One that does it.
    pub fn role(self) -> Role {
        match self {
            Self::Generate => Role::Generator,
            Self::Embed => Role::Encoder,
            Self::Classify => Role::Classifier(Scoring::Encoder),
            Self::Transcribe => Role::Transcriber,
            Self::Speak => Role::Speaker,
        }
    }
}

/// Where a classifier's logits come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Scoring {
    Encoder,
    /// A linear layer on a decoder's last hidden state.
    DecoderHead,
    /// A decoder's logits of "yes" and "no". It can generate text as well.
    NextToken,
}

impl Role {
    pub async fn of(file: &ModelFile, location: &Location) -> Result<Self> {
        let mut own = match &file.content {
            Content::Gguf(gguf) => Self::of_gguf(gguf)?,
            Content::Safetensors(tensors) => Self::of_checkpoint(&file.config(location).await?, tensors)?,
            Content::Onnx(header) => Self::of_graph(header),
        };
        if own == Self::Generator && matches!(file.content, Content::Safetensors(_)) {
            for module in encoder::modules(&file.path, location).await? {
                match &module.kind[..] {
                    "Pooling" => own = Self::PooledDecoder,
                    "LogitScore" => own = Self::Classifier(Scoring::NextToken),
                    _ => {}
                }
            }
        }
        // Only their names tell the first releases of Qwen3-Reranker from a chat model.
        let name = [location.name(), &file.path].concat().to_ascii_lowercase();
        let is_reranker = own == Self::Generator && name.contains("qwen3") && name.contains("rerank");
        Ok(if is_reranker { Self::Classifier(Scoring::NextToken) } else { own })
    }

    fn of_gguf(Gguf { metadata, tensors }: &Gguf) -> Result<Self> {
        let is_encoder = metadata.text("general.architecture")?.is_some_and(encoder::is_architecture);
        let pooling = encoder::pooling_type(metadata)?;
        // Without a last norm, `cls` is no head of pretraining.
        let has_cls = tensors.contains_key("cls.weight") && !tensors.contains_key("cls.norm.weight");
        let has_head = pooling == RANK || has_cls || tensors.contains_key("cls.output.weight");
        Ok(match (is_encoder, has_head) {
            _ if speech::is_known(metadata)? => Self::Speaker,
            (true, true) => Self::Classifier(Scoring::Encoder),
            (true, false) => Self::Encoder,
            (false, true) => Self::Classifier(Scoring::DecoderHead),
            (false, false) if pooling != 0 => Self::PooledDecoder,
            (false, false) => Self::Generator,
        })
    }

    fn of_checkpoint(config: &Json, tensors: &Tensors) -> Result<Self> {
        let class = config["architectures"][0].as_str().unwrap_or("model");
        let classifies = class.ends_with("ForSequenceClassification");
        let is_head = |name: &&String| name.starts_with("classifier.") || name.starts_with("qa_outputs.");
        Ok(match (encoder::is_known(config), tensors.keys().filter(is_head).max()) {
            _ if whisper::is_known(config) => Self::Transcriber,
            (true, None) => Self::Encoder,
            (true, Some(_)) if classifies => Self::Classifier(Scoring::Encoder),
            (true, Some(head)) => bail!(
                UnsupportedArchitecture,
                "tensor {head} is a head, so this {class} does not embed, and it is no ForSequenceClassification; {AS_A_GRAPH}"
            ),
            (false, _) if classifies && tensors.contains_key("score.weight") => Self::Classifier(Scoring::DecoderHead),
            (false, _) => Self::Generator,
        })
    }

    fn of_graph(header: &OnnxHeader) -> Self {
        let takes = |name: &str| header.graph.inputs.iter().any(|port| port.name == name);
        let has_cache = header.graph.inputs.iter().any(|port| port.name.starts_with("past"));
        let is_per_text = |port: &ValueInfo| port.shape.as_ref().is_none_or(|axes| axes.len() == 2);
        match header.graph.outputs.iter().find(|port| port.name == "logits") {
            _ if takes("input_lengths") && takes("scales") => Self::Voice,
            _ if !(takes("input_ids") || takes("inputs_embeds")) || takes("encoder_hidden_states") => Self::Graph,
            Some(_) if has_cache => Self::Generator,
            Some(logits) if is_per_text(logits) => Self::Classifier(Scoring::Encoder),
            None if encoder::is_export(header) => Self::Encoder,
            _ => Self::Graph,
        }
    }

    pub fn generates(self) -> bool {
        matches!(self, Self::Generator | Self::Classifier(Scoring::NextToken))
    }

    /// For a message.
    pub fn work(self) -> &'static str {
        match self {
            Self::Generator => "generates text",
            Self::Encoder | Self::PooledDecoder => "makes embeddings",
            Self::Classifier(_) => "reranks or classifies",
            Self::Transcriber => "transcribes speech",
            Self::Speaker | Self::Voice => "speaks",
            Self::Graph => "is an ONNX graph that is no encoder of text, no decoder with a cache and no voice",
        }
    }

    /// How to use such a model, for a message.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Generator => "use chat.completions, or `lanecast chat`",
            Self::Encoder | Self::PooledDecoder => "use embeddings, or `lanecast embed`",
            Self::Classifier(_) => "use rerank or classify",
            Self::Transcriber => "use audio.transcriptions, or `lanecast transcribe`",
            Self::Speaker | Self::Voice => "use audio.speech, or `lanecast speak`",
            Self::Graph => AS_A_GRAPH.trim_start_matches("an ONNX export of "),
        }
    }
}
