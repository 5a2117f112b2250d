//! Between text and tokens. [`Text`] is what a model's files say about that: its [`Tokenizer`], its chat template, its
//! end tokens and its defaults for sampling.
//!
//! One turn of a chat passes through this crate twice:
//!
//! 1. [`Text::converse`] renders a [`Conversation`] with the chat template, and tells the [`ReplyForm`] to expect.
//!    [`Text::insert`] tokenizes the result, with room for the embeddings of images and recordings.
//! 2. A [`TextStream`] turns the reply's tokens into whole characters, and a [`ReplyReader`] parts those into
//!    reasoning, text and tool calls.

mod attachments;
mod chat;
mod contents;
mod defaults;
mod embeddings;
mod ends;
mod gguf;
mod guard;
mod input_template;
mod lessons;
mod reply;
mod stream;
mod template;
mod tokenizer;
pub mod unicode;

pub use attachments::{Attachment, Attachments, Escaped, Files, Insertion, MediaTokens, Passage};
use chat::ProbedTemplate;
pub use chat::{Conversation, Message, schema_request, text_part};
pub use defaults::GenerationConfig;
pub use embeddings::Embeddings;
pub use input_template::{InputTemplate, MessageForm, TemplateInput};
use lanecast_base::{Error, Result, ensure, error, parts};
use lanecast_io::format::gguf::Metadata;
use lanecast_io::format::{Content, ModelFile};
use lanecast_io::source::{Location, MAX_TEXT};
pub use lessons::Lesson;
pub use reply::{Calls, Demand, ReplyForm, ReplyPart, ReplyReader};
use serde_json::Value;
pub use stream::TextStream;
use tokenizer::Charsmap;
pub use tokenizer::{Encoding, Tokenizer, Truncation};

const MAX_TOKENIZER: u64 = 128 << 20;

/// Each with the JSON pointers of its settings and of its `eos_token_id`.
const GENERATION_FILES: [(&str, [&str; 2]); 3] =
    [("generation_config.json", ["", ""]), ("genai_config.json", ["/search", "/model"]), ("config.json", ["", ""])];

/// The names of special tokens in GGUF, with its own spelling of one, and in a template.
const GGUF_ROLES: [(&str, &str); 6] =
    [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("seperator", "sep"), ("padding", "pad"), ("mask", "mask")];

/// Stands for a client. Nothing that was computed in one scope is reused in another, where the time or the tokens that
/// it saves would tell what it was.
pub type CacheScope = [u8; 32];

/// Token ids to continue.
#[derive(Clone)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// A reply starts a text of its own, where a continuation goes on with the prompt's.
    pub is_chat: bool,
    pub attachments: Attachments,
    pub scope: CacheScope,
}

impl Prompt {
    pub fn from_tokens(tokens: Vec<u32>) -> Self {
        Self { tokens, is_chat: false, attachments: Attachments::default(), scope: CacheScope::default() }
    }

    /// With `start` before it, unless it is there already.
    pub fn after(mut self, start: &[u32]) -> Self {
        let is_attachment_first = self.attachments.runs.first().is_some_and(|run| run.start == 0);
        if is_attachment_first || !self.tokens.starts_with(start) {
            self.tokens.splice(..0, start.iter().copied());
            self.attachments.runs.iter_mut().for_each(|run| run.start += start.len());
        }
        self
    }
}

/// A model can run on ids alone, so a missing tokenizer or template is an error only once it is needed.
pub struct Text {
    tokenizer: Result<Tokenizer>,
    chat: Result<ProbedTemplate>,
    /// Some models have a second template, for conversations with tools.
    tool_chat: Option<Result<ProbedTemplate>>,
    pub end_tokens: Vec<u32>,
    pub defaults: GenerationConfig,
}

impl Text {
    pub async fn of(file: &ModelFile, location: &Location) -> Result<Self> {
        match &file.content {
            Content::Gguf(gguf) => parts::gguf(async || Self::from_gguf(&gguf.metadata).await).await,
            Content::Safetensors(_) => parts::safetensors(async || Self::beside(&file.path, location).await).await,
            Content::Onnx(_) => parts::onnx(async || Self::beside(&file.path, location).await).await,
        }
    }

    async fn from_gguf(metadata: &Metadata) -> Result<Self> {
        if metadata.numbers(gguf::CHARSMAP).is_ok_and(|table| table.is_some()) {
            Charsmap::load_code().await?;
        }
        let tokenizer = gguf::tokenizer(metadata);
        let id = |role: &str| metadata.count(&format!("tokenizer.ggml.{role}_token_id"));
        let end_tokens = ends::of_gguf(metadata, tokenizer.as_ref().ok())?;
        let mut tokens = Vec::new();
        for (in_gguf, role) in GGUF_ROLES {
            let piece = id(in_gguf)?.and_then(|id| tokenizer.as_ref().ok()?.piece(id));
            tokens.extend(piece.map(|piece| (format!("{role}_token"), piece.into())));
        }
        let chat = ProbedTemplate::new(metadata.text("tokenizer.chat_template")?, &tokens);
        let for_tools = metadata.text("tokenizer.chat_template.tool_use")?;
        let tool_chat = for_tools.map(|source| ProbedTemplate::new(Some(source), &tokens));
        let defaults = GenerationConfig::from_gguf(metadata)?;
        Ok(Self { tokenizer, chat, tool_chat, end_tokens, defaults })
    }

    /// From the files beside the one at `path`.
    pub async fn beside(path: &str, location: &Location) -> Result<Self> {
        let json = |name| location.companion_json(path, name);
        let tokenizer = match location.companion(path, "tokenizer.json").await? {
            Some(file) => {
                let json = file.read_text(MAX_TOKENIZER).await?;
                if json.contains("precompiled_charsmap") {
                    Charsmap::load_code().await?;
                }
                Tokenizer::from_json(&json).map_err(|error| error.within(file.name()))
            }
            None => match location.companion(path, "vocab.txt").await? {
                Some(file) => {
                    let read = async || {
                        let lines = file.read_text(MAX_TOKENIZER).await?;
                        let [settings, added] =
                            [json("tokenizer_config.json").await?, json("added_tokens.json").await?];
                        Ok(Tokenizer::from_vocab_txt(&lines, &settings, &added))
                    };
                    parts::embeddings(read).await?.map_err(|error| error.within(file.name()))
                }
                None => Err(error!(NotFound, "tokenizer.json was not found in {}", location.name())),
            },
        };

        let settings = json("tokenizer_config.json").await?;
        let mut tokens = special_tokens(&settings);
        if settings["eos_token"].is_null() {
            tokens.extend(special_tokens(&json("special_tokens_map.json").await?));
        }
        let (source, for_tools) = template_sources(path, location, &settings).await?;
        let chat = ProbedTemplate::new(source.as_deref(), &tokens);
        let tool_chat = for_tools.as_deref().map(|source| ProbedTemplate::new(Some(source), &tokens));

        let eos = tokens.iter().find(|(role, _)| role == "eos_token");
        let mut end_tokens = Vec::from_iter(eos.and_then(|(_, eos)| tokenizer.as_ref().ok()?.id(eos)));
        if let Ok(tokenizer) = &tokenizer {
            end_tokens.extend(source.iter().chain(&for_tools).flat_map(|source| ends::of_template(source, tokenizer)));
        }
        let mut defaults = None;
        // The first that is there says how to generate.
        for (name, [with_settings, with_ends]) in GENERATION_FILES {
            let config = json(name).await?;
            for part in [config.pointer(with_ends), Some(&config["text_config"])].into_iter().flatten() {
                end_tokens.extend(ends::of_config(part).map_err(|error| error.within(name))?);
            }
            if let Some(settings) = config.pointer(with_settings).filter(|it| defaults.is_none() && !it.is_null()) {
                defaults = Some(GenerationConfig::from_json(settings).map_err(|error| error.within(name))?);
            }
        }
        let defaults = defaults.unwrap_or_default();
        Ok(Self { tokenizer, chat, tool_chat, end_tokens, defaults })
    }

    /// For a model that was trained on bare prompts: if it has no template, its messages are only joined.
    pub fn allow_bare_chat(&mut self) {
        const JOINED: &str = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}";
        if let (Err(_), Ok(tokenizer)) = (&self.chat, &self.tokenizer) {
            let bos = tokenizer.start().first().and_then(|&id| tokenizer.piece(id)).unwrap_or_default();
            self.chat = ProbedTemplate::new(Some(JOINED), &[("bos_token".into(), bos.into())]);
        }
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().map_err(Error::clone)
    }

    /// Raw text, after a BOS token if the tokenizer adds one and the text has none.
    pub fn prompt(&self, text: &str) -> Result<Prompt> {
        let tokenizer = self.tokenizer()?;
        Ok(Prompt::from_tokens(tokenizer.encode(text)?).after(tokenizer.start()))
    }
}

/// Roles such as `bos_token`, each with its text.
fn special_tokens(settings: &Value) -> Vec<(String, String)> {
    let named = settings.as_object().into_iter().flatten().filter(|(role, _)| role.ends_with("_token"));
    let extra = ["extra_special_tokens", "model_specific_special_tokens"].map(|key| settings[key].as_object());
    let all = named.chain(extra.into_iter().flatten().flatten());
    all.filter_map(|(role, token)| Some((role.clone(), token.as_str().or(token["content"].as_str())?.into()))).collect()
}

/// The default template and the one for tools, from wherever a version of transformers saved them.
async fn template_sources(
    path: &str,
    location: &Location,
    settings: &Value,
) -> Result<(Option<String>, Option<String>)> {
    let read = async |name| match location.companion(path, name).await? {
        Some(file) => file.read_text(MAX_TEXT).await.map(Some),
        None => Ok(None),
    };
    if let Some(source) = read("chat_template.jinja").await? {
        return Ok((Some(source), read("additional_chat_templates/tool_use.jinja").await?));
    }
    // A processor has a template of its own, which may know no tools.
    let own = &settings["chat_template"];
    let has_file = own.is_null() || settings["processor_class"].is_string();
    let file = if has_file { location.companion_json(path, "chat_template.json").await? } else { Value::Null };
    let (entry, other) = file.get("chat_template").map_or((own, None), |entry| (entry, own.as_str()));
    let named = |name: &str| entry.as_array()?.iter().find(|template| template["name"] == name)?["template"].as_str();
    Ok((entry.as_str().or(named("default")).map(String::from), named("tool_use").or(other).map(String::from)))
}

/// Refuses a text that is far too long for the context, since tokenizing it would keep all others waiting.
pub fn check_length(bytes: usize, context: usize) -> Result<()> {
    let limit = most_bytes(context);
    ensure!(bytes <= limit, ContextOverflow, "the text has {bytes} bytes; with this context the limit is {limit}");
    Ok(())
}

/// Prose has about 4 bytes to a token. Up to a mebibyte, the count of tokens is quick and tells more.
fn most_bytes(tokens: usize) -> usize {
    tokens.saturating_mul(8).saturating_add(1 << 20)
}
