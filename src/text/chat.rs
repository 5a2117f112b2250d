//! Makes a prompt of a conversation, and tells what form the reply to it will take.

use serde_json::{Map, Value, json};

use super::python::dumps;
use super::reply::{ReplyForm, Syntax, Thought, Tool, ToolCall};
use super::template::ChatTemplate;
use super::{Prompt, Text};
use crate::error::{Error, Result, ensure, error};

#[derive(Clone, Debug)]
pub struct Message {
    pub role: String,
    pub content: String,
}

/// In the shapes that transformers gives a template: OpenAI's, with each `content` a string and each call's
/// `arguments` an object.
#[derive(Default)]
pub(crate) struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// More for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Text {
    /// The conversation in the model's own template, up to where the assistant's reply starts.
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Prompt> {
        let messages = messages.iter().map(|Message { role, content }| json!({"role": role, "content": content}));
        Ok(self.converse(Conversation { messages: messages.collect(), ..Default::default() })?.0)
    }

    pub(crate) fn converse(&self, conversation: Conversation) -> Result<(Prompt, ReplyForm)> {
        let Conversation { mut messages, tools, variables } = conversation;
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
        Ok((Prompt { tokens: tokenizer.encode(&text)?, is_chat: true }, form))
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
