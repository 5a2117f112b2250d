//! Between text and tokens: the tokenizer, the chat template and what a model says about sampling.

mod attachments;
mod chat;
mod gguf;
mod python;
mod reply;
mod stream;
mod template;
mod tokenizer;

use serde_json::Value;

use crate::error::{Error, Result, error};
use crate::format::gguf::Metadata;
use crate::format::{Content, ModelFile};
use crate::source::{Location, MAX_TEXT};
pub use attachments::Files;
pub(crate) use attachments::{Attachment, Attachments, Insertion, Marks, Passage};
pub use chat::Message;
pub(crate) use chat::{Conversation, text_part};
pub(crate) use reply::{Calls, Demand, Reader, ReplyForm, Segment};
pub(crate) use stream::TextStream;
use template::ChatTemplate;
pub use tokenizer::Tokenizer;

const MAX_TOKENIZER: u64 = 128 << 20;

/// Tokens that end a turn. A model's files often list only the end of the text.
const END_OF_TURN: [&str; 8] = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
];

/// The names of special tokens in GGUF, with its own spelling of one, and in a template.
const GGUF_ROLES: [(&str, &str); 6] =
    [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("seperator", "sep"), ("padding", "pad"), ("mask", "mask")];

/// The sampling that a model's authors recommend.
#[derive(Default)]
pub(crate) struct Defaults {
    pub temperature: Option<f64>,
    pub top_k: Option<f64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
}

/// Stands for a client. Nothing that was computed in one scope is reused in another, where the time or the tokens that
/// it saves would tell what it was.
pub(crate) type Scope = [u8; 32];

/// Token ids to continue.
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// A reply starts a text of its own, where a continuation goes on with the prompt's.
    pub(crate) is_chat: bool,
    pub(crate) attachments: Attachments,
    pub(crate) scope: Scope,
}

impl Prompt {
    pub fn from_tokens(tokens: Vec<u32>) -> Self {
        Self { tokens, is_chat: false, attachments: Attachments::default(), scope: Scope::default() }
    }

    /// With `start` before it, unless it is there already.
    pub(crate) fn after(mut self, start: &[u32]) -> Self {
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
    template: Result<ChatTemplate>,
    /// Some models have a second one, for conversations with tools.
    tool_template: Option<Result<ChatTemplate>>,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) defaults: Defaults,
}

impl Text {
    pub(crate) async fn of(file: &ModelFile, location: &Location) -> Result<Self> {
        match &file.content {
            Content::Gguf(gguf) => Self::from_gguf(&gguf.metadata),
            _ => Self::beside(&file.path, location).await,
        }
    }

    fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let tokenizer = gguf::tokenizer(metadata);
        let id = |role: &str| metadata.count(&format!("tokenizer.ggml.{role}_token_id"));
        let mut end_tokens: Vec<_> = [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().collect();
        end_tokens.extend(ends_of_turns(&tokenizer));
        let mut tokens = Vec::new();
        for (in_gguf, role) in GGUF_ROLES {
            let piece = id(in_gguf).ok().flatten().and_then(|id| tokenizer.as_ref().ok()?.piece(id));
            tokens.extend(piece.map(|piece| (format!("{role}_token"), piece.into())));
        }
        let template = ChatTemplate::new(metadata.text("tokenizer.chat_template")?, &tokens);
        let for_tools = metadata.text("tokenizer.chat_template.tool_use")?;
        let tool_template = for_tools.map(|source| ChatTemplate::new(Some(source), &tokens));
        let default = |key: &str| metadata.number(&format!("general.sampling.{key}"));
        let defaults = Defaults {
            temperature: default("temp")?,
            top_k: default("top_k")?,
            top_p: default("top_p")?,
            min_p: default("min_p")?,
        };
        Ok(Self { tokenizer, template, tool_template, end_tokens, defaults })
    }

    /// From the files beside the one at `path`.
    pub(crate) async fn beside(path: &str, location: &Location) -> Result<Self> {
        let json = async |name| location.companion_json(path, name).await.map(Option::unwrap_or_default);
        let tokenizer = match location.companion(path, "tokenizer.json").await? {
            Some(file) => {
                Tokenizer::from_json(&file.read_text(MAX_TOKENIZER).await?).map_err(|error| error.within(file.name()))
            }
            None => Err(error!(NotFound, "tokenizer.json was not found in {}", location.name())),
        };

        let settings = json("tokenizer_config.json").await?;
        let mut tokens = special_tokens(&settings);
        if settings["eos_token"].is_null() {
            tokens.extend(special_tokens(&json("special_tokens_map.json").await?));
        }
        let (source, for_tools) = template_sources(path, location, &settings).await?;
        let template = ChatTemplate::new(source.as_deref(), &tokens);
        let tool_template = for_tools.map(|source| ChatTemplate::new(Some(&source), &tokens));

        let (generation, config) = (json("generation_config.json").await?, json("config.json").await?);
        let eos = tokens.iter().find(|(role, _)| role == "eos_token");
        let mut end_tokens = Vec::from_iter(eos.and_then(|(_, eos)| tokenizer.as_ref().ok()?.id(eos)));
        end_tokens.extend(ends_of_turns(&tokenizer));
        for config in [&generation, &config, &config["text_config"], &json("genai_config.json").await?["model"]] {
            let ids = &config["eos_token_id"];
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            end_tokens.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        let [temperature, top_k, top_p, min_p] =
            ["temperature", "top_k", "top_p", "min_p"].map(|key| generation[key].as_f64());
        let temperature = if generation["do_sample"] == false { Some(0.0) } else { temperature };
        let defaults = Defaults { temperature, top_k, top_p, min_p };
        Ok(Self { tokenizer, template, tool_template, end_tokens, defaults })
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

fn ends_of_turns(tokenizer: &Result<Tokenizer>) -> impl Iterator<Item = u32> {
    tokenizer.iter().flat_map(|tokenizer| END_OF_TURN.iter().filter_map(|text| tokenizer.id(text)))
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
    let entry = match &settings["chat_template"] {
        Value::Null => &location.companion_json(path, "chat_template.json").await?.unwrap_or_default()["chat_template"],
        entry => entry,
    };
    let named = |name: &str| entry.as_array()?.iter().find(|template| template["name"] == name)?["template"].as_str();
    Ok((entry.as_str().or(named("default")).map(String::from), named("tool_use").map(String::from)))
}
