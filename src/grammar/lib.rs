//! Structured output: constrains a reply to a JSON schema or a grammar, with llguidance.
//!
//! Most pages never ask for it, so in a browser `engine` is a wasm module of its own, which is fetched on first use.
//! The traits here are all that crosses over.

#[cfg(any(not(target_arch = "wasm32"), feature = "engine"))]
pub mod engine;

use std::fmt;
use std::sync::Arc;

use lanecast_base::{Error, Result, error};
use serde_json::Value;

/// What a reply must look like.
#[derive(Clone, Debug)]
pub enum Grammar {
    JsonSchema(Value),
    /// In llguidance's dialect of Lark. It may hold `%json {...}`, and special tokens as `<[id]>`.
    Lark(String),
}

/// A model's tokens as a trie. Building it is slow, so it is kept.
pub trait Vocabulary: Send + Sync {
    /// With `after_space`, one space may come first.
    fn compile(&self, grammar: &Grammar, after_space: bool) -> Result<Box<dyn Matcher>>;
}

/// How far a reply has come through a grammar.
pub trait Matcher: Send + Sync {
    fn fork(&self) -> Result<Box<dyn Matcher>>;

    /// A bit for each token, set if it may come next.
    fn mask(&mut self) -> Result<Vec<u32>>;

    /// The bytes that every reply goes on with from here.
    fn forced(&mut self) -> Result<Vec<u8>>;

    fn consume(&mut self, token: u32) -> Result<()>;
}

/// `bytes` are those of all tokens, joined. A token with none is allowed only where a grammar gives its id.
/// There must be an end token.
pub type NewVocabulary = fn(bytes: &[u8], lengths: &[u32], end_tokens: &[u32]) -> Result<Box<dyn Vocabulary>>;

#[cfg(target_arch = "wasm32")]
pub static NEW_VOCABULARY: lanecast_base::Provided<NewVocabulary> = lanecast_base::Provided::later();

#[cfg(not(target_arch = "wasm32"))]
pub static NEW_VOCABULARY: NewVocabulary = engine::vocabulary;

/// A grammar, compiled for one model. It serves any number of replies.
#[derive(Clone)]
pub struct Constraint(Arc<dyn Matcher>);

impl Constraint {
    pub fn new(grammar: &Grammar, vocabulary: &dyn Vocabulary, after_space: bool) -> Result<Self> {
        vocabulary.compile(grammar, after_space).map(|matcher| Self(matcher.into()))
    }

    /// For one reply.
    pub fn start(&self) -> Result<Box<dyn Matcher>> {
        self.0.fork()
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Constraint")
    }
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
