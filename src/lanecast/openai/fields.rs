//! Reads an object of a request field by field, so that an error names its field and none is ignored unseen.

use base64::prelude::{BASE64_STANDARD, Engine};
use lanecast_base::{Error, Result, bail, error};
use lanecast_text::CacheScope;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

/// Null means "left out".
pub struct Fields {
    unread: Map<String, Value>,
    /// Such as `messages[0]`. Empty for the request itself.
    path: String,
}

impl Fields {
    pub fn new(value: Value, path: String) -> Result<Self> {
        let Value::Object(mut unread) = value else {
            bail!(InvalidArgument, "{} must be an object", if path.is_empty() { "the request" } else { &path });
        };
        unread.retain(|_, value| !value.is_null());
        Ok(Self { unread, path })
    }

    pub fn name(&self, field: &str) -> String {
        if self.path.is_empty() { field.into() } else { format!("{}.{field}", self.path) }
    }

    pub fn invalid(&self, field: &str, problem: impl std::fmt::Display) -> Error {
        error!(InvalidArgument, "{}: {problem}", self.name(field))
    }

    pub fn peek(&self) -> &Map<String, Value> {
        &self.unread
    }

    pub fn value(&mut self, field: &str) -> Option<Value> {
        self.unread.shift_remove(field)
    }

    pub fn optional<T: DeserializeOwned>(&mut self, field: &str) -> Result<Option<T>> {
        self.value(field).map(serde_json::from_value).transpose().map_err(|cause| self.invalid(field, cause))
    }

    pub fn required<T: DeserializeOwned>(&mut self, field: &str) -> Result<T> {
        self.optional(field)?.ok_or_else(|| self.invalid(field, "is missing"))
    }

    pub fn flag(&mut self, field: &str) -> Result<bool> {
        Ok(self.optional(field)?.unwrap_or(false))
    }

    /// A count for which -1 stands for `no_limit`, as it does in vLLM and llama.cpp.
    pub fn limit<T: DeserializeOwned>(&mut self, field: &str, no_limit: T) -> Result<Option<T>> {
        match self.unread.get(field).is_some_and(|value| value == -1) {
            true => Ok(self.value(field).map(|_| no_limit)),
            false => self.optional(field),
        }
    }

    /// An object that is left out has no fields.
    pub fn object(&mut self, field: &str) -> Result<Self> {
        Self::new(self.value(field).unwrap_or(Map::new().into()), self.name(field))
    }

    pub fn objects(&mut self, field: &str) -> Result<Vec<Self>> {
        match self.value(field) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => {
                let named = |(index, item)| Self::new(item, format!("{}[{index}]", self.name(field)));
                items.into_iter().enumerate().map(named).collect()
            }
            Some(_) => Err(self.invalid(field, "must be a list")),
        }
    }

    /// One text or list of token ids, or a list of those.
    pub fn inputs(&mut self, field: &str) -> Result<Vec<TextInput>> {
        let items = match self.value(field).ok_or_else(|| self.invalid(field, "is missing"))? {
            Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items,
            single => vec![single],
        };
        let input = |item| match item {
            Value::String(text) => Ok(TextInput::Text(text)),
            ids => serde_json::from_value(ids).map(TextInput::Tokens),
        };
        let inputs: Result<_, _> = items.into_iter().map(input).collect();
        inputs.map_err(|_| self.invalid(field, "must be a string, a list of token ids, or a list of either"))
    }

    /// Two requests have the same only if they agree in each of the fields that tell clients apart.
    pub fn scope(&mut self) -> CacheScope {
        let names = Value::from_iter(CLIENT.iter().map(|field| self.value(field)));
        Sha256::digest(names.to_string()).into()
    }

    /// For a field of which only one value is supported.
    pub fn only(&mut self, field: &str, supported: Value) -> Result<()> {
        match self.value(field) {
            Some(value) if value != supported => Err(self.invalid(field, format!("only {supported} is supported"))),
            _ => Ok(()),
        }
    }

    /// Refuses any field that was not read, but for those that cannot change the result.
    pub fn finish(self, harmless: &[&str]) -> Result<()> {
        match self.unread.keys().find(|field| !harmless.contains(&&field[..])) {
            Some(field) => Err(self.invalid(field, "this field is not supported")),
            None => Ok(()),
        }
    }
}

/// No other address is fetched, since a server would then fetch whatever its clients name.
///
/// The data-url crate would parse the media type, which nothing here reads, in a time quadratic in its parameters.
pub fn data_of(url: &str) -> Result<Vec<u8>, &'static str> {
    let parts = url.split_once(',').filter(|(kind, _)| kind.starts_with("data:") && kind.ends_with(";base64"));
    from_base64(parts.ok_or("a file must be a data URL in base64")?.1)
}

pub fn from_base64(data: &str) -> Result<Vec<u8>, &'static str> {
    BASE64_STANDARD.decode(data.replace(['\r', '\n'], "")).map_err(|_| "a file's data is not valid base64")
}

pub enum TextInput {
    Text(String),
    Tokens(Vec<u32>),
}

/// The last is vLLM's.
pub const CLIENT: &[&str] = &["user", "safety_identifier", "prompt_cache_key", "cache_salt"];

/// Fields of any request that concern only OpenAI's own accounts and storage.
pub const HARMLESS: &[&str] = &[
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
];
