//! What a model's files say to do with a text before its network gets it: prompts, lower case and truncation.

use lanecast_base::{Result, bail, ensure};
use lanecast_io::source::Location;
use lanecast_nn::Keys;
use lanecast_text::{MessageForm, Truncation};
use serde_json::Value as Json;

/// What models call their prompt for documents.
const DOCUMENT: [&str; 3] = ["document", "passage", "corpus"];

#[derive(Default)]
pub struct InputSettings {
    /// Each with its name.
    pub(super) prompts: Vec<(String, String)>,
    /// For a text that names none.
    pub default_prompt: String,
    /// Whether the pooling would have to leave a prompt out.
    pub(super) excludes_prompts: bool,
    /// How many of an embedding's elements are kept, if not all.
    pub truncate_dim: Option<usize>,
    lowercases: bool,
    max_tokens: Option<usize>,
    truncates_left: bool,
    /// Whether each input goes through the chat template.
    pub is_message: bool,
    pub message_form: MessageForm,
}

impl InputSettings {
    /// From the files beside the one at `model`. One that is absent has no keys.
    pub async fn read(model: &str, location: &Location) -> Result<Self> {
        let file = async |name| Result::<_>::Ok(Keys::json(name, &location.companion_json(model, name).await?));
        let network = file("sentence_bert_config.json").await?;
        let tokenizer = file("tokenizer_config.json").await?;
        let keys = file("config_sentence_transformers.json").await?;
        let listed = keys.at("prompts")?;
        let prompt = |name: &str| Ok((name.into(), listed.or(name, String::new())?));
        let default_name = keys.get::<String>("default_prompt_name")?;
        // A tokenizer with no limit has 1e30.
        let max_tokens = network.get::<f64>("max_seq_length")?.or(tokenizer.get("model_max_length")?);
        let variables = network.at("processing_kwargs")?.get::<Json>("chat_template")?;
        let modalities = network.at("modality_config")?;
        let format = modalities.at("message")?.get::<String>("format")?;
        Ok(Self {
            prompts: listed.names().into_iter().map(prompt).collect::<Result<_>>()?,
            default_prompt: default_name.map_or(Ok(String::new()), |name| listed.need(&name))?,
            excludes_prompts: false,
            truncate_dim: keys.has("truncate_dim").then(|| keys.count("truncate_dim", usize::MAX)).transpose()?,
            lowercases: network.or("do_lower_case", false)?,
            max_tokens: max_tokens.map(|tokens| tokens as usize).filter(|&tokens| tokens > 0),
            truncates_left: tokenizer.get::<String>("truncation_side")?.is_some_and(|side| side == "left"),
            is_message: modalities.has("message"),
            message_form: MessageForm {
                variables: variables.and_then(|it| it.as_object().cloned()).unwrap_or_default(),
                has_parts: format.is_some_and(|format| format == "structured"),
            },
        })
    }

    /// `query` and `document` are empty where the model has no such prompt, so that an app can ask any model for them.
    pub fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let find = |name: &str| self.prompts.iter().find(|(own, _)| own == name).map(|(_, prompt)| &prompt[..]);
        let prompt = match name {
            None => &self.default_prompt,
            Some("query") => find("query").unwrap_or_default(),
            Some("document") => DOCUMENT.into_iter().filter_map(find).find(|it| !it.is_empty()).unwrap_or_default(),
            Some(name) => match find(name) {
                Some(prompt) => prompt,
                None => {
                    let own = self.prompts.iter().map(|(own, _)| &own[..]);
                    let others = own.filter(|own| !["query", "document"].contains(own));
                    let names = Vec::from_iter(["query", "document"].into_iter().chain(others)).join(", ");
                    bail!(InvalidArgument, "prompt_name: the model has no prompt {name:?}; it takes {names}");
                }
            },
        };
        ensure!(
            prompt.is_empty() || !self.excludes_prompts,
            UnsupportedArchitecture,
            "leaving a prompt out of the pooling (include_prompt) is not supported"
        );
        Ok(prompt)
    }

    /// What the tokenizer gets for `text`.
    pub fn input(&self, prompt: &str, text: &str) -> String {
        let text = [prompt, text].concat();
        if self.lowercases { text.to_lowercase() } else { text }
    }

    /// That of sentence-transformers, if any is wanted, for a network that takes `context` tokens.
    pub fn truncation(&self, is_wanted: bool, context: usize) -> Truncation {
        let tokens = self.max_tokens.unwrap_or(context).min(context);
        if is_wanted { Truncation { tokens, is_left: self.truncates_left } } else { Truncation::NONE }
    }
}
