//! `/v1/embeddings`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::fields::{Fields, HARMLESS, Input};
use crate::error::{Result, ensure};
use crate::task::Embedder;
use crate::text::Scope;

/// As OpenAI's.
const MAX_INPUTS: usize = 2048;

pub struct Embedding {
    inputs: Vec<Vec<u32>>,
    dimensions: Option<usize>,
    in_base64: bool,
    scope: Scope,
}

impl Embedding {
    pub fn prepare(embedder: &Embedder, mut request: Fields) -> Result<Self> {
        let (inputs, dimensions) = (request.inputs("input")?, request.optional("dimensions")?);
        ensure!(inputs.len() <= MAX_INPUTS, InvalidArgument, "input: the limit is {MAX_INPUTS} texts");
        let in_base64 = match request.optional::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(request.invalid("encoding_format", "must be float or base64")),
        };
        let scope = request.scope();
        request.finish(HARMLESS)?;
        let checked = |input| {
            let tokens = match input {
                Input::Text(text) => embedder.tokens(&text)?,
                Input::Tokens(tokens) => tokens,
            };
            embedder.check(&tokens).map(|()| tokens)
        };
        let named = |(index, input)| checked(input).map_err(|error| error.within(format!("input[{index}]")));
        Ok(Self {
            inputs: inputs.into_iter().enumerate().map(named).collect::<Result<_>>()?,
            dimensions,
            in_base64,
            scope,
        })
    }

    pub async fn run(self, embedder: &Embedder, name: &str) -> Result<Value> {
        let entry = |(index, vector): (usize, Vec<f32>)| {
            let embedding = match self.in_base64 {
                true => Value::from(STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes())))),
                false => vector.into(),
            };
            json!({"object": "embedding", "index": index, "embedding": embedding})
        };
        let data = Vec::from_iter(
            embedder.embed(&self.inputs, self.dimensions, self.scope).await?.into_iter().enumerate().map(entry),
        );
        let tokens: usize = self.inputs.iter().map(Vec::len).sum();
        let mut response =
            json!({"object": "list", "model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
        response["data"] = data.into();
        Ok(response)
    }
}
