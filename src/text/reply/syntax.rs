//! The ways in which models write tool calls. docs/tools.md has an example of each.

use serde_json::Value;

use crate::error::Result;
use crate::text::template::{ChatTemplate, dumps};

pub const GEMMA_QUOTE: &str = "<|\"|>";
pub const XML_VALUE_END: &str = "</parameter>";
pub const MISTRAL_ID: &str = "[CALL_ID]";
pub const MISTRAL_ARGUMENTS: &str = "[ARGS]";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syntax {
    Hermes,
    Xml,
    Llama,
    Mistral,
    MistralList,
    Granite,
    Phi,
    Pythonic,
    Gemma,
}

/// The first syntax whose signs are all in a template is that template's.
const SIGNS: [(Syntax, &[&str]); 11] = [
    (Syntax::Gemma, &["<|tool_call>"]),
    (Syntax::Xml, &["<tool_call>", "<function="]),
    (Syntax::Hermes, &["<tool_call>", r#"{"name""#]),
    (Syntax::Hermes, &["<tool_call>", r#"{\"name\""#]),
    (Syntax::Mistral, &["[TOOL_CALLS]", MISTRAL_ARGUMENTS]),
    (Syntax::MistralList, &["[TOOL_CALLS]"]),
    (Syntax::Pythonic, &["<|tool_call_start|>"]),
    (Syntax::Pythonic, &["List of tools: ", "<|im_start|>"]),
    (Syntax::Phi, &["<|/tool|>"]),
    (Syntax::Granite, &["<|tool_call|>"]),
    (Syntax::Llama, &["ipython", r#""parameters": "#]),
];

impl Syntax {
    pub fn of(template: &ChatTemplate) -> Option<Self> {
        SIGNS.into_iter().find(|(_, signs)| signs.iter().all(|sign| template.mentions(sign))).map(|(syntax, _)| syntax)
    }

    /// What comes before and after a call, or a list of calls.
    pub(super) fn brackets(self) -> (&'static str, &'static str) {
        match self {
            Self::Hermes | Self::Xml => ("<tool_call>", "</tool_call>"),
            Self::Llama => ("", ""),
            Self::Mistral | Self::MistralList => ("[TOOL_CALLS]", ""),
            Self::Granite => ("<|tool_call|>", ""),
            Self::Phi => ("<|tool_call|>", "<|/tool_call|>"),
            Self::Pythonic => ("<|tool_call_start|>", "<|tool_call_end|>"),
            Self::Gemma => ("<|tool_call>", "<tool_call|>"),
        }
    }

    /// Whether one pair of brackets holds all the calls.
    pub(super) fn is_list(self) -> bool {
        matches!(self, Self::MistralList | Self::Granite | Self::Phi | Self::Pythonic)
    }

    /// All that a vocabulary may have as special tokens.
    pub(super) fn markers(self) -> impl Iterator<Item = &'static str> {
        let inner: &[_] = match self {
            Self::Mistral => &[MISTRAL_ID, MISTRAL_ARGUMENTS],
            Self::Gemma => &[GEMMA_QUOTE],
            _ => &[],
        };
        <[_; 2]>::from(self.brackets()).into_iter().chain(inner.iter().copied())
    }

    /// For templates that do not write calls themselves. Those of XML, Gemma and Mistral all do.
    pub fn write<'a>(self, functions: impl Iterator<Item = &'a Value>) -> Result<String> {
        let (open, close) = self.brackets();
        let each = functions.map(|function| match self {
            Self::Pythonic => python_call(function),
            _ => dumps(function),
        });
        let each = each.collect::<Result<Vec<_>>>()?;
        Ok(match self.is_list() {
            true => format!("{open}[{}]{close}", each.join(", ")),
            false => Vec::from_iter(each.iter().map(|call| format!("{open}\n{call}\n{close}"))).join("\n"),
        })
    }
}

fn python_call(function: &Value) -> Result<String> {
    let mut arguments = Vec::new();
    for (key, value) in function["arguments"].as_object().into_iter().flatten() {
        let literal = match value {
            Value::Null => "None".into(),
            Value::Bool(true) => "True".into(),
            Value::Bool(false) => "False".into(),
            _ => dumps(value)?,
        };
        arguments.push(format!("{key}={literal}"));
    }
    Ok(format!("{}({})", function["name"].as_str().unwrap_or_default(), arguments.join(", ")))
}
