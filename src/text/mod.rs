//! Between text and tokens: the tokenizer, the chat template and what a model says about sampling.

mod gguf;
mod stream;
mod template;
mod tokenizer;

use serde_json::Value;

use crate::error::{Code, Error, Result, error};
use crate::format::gguf::Metadata;
use crate::format::{Content, ModelFile};
use crate::source::{Location, MAX_TEXT};
pub(crate) use stream::TextStream;
use template::ChatTemplate;
pub use template::Message;
pub use tokenizer::Tokenizer;

const MAX_TOKENIZER: u64 = 128 << 20;

/// Tokens that end a turn. GGUF files often list only the end of the text.
const END_OF_TURN: [&str; 5] = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"];

/// The sampling that a model's authors recommend.
#[derive(Default)]
pub(crate) struct Defaults {
    pub temperature: Option<f64>,
    pub top_k: Option<f64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
}

/// Token ids to continue.
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// A reply starts a text of its own, where a continuation goes on with the prompt's.
    pub(crate) is_chat: bool,
}

impl Prompt {
    pub fn from_tokens(tokens: Vec<u32>) -> Self {
        Self { tokens, is_chat: false }
    }
}

/// A model can run on ids alone, so a missing tokenizer or template is an error only once it is needed.
pub struct Text {
    tokenizer: Result<Tokenizer>,
    template: Result<ChatTemplate>,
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
        end_tokens.extend(
            tokenizer.iter().flat_map(|tokenizer| END_OF_TURN.iter().filter_map(|text| tokenizer.special_id(text))),
        );
        let [bos, eos] = [id("bos")?, id("eos")?].map(|id| tokenizer.as_ref().ok()?.piece(id?));
        let template = ChatTemplate::new(metadata.text("tokenizer.chat_template")?, bos, eos);
        let default = |key: &str| metadata.number(&format!("general.sampling.{key}"));
        let defaults = Defaults {
            temperature: default("temp")?,
            top_k: default("top_k")?,
            top_p: default("top_p")?,
            min_p: default("min_p")?,
        };
        Ok(Self { tokenizer, template, end_tokens, defaults })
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
        let [bos, eos] =
            ["bos_token", "eos_token"].map(|key| settings[key].as_str().or(settings[key]["content"].as_str()));
        let source = match location.companion(path, "chat_template.jinja").await? {
            Some(file) => Some(file.read_text(MAX_TEXT).await?),
            None => default_template(&settings["chat_template"]).map(String::from),
        };
        let template = ChatTemplate::new(source.as_deref(), bos.map(String::from), eos.map(String::from));

        let generation = json("generation_config.json").await?;
        let mut end_tokens = Vec::from_iter(eos.and_then(|eos| tokenizer.as_ref().ok()?.id(eos)));
        for config in [&generation, &json("config.json").await?, &json("genai_config.json").await?["model"]] {
            let ids = &config["eos_token_id"];
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            end_tokens.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        let [temperature, top_k, top_p, min_p] =
            ["temperature", "top_k", "top_p", "min_p"].map(|key| generation[key].as_f64());
        let temperature = if generation["do_sample"] == false { Some(0.0) } else { temperature };
        Ok(Self { tokenizer, template, end_tokens, defaults: Defaults { temperature, top_k, top_p, min_p } })
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().map_err(Error::clone)
    }

    /// Raw text, after a BOS token if the tokenizer adds one.
    pub fn prompt(&self, text: &str) -> Result<Prompt> {
        let tokenizer = self.tokenizer()?;
        Ok(Prompt::from_tokens([tokenizer.start(), &tokenizer.encode(text)?].concat()))
    }

    /// The conversation in the model's own template, up to where the assistant's reply starts.
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Prompt> {
        if messages.is_empty() {
            return Err(Error::new(Code::InvalidArgument, "there are no messages"));
        }
        let tokenizer = self.tokenizer()?;
        let text = self.template.as_ref().map_err(Error::clone)?.render(messages)?;
        Ok(Prompt { tokens: tokenizer.encode(&text)?, is_chat: true })
    }
}

/// `chat_template` is a string, or a list of named ones.
fn default_template(entry: &Value) -> Option<&str> {
    let named = || entry.as_array()?.iter().find(|template| template["name"] == "default")?["template"].as_str();
    entry.as_str().or_else(named)
}
