//! A reply is reasoning, text and tool calls, each marked as the model's family marks it.

mod calls;
mod cursor;
mod frame;
mod grammar;
pub(super) mod harmony;
mod reader;
mod schema;
mod syntax;
#[cfg(test)]
mod tests;

pub(super) use frame::CallProbe;
pub use grammar::{Calls, Demand};
pub use reader::{ReplyPart, ReplyReader};
use serde_json::{Map, Value, json};
pub(super) use syntax::Syntax;

use super::Tokenizer;
use super::template::ChatTemplate;

/// What the reply to one prompt may hold.
#[derive(Default)]
pub struct ReplyForm {
    /// Where the reply starts, if it is in gpt-oss's format. That has reasoning and calls of its own, in place of the
    /// next two.
    pub(super) harmony: Option<harmony::Section>,
    pub(super) reasoning: Option<Reasoning>,
    /// None where no tool is on offer.
    pub(super) syntax: Option<Syntax>,
    pub(super) tools: Vec<Tool>,
    /// Whether a grammar writes the calls.
    pub(super) is_held: bool,
}

impl ReplyForm {
    /// Whether the prompt has opened the reasoning.
    pub(super) fn starts_in_reasoning(&self) -> bool {
        self.reasoning.is_some_and(|reasoning| reasoning.in_prompt == InPrompt::Opened)
    }

    /// Whether a reader must be shown special tokens.
    pub fn has_special_markers(&self, tokenizer: &Tokenizer) -> bool {
        let is_special = |marker| tokenizer.special_id(marker).is_some();
        self.harmony.is_some()
            || self.syntax.is_some()
            || self.reasoning.is_some_and(|reasoning| is_special(reasoning.open) || is_special(reasoning.close))
    }

    /// Whether `text` is a special token that marks nothing here.
    pub fn is_stray(&self, text: &str, tokenizer: &Tokenizer) -> bool {
        tokenizer.special_id(text).is_some()
            && (self.harmony.is_none() || !harmony::MARKERS.contains(&text))
            && self.reasoning.is_none_or(|reasoning| text != reasoning.open && text != reasoning.close)
            && self.syntax.as_ref().is_none_or(|syntax| !syntax.has_marker(text))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reasoning {
    open: &'static str,
    /// Plain text that follows `open`.
    label: &'static str,
    close: &'static str,
    in_prompt: InPrompt,
}

/// How far the prompt's end has taken the reasoning.
#[derive(Clone, Copy, PartialEq)]
enum InPrompt {
    Absent,
    Opened,
    Closed,
}

const REASONING_TAGS: [(&str, &str, &str); 3] =
    [("<think>", "", "</think>"), ("[THINK]", "", "[/THINK]"), ("<|channel>", "thought", "<channel|>")];

impl Reasoning {
    /// Only the template tells: many vocabularies have these tokens for a sibling model that thinks.
    fn of(template: &ChatTemplate) -> Option<Self> {
        let is_known = |&(open, _, close): &(&str, _, &str)| template.mentions(open) || template.mentions(close);
        let (open, label, close) = REASONING_TAGS.into_iter().find(is_known)?;
        Some(Self { open, label, close, in_prompt: InPrompt::Absent })
    }

    /// For a reply that starts a turn.
    pub fn after(template: &ChatTemplate, prompt: &str) -> Option<Self> {
        let reasoning = Self::of(template)?;
        let in_prompt = match prompt.trim_end() {
            prompt if prompt.ends_with(&[reasoning.open, reasoning.label].concat()) => InPrompt::Opened,
            prompt if prompt.ends_with(reasoning.close) => InPrompt::Closed,
            _ => InPrompt::Absent,
        };
        Some(Self { in_prompt, ..reasoning })
    }

    /// For a reply that goes on with a message.
    pub fn within(template: &ChatTemplate, message: &str) -> Option<Self> {
        let reasoning = Self::of(template).filter(|it| message.contains(it.open) && !message.contains(it.close))?;
        Some(Self { in_prompt: InPrompt::Opened, ..reasoning })
    }
}

pub(super) struct Tool {
    name: String,
    /// A JSON schema of an object.
    parameters: Value,
}

impl Tool {
    pub fn new(function: &Value) -> Self {
        let mut parameters = match &schema::flattened(&function["parameters"]) {
            Value::Object(schema) if !schema.is_empty() => schema.clone(),
            _ => Map::from_iter([("additionalProperties".into(), false.into())]),
        };
        parameters.entry("type").or_insert(json!("object"));
        Self { name: function["name"].as_str().unwrap_or_default().into(), parameters: parameters.into() }
    }
}
