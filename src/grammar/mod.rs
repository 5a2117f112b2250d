//! Constrains a reply to a grammar.

/// What a reply must look like.
#[derive(Clone, Debug)]
pub enum Grammar {
    JsonSchema(serde_json::Value),
    /// In llguidance's dialect of Lark.
    Lark(String),
}
