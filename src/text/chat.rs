//! Makes a prompt of a conversation, and tells what form the reply to it will take.

use serde_json::{Map, Value, json};

use super::python::dumps;
use super::reply::{ReplyForm, Syntax, Thought, Tool, ToolCall};
use super::template::ChatTemplate;
use super::{Marks, Text};
use crate::error::{Error, Result, ensure, error};

#[derive(Clone, Debug)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Files: PNG, JPEG or WebP.
    pub images: Vec<Vec<u8>>,
}

/// In the shapes that transformers gives a template: OpenAI's, with each call's `arguments` an object, and each
/// `content` a string unless it has images.
#[derive(Default)]
pub(crate) struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// More for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// The file of each `{"type": "image"}` part, in order.
    pub images: Vec<Vec<u8>>,
}

impl Conversation {
    /// A message's images come before its text.
    pub fn of(messages: &[Message]) -> Self {
        let message = |Message { role, content, images }: &Message| {
            let parts = images.iter().map(|_| json!({"type": "image"})).chain([text_part(content)]);
            json!({"role": role, "content": if images.is_empty() { content.as_str().into() } else { parts.collect::<Value>() }})
        };
        let images = messages.iter().flat_map(|message| message.images.clone()).collect();
        Self { messages: messages.iter().map(message).collect(), images, ..Self::default() }
    }
}

impl Text {
    /// Gives the errors that the template has for the text of these messages.
    pub fn check_chat(&self, messages: &[Message]) -> Result<()> {
        let plain: Vec<_> = messages.iter().map(|it| Message { images: Vec::new(), ..it.clone() }).collect();
        self.tokenizer()?.encode(&self.converse(Conversation::of(&plain), None)?.0).map(drop)
    }

    /// The prompt's text. `marks` are for a conversation that has images.
    pub(crate) fn converse(&self, conversation: Conversation, marks: Option<Marks>) -> Result<(String, ReplyForm)> {
        let Conversation { mut messages, tools, variables, .. } = conversation;
        ensure!(!messages.is_empty(), InvalidArgument, "there are no messages");
        let tokenizer = self.tokenizer()?;
        let uses_tools = !tools.is_empty()
            || messages.iter().any(|message| message["role"] == "tool" || message["tool_calls"].is_array());
        let template = self.tool_template.as_ref().filter(|_| uses_tools).unwrap_or(&self.template);
        let template = template.as_ref().map_err(Error::clone)?;

        let unknown = || error!(ChatTemplate, "the model's chat template has no tools, or none in a known syntax");
        let syntax = uses_tools.then(|| Syntax::of(template).ok_or_else(unknown)).transpose()?;
        if let Some(syntax) = syntax.filter(|_| !template.mentions("tool_calls")) {
            messages.iter_mut().for_each(|message| spell_calls(message, syntax));
        }
        shape_contents(&mut messages, template, marks);
        let text = match tools.is_empty() {
            true => render(template, &variables, &messages, &[])?,
            false if syntax == Some(Syntax::Phi) => render(template, &variables, &with_tools(messages, &tools), &[])?,
            false => {
                let text = render(template, &variables, &messages, &tools)?;
                let is_ignored = render(template, &variables, &messages, &[]).is_ok_and(|without| without == text);
                ensure!(!is_ignored, ChatTemplate, "the model's chat template ignores the tools");
                text
            }
        };
        let form = ReplyForm {
            thought: Thought::of(template, tokenizer, &text),
            syntax: syntax.filter(|_| !tools.is_empty()),
            tools: tools.iter().map(|tool| Tool::new(&tool["function"])).collect(),
        };
        Ok((text, form))
    }
}

fn render(template: &ChatTemplate, more: &Map<String, Value>, messages: &[Value], tools: &[Value]) -> Result<String> {
    let mut variables = more.clone();
    variables.insert("messages".into(), messages.into());
    if !tools.is_empty() {
        variables.insert("tools".into(), tools.into());
    }
    template.render(variables)
}

fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// Some templates know only lists of parts, and some only strings, in which an image must then be spelled out.
fn shape_contents(messages: &mut [Value], template: &ChatTemplate, marks: Option<Marks>) {
    const PROBE: &str = "Is this shown?";
    let shows = |content: Value, sought: &str| {
        let text = render(template, &Map::new(), &[json!({"role": "user", "content": content})], &[]);
        text.is_ok_and(|text| text.contains(sought))
    };
    let needs_parts =
        template.mentions("image") && !shows(PROBE.into(), PROBE) && shows(json!([text_part(PROBE)]), PROBE);
    let spelled = marks.filter(|marks| !shows(json!([{"type": "image"}, text_part(PROBE)]), marks.placeholder));
    for content in messages.iter_mut().map(|message| &mut message["content"]) {
        if let Some((parts, Marks { placeholder, around: [before, after] })) = content.as_array().zip(spelled) {
            let image = [before, placeholder, after].concat();
            *content = parts.iter().map(|part| part["text"].as_str().unwrap_or(&image)).collect::<String>().into();
        }
        if let Some(text) = content.as_str().filter(|_| needs_parts) {
            *content = json!([text_part(text)]);
        }
    }
}

/// Some templates would drop earlier calls: they expect them in the content, as the model wrote them.
fn spell_calls(message: &mut Value, syntax: Syntax) {
    let Some(calls) = message["tool_calls"].as_array() else { return };
    let calls: Vec<_> = calls.iter().filter_map(|call| ToolCall::from_json(&call["function"])).collect();
    message["content"] = format!("{}{}", message["content"].as_str().unwrap_or_default(), syntax.write(&calls)).into();
}

/// Phi-4-mini's template takes the tools as text, from the system message.
fn with_tools(mut messages: Vec<Value>, tools: &[Value]) -> Vec<Value> {
    if messages[0]["role"] != "system" {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    messages[0]["tools"] = dumps(&tools.iter().map(|tool| tool["function"].clone()).collect()).into();
    messages
}
