//! OpenAI's protocol, for the npm package and the server alike: JSON in, JSON out.

mod chat;
mod classify;
mod completions;
mod embeddings;
mod examples;
mod fields;
mod generation;
mod json;
mod messages;
mod prefill;
#[cfg(feature = "native")]
mod responses;
mod speech;
mod tokens;
mod transcriptions;

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use base64::prelude::{BASE64_STANDARD, Engine};
use classify::ClassifierRequest;
use embeddings::EmbeddingRequest;
pub use examples::read_examples;
use fields::Fields;
use generation::GenerationRequest;
pub use json::parse_json;
use lanecast_base::{Result, bail, parts};
use lanecast_io::source::{Location, Store};
use lanecast_media::audio::Upload;
use lanecast_models::Role;
use lanecast_text::Text;
use prefill::PrefillRequest;
use serde_json::{Value, json};
use speech::SpeechRequest;
use transcriptions::TranscriptionRequest;
use web_time::{SystemTime, UNIX_EPOCH};

use crate::task::{CHUNK_FRAMES, Classifier, Embedder, LoadOptions, Model, OpenModel, Placement, Speaker, Transcriber};

#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Endpoint {
    Chat,
    #[cfg(feature = "native")]
    Responses,
    Completions,
    Prefill,
    Embeddings,
    Rerank,
    Classify,
    Transcriptions,
    Translations,
    Speech,
    /// Only the package has the rest.
    Clauses,
    Tokenize,
    Detokenize,
    Count,
}

/// One loaded model.
pub struct Service {
    name: String,
    role: Role,
    #[cfg(feature = "native")]
    memory: responses::ResponseStore,
    pub loaded: Loaded,
}

pub enum Loaded {
    Generator(Box<Model>),
    Embedder(Box<Embedder>),
    Classifier(Box<Classifier>),
    Transcriber(Box<Transcriber>),
    Speaker(Speaker),
}

impl Loaded {
    pub fn generator(&self) -> Option<&Model> {
        match self {
            Self::Generator(model) => Some(model),
            Self::Classifier(model) => model.backbone.generator(),
            _ => None,
        }
    }

    pub fn context(&self) -> usize {
        match self {
            Self::Generator(model) => model.context(),
            Self::Embedder(model) => model.backbone.context,
            Self::Classifier(model) => model.backbone.context,
            Self::Transcriber(model) => model.context(),
            Self::Speaker(model) => model.context(),
        }
    }

    pub fn placement(&self) -> &Placement {
        match self {
            Self::Generator(model) => &model.placement,
            Self::Embedder(model) => &model.backbone.placement,
            Self::Classifier(model) => &model.backbone.placement,
            Self::Transcriber(model) => &model.placement,
            Self::Speaker(model) => model.placement(),
        }
    }

    fn text(&self) -> &Text {
        match self {
            Self::Generator(model) => &model.text,
            Self::Embedder(model) => model.backbone.text(),
            Self::Classifier(model) => model.backbone.text(),
            Self::Transcriber(model) => &model.text,
            Self::Speaker(model) => model.text(),
        }
    }
}

/// A request that has passed every check, with the model that it is for.
pub struct PreparedRequest<'a>(Work<'a>);

enum Work<'a> {
    Generation(&'a Model, Box<GenerationRequest>),
    #[cfg(feature = "native")]
    Response(&'a Model, Box<responses::ResponseRequest>),
    Prefill(&'a Model, Box<PrefillRequest>),
    Embedding(&'a Embedder, EmbeddingRequest),
    Classification(&'a Classifier, ClassifierRequest),
    Transcription(&'a Transcriber, Box<TranscriptionRequest>),
    Synthesis(Box<SpeechRequest<'a>>),
    /// It needed no network, so this is the response.
    Done(Value),
}

/// How an answer reaches the client.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    /// The response, which is plain text if it is a string.
    Whole,
    /// The chunks.
    Events,
    /// The deltas of audio, which make a file of this media type.
    Audio(&'static str),
}

/// A part of an answer that streams.
pub enum Delta {
    Json(Value),
    Audio(Vec<u8>),
    /// How many of the prompt's tokens, or of the inputs to embed, are done. It comes whether or not the call streams.
    Progress {
        loaded: usize,
        total: usize,
    },
}

impl Delta {
    pub fn into_json(self) -> Value {
        match self {
            Self::Json(json) => json,
            Self::Audio(bytes) => json!({"type": "speech.audio.delta", "audio": BASE64_STANDARD.encode(bytes)}),
            Self::Progress { loaded, total } => json!({"progress": {"loaded": loaded, "total": total}}),
        }
    }
}

impl PreparedRequest<'_> {
    pub fn delivery(&self) -> Delivery {
        match &self.0 {
            Work::Generation(_, generation) if generation.streams => Delivery::Events,
            Work::Generation(..)
            | Work::Prefill(..)
            | Work::Embedding(..)
            | Work::Classification(..)
            | Work::Done(_) => Delivery::Whole,
            #[cfg(feature = "native")]
            Work::Response(_, response) => {
                if response.streams {
                    Delivery::Events
                } else {
                    Delivery::Whole
                }
            }
            Work::Transcription(_, transcription) => transcription.delivery(),
            Work::Synthesis(synthesis) => synthesis.delivery,
        }
    }
}

impl Service {
    /// Responses call the model `name`.
    pub async fn load(opened: OpenModel, name: String, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Self> {
        opened.check_usable(options).await?;
        let role = opened.role;
        let loaded = match role {
            Role::Generator | Role::Graph => Loaded::Generator(opened.load(options, store).await?.into()),
            Role::Encoder | Role::PooledDecoder => {
                Loaded::Embedder(parts::embeddings(async || opened.load_embedder(options, store).await).await?.into())
            }
            Role::Classifier(_) => Loaded::Classifier(
                parts::embeddings(async || opened.load_classifier(options, store).await).await?.into(),
            ),
            Role::Transcriber => {
                Loaded::Transcriber(parts::speech(async || opened.load_transcriber(options, store).await).await?.into())
            }
            Role::Speaker | Role::Voice => {
                Loaded::Speaker(parts::speech(async || opened.load_speaker(options, CHUNK_FRAMES, store).await).await?)
            }
        };
        Ok(Self {
            name,
            role,
            loaded,
            #[cfg(feature = "native")]
            memory: Default::default(),
        })
    }

    /// As `Model::set_lora`.
    pub async fn set_lora(&mut self, source: Option<Location>) -> Result<()> {
        let Self { name, role, loaded, .. } = self;
        let Loaded::Generator(model) = loaded else {
            bail!(InvalidArgument, "{name} {}, and takes no adapter", role.work())
        };
        model.set_lora(source).await
    }

    /// Finds whatever is wrong with a request, so that errors come before a stream starts. A transcription has a `file`.
    pub async fn prepare(&self, endpoint: Endpoint, body: Value, file: Option<Upload>) -> Result<PreparedRequest<'_>> {
        let fields = Fields::new(body, String::new())?;
        let generator = self.loaded.generator();
        Ok(PreparedRequest(match (endpoint, &self.loaded, generator) {
            (Endpoint::Chat, _, Some(model)) => Work::Generation(model, chat::prepare(model, fields).await?.into()),
            #[cfg(feature = "native")]
            (Endpoint::Responses, _, Some(model)) => {
                Work::Response(model, responses::ResponseRequest::prepare(model, &self.memory, fields).await?.into())
            }
            (Endpoint::Completions, _, Some(model)) => {
                Work::Generation(model, completions::prepare(model, fields).await?.into())
            }
            (Endpoint::Prefill, _, Some(model)) => Work::Prefill(
                model,
                parts::prefixes(async || PrefillRequest::prepare(model, fields).await).await?.into(),
            ),
            (Endpoint::Embeddings, Loaded::Embedder(model), _) => Work::Embedding(
                model,
                parts::embeddings(async || EmbeddingRequest::prepare(model, fields).await).await?,
            ),
            (Endpoint::Rerank, Loaded::Classifier(model), _) => Work::Classification(
                model,
                parts::embeddings(async || ClassifierRequest::rerank(model, fields).await).await?,
            ),
            (Endpoint::Classify, Loaded::Classifier(model), _) => Work::Classification(
                model,
                parts::embeddings(async || ClassifierRequest::classify(model, fields).await).await?,
            ),
            (Endpoint::Transcriptions | Endpoint::Translations, Loaded::Transcriber(model), _) => {
                let translates = endpoint == Endpoint::Translations;
                Work::Transcription(
                    model,
                    parts::speech(async || TranscriptionRequest::prepare(model, fields, file, translates).await)
                        .await?
                        .into(),
                )
            }
            (Endpoint::Speech, Loaded::Speaker(model), _) => {
                Work::Synthesis(parts::speech(async || SpeechRequest::prepare(model, fields).await).await?.into())
            }
            (Endpoint::Clauses, Loaded::Speaker(model), _) => {
                Work::Done(parts::speech(async || speech::clauses(model, fields).await).await?)
            }
            (Endpoint::Tokenize | Endpoint::Detokenize | Endpoint::Count, loaded, _) => Work::Done(
                parts::tokens(async || tokens::answer(endpoint, loaded.text(), generator, fields).await).await?,
            ),
            _ => {
                let Self { name, role, .. } = self;
                bail!(InvalidArgument, "{name} {}, and {}; {}", role.work(), endpoint.refusal(), role.remedy())
            }
        }))
    }

    /// Emits chunks if the call streams, and returns the whole response. Dropping the future cancels it.
    pub async fn answer(&self, call: PreparedRequest<'_>, emit: impl FnMut(Delta)) -> Result<Value> {
        let emit = RefCell::new(emit);
        let mut emit = |delta| emit.borrow_mut()(delta);
        let mut emit_json = move |json| emit(Delta::Json(json));
        let progress = &mut move |loaded, total| emit(Delta::Progress { loaded, total });
        match call.0 {
            Work::Generation(model, generation) => generation.run(model, &self.name, progress, &mut emit_json).await,
            Work::Prefill(model, prefill) => parts::prefixes(async || prefill.run(model, progress).await).await,
            #[cfg(feature = "native")]
            Work::Response(model, response) => response.run(model, &self.name, &self.memory, &mut emit_json).await,
            Work::Embedding(model, embedding) => {
                parts::embeddings(async || embedding.run(model, &self.name, progress).await).await
            }
            Work::Classification(model, request) => {
                parts::embeddings(async || request.run(model, &self.name, progress).await).await
            }
            Work::Transcription(model, transcription) => {
                parts::speech(async || transcription.run(model, &mut emit_json).await).await
            }
            Work::Synthesis(synthesis) => parts::speech(async || synthesis.run(&mut emit).await).await,
            Work::Done(response) => Ok(response),
        }
    }

    /// Whether `prepare` may compile a grammar for this request.
    pub fn may_constrain(body: &Value) -> bool {
        chat::demand_of(body).is_ok_and(|demand| demand.schema.is_some() || demand.calls != lanecast_text::Calls::Free)
    }
}

impl Endpoint {
    fn refusal(self) -> &'static str {
        match self {
            Self::Chat | Self::Completions | Self::Prefill => "cannot generate text",
            #[cfg(feature = "native")]
            Self::Responses => Self::Chat.refusal(),
            Self::Embeddings => "makes no embeddings",
            Self::Transcriptions | Self::Translations => "cannot transcribe",
            Self::Speech | Self::Clauses => "cannot speak",
            Self::Rerank => "cannot rerank",
            Self::Classify => "cannot classify",
            Self::Tokenize | Self::Detokenize | Self::Count => "has no tokens",
        }
    }
}

fn now() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Another number at each call, even within one tick of a browser's clock. There it is no secret.
fn fresh_number() -> u64 {
    thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });
    RandomState::new().hash_one((now(), CALLS.replace(CALLS.get() + 1)))
}

/// Nine letters and digits, which is the only form of a call's id that Mistral's templates take.
fn fresh_id() -> String {
    let number = fresh_number();
    (0..9).filter_map(|place| char::from_digit((number / 36u64.pow(place) % 36) as u32, 36)).collect()
}
