//! Makes a prompt of a conversation, and tells what form the reply to it will take.

use std::sync::OnceLock;

use lanecast_base::{Error, Result, bail, ensure, error};
use serde_json::{Map, Value, json};

use super::contents::Contents;
use super::guard::Guard;
use super::reply::harmony::{self, Section};
use super::reply::{CallProbe, Reasoning, ReplyForm, Syntax, Tool};
use super::template::{ChatTemplate, dumps};
use super::{Escaped, Files, MediaTokens, Text};

/// Shows where a message that is to be continued ends. A template that trims drops its space.
const CONTINUE_HERE: &str = "\u{fdd0}\u{fdd2} ";

/// One turn of a conversation.
#[derive(Clone, Debug)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// Its text.
    pub content: String,
    #[doc(hidden)]
    pub files: Files,
}

impl Message {
    /// Instructions for the model, at the start of a conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content.into())
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content.into())
    }

    /// An earlier reply of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content.into())
    }

    /// Puts an image before the text. `file` is the bytes of a PNG, a JPEG or the like.
    pub fn with_image(mut self, file: Vec<u8>) -> Self {
        self.files.images.push(file);
        self
    }

    /// Puts a recording before the text, after any images. `file` is the bytes of a WAV, an MP3 or the like.
    pub fn with_audio(mut self, file: Vec<u8>) -> Self {
        self.files.audio.push(file);
        self
    }

    fn new(role: &str, content: String) -> Self {
        Self { role: role.into(), content, files: Files::default() }
    }
}

/// In the shapes that transformers gives a template: OpenAI's, with each call's `arguments` an object, and each
/// `content` a string unless it has files.
#[derive(Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// More for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Those of the `{"type": "image"}` and `{"type": "audio"}` parts.
    pub files: Files,
    /// The reply goes on with the last message, and has no turn of its own.
    pub continues: bool,
}

impl Conversation {
    /// Of all its text, as JSON.
    pub fn bytes(&self) -> usize {
        self.messages.iter().chain(&self.tools).chain(self.variables.values()).map(|it| it.to_string().len()).sum()
    }

    /// Shows the model the schema of its reply. That goes after the user's last message, where every template
    /// has room for it and no cached system prompt changes.
    pub fn ask_for(&mut self, schema: Value) {
        let text = schema_request(schema);
        let last = self.messages.iter().rposition(|message| message["role"] == "user").unwrap_or(0);
        match self.messages.get_mut(last).map(|message| &mut message["content"]) {
            Some(Value::String(content)) => *content += &text,
            Some(Value::Array(parts)) if !text.is_empty() => parts.push(text_part(&text)),
            _ => {}
        }
    }

    /// A message's files come before its text.
    pub fn of(messages: &[Message]) -> Self {
        let mut all = Self::default();
        for Message { role, content, files: Files { images, audio } } in messages {
            let kinds = images.iter().map(|_| "image").chain(audio.iter().map(|_| "audio"));
            let parts: Vec<_> = kinds.map(|kind| json!({"type": kind})).chain([text_part(content)]).collect();
            let content = if parts.len() == 1 { content.as_str().into() } else { Value::from(parts) };
            all.messages.push(json!({"role": role, "content": content}));
            all.files.images.extend(images.clone());
            all.files.audio.extend(audio.clone());
        }
        all
    }
}

/// A template, and what rendering it has shown. That is found out once, when a request first needs it, so that a load
/// does not wait for it.
pub(super) struct ProbedTemplate {
    pub template: ChatTemplate,
    contents: OnceLock<Contents>,
    syntax: OnceLock<Option<Syntax>>,
}

impl ProbedTemplate {
    /// `tokens` are the special tokens by their roles, such as `bos_token`.
    pub fn new(source: Option<&str>, tokens: &[(String, String)]) -> Result<Self> {
        Ok(Self { template: ChatTemplate::new(source, tokens)?, contents: OnceLock::new(), syntax: OnceLock::new() })
    }

    /// Of its tool calls. `ends` are the tokens that end a reply.
    fn syntax(&self, ends: Vec<&str>) -> Option<Syntax> {
        self.syntax.get_or_init(|| Syntax::of(&CallProbe { template: &self.template, ends })).clone()
    }
}

impl Text {
    /// Gives the errors that the template has for these messages, which have no files.
    pub fn check_chat(&self, messages: &[Message]) -> Result<()> {
        self.converse(Conversation::of(messages), &[]).map(drop)
    }

    /// The prompt's text. `media` are for the kinds of files that it has.
    pub fn converse(&self, conversation: Conversation, media: &[MediaTokens]) -> Result<(Escaped, ReplyForm)> {
        let Conversation { mut messages, mut tools, mut variables, continues, .. } = conversation;
        ensure!(!messages.is_empty(), InvalidArgument, "there are no messages");
        let tokenizer = self.tokenizer()?;
        let uses_tools = !tools.is_empty()
            || messages.iter().any(|message| message["role"] == "tool" || message["tool_calls"].is_array());
        let chat = self.tool_chat.as_ref().filter(|_| uses_tools).unwrap_or(&self.chat);
        let chat = chat.as_ref().map_err(Error::clone)?;
        let template = &chat.template;

        let is_harmony = harmony::is_used_by(template);
        if is_harmony {
            harmony::adapt(&mut messages, &mut tools)?;
        }
        let unknown = || error!(ChatTemplate, "the model's chat template has no tools, or none in a known syntax");
        let ends = self.end_tokens.iter().filter_map(|&end| tokenizer.piece(end));
        let syntax =
            (uses_tools && !is_harmony).then(|| chat.syntax(ends.collect()).ok_or_else(unknown)).transpose()?;
        let offered = tools.iter().map(|tool| Tool::new(&tool["function"])).collect();
        let continued = messages.last().filter(|_| continues).map(|last| last["content"].to_string());

        let guard = Guard::new(tokenizer, &template.source, media.iter().map(|tokens| tokens.placeholder).collect());
        let [mut messages, tools] = [messages, tools].map(|all| Vec::from_iter(all.iter().map(|it| guard.protect(it))));
        for (_, value) in variables.iter_mut().filter(|(name, _)| !name.ends_with("_token")) {
            *value = guard.protect(value);
        }
        if let Some(last) = messages.last_mut().filter(|_| continues) {
            mark_end(&mut last["content"])?;
            variables.insert("add_generation_prompt".into(), false.into());
        }
        if let Some(syntax) = syntax.as_ref().filter(|_| !template.mentions("tool_calls")) {
            messages.iter_mut().try_for_each(|message| spell_calls(message, syntax))?;
        }
        chat.contents.get_or_init(|| Contents::probe(template)).shape(&mut messages, media);
        let text = match tools.is_empty() {
            true => render(template, &variables, &messages, &[])?,
            false if syntax == Some(Syntax::Phi) => render(template, &variables, &with_tools(messages, &tools)?, &[])?,
            false => {
                let text = render(template, &variables, &messages, &tools)?;
                let is_ignored = render(template, &variables, &messages, &[]).is_ok_and(|without| without == text);
                ensure!(!is_ignored, ChatTemplate, "the model's chat template ignores the tools");
                text
            }
        };
        let text = guard.settle(if continues { up_to_end(&text)? } else { &text });
        let mut form =
            ReplyForm { syntax: syntax.filter(|_| !tools.is_empty()), tools: offered, ..ReplyForm::default() };
        match continued {
            _ if is_harmony => form.harmony = Some(if continues { Section::Text } else { Section::Header }),
            Some(message) => form.reasoning = Reasoning::within(template, &message),
            None => form.reasoning = Reasoning::after(template, &text),
        }
        Ok((Escaped(text), form))
    }
}

fn mark_end(content: &mut Value) -> Result<()> {
    let text = match content {
        Value::Array(parts) => parts.iter_mut().rev().find_map(|part| part.get_mut("text")),
        text => Some(text),
    };
    let Some(Value::String(text)) = text else { bail!(InvalidArgument, "the last message has no text to continue") };
    *text += CONTINUE_HERE;
    Ok(())
}

fn up_to_end(text: &str) -> Result<&str> {
    let dropped = || error!(ChatTemplate, "the model's chat template drops the message that is to be continued");
    let (before, after) = text.rsplit_once(CONTINUE_HERE.trim_end()).ok_or_else(dropped)?;
    Ok(if after.starts_with(' ') { before } else { before.trim_end() })
}

fn render(template: &ChatTemplate, more: &Map<String, Value>, messages: &[Value], tools: &[Value]) -> Result<String> {
    let mut variables = more.clone();
    variables.insert("messages".into(), messages.into());
    if !tools.is_empty() {
        variables.insert("tools".into(), tools.into());
    }
    template.render(variables)
}

/// What follows a user's message, to show the model the JSON schema of its reply.
pub fn schema_request(mut schema: Value) -> String {
    // A small model would copy it.
    schema.as_object_mut().map(|keywords| keywords.shift_remove("$schema"));
    let schema = schema.to_string();
    // Small models choose worse from a bare `enum` once they have seen it as a schema.
    let has_meanings = ["\"properties\":", "\"description\":"].iter().any(|keyword| schema.contains(keyword));
    if has_meanings {
        format!("\n\nGive your answer as JSON that matches this JSON schema:\n{schema}")
    } else {
        String::new()
    }
}

pub fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// Some templates would drop earlier calls: they expect them in the content, as the model wrote them.
fn spell_calls(message: &mut Value, syntax: &Syntax) -> Result<()> {
    let Some(calls) = message["tool_calls"].as_array() else { return Ok(()) };
    let calls = syntax.write(calls.iter().map(|call| &call["function"]))?;
    message["content"] = format!("{}{calls}", message["content"].as_str().unwrap_or_default()).into();
    Ok(())
}

/// Phi-4-mini's template takes the tools as text, from the system message.
fn with_tools(mut messages: Vec<Value>, tools: &[Value]) -> Result<Vec<Value>> {
    if messages[0]["role"] != "system" {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    messages[0]["tools"] = dumps(&tools.iter().map(|tool| tool["function"].clone()).collect())?.into();
    Ok(messages)
}
