//! `/v1/embeddings`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_lite::future::yield_now;
use lanecast_base::{Result, ensure};
use lanecast_text::{CacheScope, Tokenizer, check_length};
use serde_json::{Value, json};

use super::fields::{Fields, HARMLESS, TextInput};
use crate::task::{Embedder, Progress};

/// As OpenAI's.
const MAX_INPUTS: usize = 2048;

pub struct EmbeddingRequest {
    inputs: Vec<Vec<u32>>,
    dimensions: Option<usize>,
    in_base64: bool,
    scope: CacheScope,
}

impl EmbeddingRequest {
    pub async fn prepare(embedder: &Embedder, mut request: Fields) -> Result<Self> {
        let inputs = request.inputs("input")?;
        let dimensions = request.optional("dimensions")?;
        ensure!(inputs.len() <= MAX_INPUTS, InvalidArgument, "input: the limit is {MAX_INPUTS} texts");
        let in_base64 = match request.optional::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(request.invalid("encoding_format", "must be float or base64")),
        };
        let scope = request.scope();
        request.finish(HARMLESS)?;
        let mut checked = Vec::new();
        for (index, input) in inputs.into_iter().enumerate() {
            checked.push(tokens(embedder, input).map_err(|error| error.within(format!("input[{index}]")))?);
            // Other requests go on meanwhile.
            yield_now().await;
        }
        Ok(Self { inputs: checked, dimensions, in_base64, scope })
    }

    pub async fn run(self, embedder: &Embedder, name: &str, progress: Progress<'_>) -> Result<Value> {
        let entry = |(index, vector): (usize, Vec<f32>)| {
            let embedding = match self.in_base64 {
                true => Value::from(STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes())))),
                false => vector.into(),
            };
            json!({"object": "embedding", "index": index, "embedding": embedding})
        };
        let data = Vec::from_iter(
            embedder
                .embed(&self.inputs, self.dimensions, self.scope, progress)
                .await?
                .into_iter()
                .enumerate()
                .map(entry),
        );
        let tokens: usize = self.inputs.iter().map(Vec::len).sum();
        let mut response =
            json!({"object": "list", "model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
        response["data"] = data.into();
        Ok(response)
    }
}

fn tokens(embedder: &Embedder, input: TextInput) -> Result<Vec<u32>> {
    let tokens = match input {
        TextInput::Text(text) => check_length(text.len(), embedder.context()).and_then(|()| embedder.tokens(&text))?,
        TextInput::Tokens(tokens) => check_own(&tokens, embedder.tokenizer()?).map(|()| tokens)?,
    };
    embedder.check(&tokens).map(|()| tokens)
}

/// Another tokenizer's ids would be embedded as noise. Only the special tokens around them show whose they are.
fn check_own(ids: &[u32], tokenizer: &Tokenizer) -> Result<()> {
    const REMEDY: &str = "send text, as LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False";
    let frame = tokenizer.encode_framed("")?;
    let (before, after) = frame.split_at(tokenizer.start().len());
    ensure!(
        !frame.is_empty(),
        InvalidArgument,
        "the model's tokenizer adds no special tokens, so its ids cannot be told from another's; {REMEDY}"
    );
    ensure!(
        ids.strip_prefix(before).is_some_and(|rest| rest.ends_with(after)),
        InvalidArgument,
        "these ids lack the special tokens of the model's tokenizer, {before:?} before and {after:?} after, so they \
         may be another's; {REMEDY}"
    );
    Ok(())
}
