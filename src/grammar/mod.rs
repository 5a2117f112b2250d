//! Constrains a reply to a grammar, with llguidance.
//!
//! In a browser, `matcher` lives in a wasm module of its own, and `web::grammar` stands in for it.

mod lark;
#[cfg(any(not(target_arch = "wasm32"), feature = "web-grammar"))]
pub mod matcher;
mod respell;
mod schema;

use std::fmt;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::error::{Error, Result, ensure, error};
#[cfg(target_arch = "wasm32")]
use crate::web::grammar as engine;
pub use engine::{Matcher, Vocabulary};
#[cfg(not(target_arch = "wasm32"))]
use matcher as engine;

/// Compiling blocks other requests, and takes time in proportion to this.
const MAX_SOURCE: usize = 1 << 18;

/// What a reply must look like.
#[derive(Clone, Debug)]
pub enum Grammar {
    JsonSchema(Value),
    /// In llguidance's dialect of Lark. It may hold `%json {...}`, and special tokens as `<[id]>`.
    Lark(String),
}

/// A grammar, compiled for one model. It serves any number of replies.
#[derive(Clone)]
pub struct Constraint(Arc<Matcher>);

/// Must have succeeded before a grammar is compiled. A browser fetches llguidance here.
#[allow(dead_code, reason = "only the text module has to call it")]
pub async fn load() -> Result<()> {
    #[cfg(target_arch = "wasm32")]
    engine::load().await?;
    Ok(())
}

impl Constraint {
    /// With `after_space`, one space may come first.
    pub(crate) fn new(grammar: &Grammar, vocabulary: &Vocabulary, after_space: bool) -> Result<Self> {
        let source = match grammar {
            Grammar::JsonSchema(given) => format!("start: %json {}", schema::prepare(given)?),
            Grammar::Lark(source) => lark::map_schemas(source, schema::prepare)?,
        };
        check_size(&source)?;
        let start = if after_space { r#"start: " "? @reply"# } else { "start: @reply" };
        let grammars = json!({ "grammars": [{ "lark_grammar": start }, { "name": "reply", "lark_grammar": source }] });
        vocabulary.compile(&grammars.to_string()).map(|matcher| Self(Arc::new(matcher)))
    }

    /// For one reply.
    pub(crate) fn start(&self) -> Result<Matcher> {
        self.0.fork()
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Constraint")
    }
}

fn check_size(source: &str) -> Result<()> {
    let size = source.len();
    ensure!(size <= MAX_SOURCE, UnsupportedSchema, "the schema has {size} bytes; the limit is {MAX_SOURCE}");
    Ok(())
}

/// Keeps the cause in a message of llguidance's, and drops its place in a source that the user never saw.
pub fn refusal(message: impl fmt::Display) -> Error {
    let message = message.to_string();
    let line = message.lines().next().unwrap_or_default();
    let cause = line.split_once("failed to compile JSON schema: ").map_or(line, |(_, cause)| cause);
    let cause = match cause {
        "NoExtensionBias" => "no reply in the model's tokens can meet it",
        "regex parse error:" => message.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or(cause),
        _ if cause.contains("grammar size") => "schema too large",
        _ if cause.starts_with("oneOf constraints") => {
            "oneOf needs choices that differ in type or in a required constant; use anyOf"
        }
        _ => cause,
    };
    error!(UnsupportedSchema, "the schema cannot be enforced: {cause:.300}")
}
