//! `/v1/embeddings`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_lite::future::yield_now;
use lanecast_base::{Result, ensure, error};
use lanecast_text::{CacheScope, Encoding, Tokenizer, Truncation};
use serde_json::{Value, json};

use super::fields::{Fields, HARMLESS, TextInput};
use crate::task::{EmbedOptions, Embedder, Progress};

/// As OpenAI's.
pub const MAX_INPUTS: usize = 2048;

pub struct EmbeddingRequest {
    inputs: Vec<Encoding>,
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
        let options =
            EmbedOptions { prompt_name: request.optional("prompt_name")?, truncate: request.flag("truncate")? };
        embedder.check_options(&options)?;
        let scope = request.scope();
        request.finish(HARMLESS)?;
        let mut checked = Vec::new();
        for (index, input) in inputs.into_iter().enumerate() {
            checked.push(encode(embedder, input, &options).map_err(|error| error.within(format!("input[{index}]")))?);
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
        let tokens: usize = self.inputs.iter().map(|input| input.ids.len()).sum();
        let mut response =
            json!({"object": "list", "model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
        response["data"] = data.into();
        Ok(response)
    }
}

fn encode(embedder: &Embedder, input: TextInput, options: &EmbedOptions) -> Result<Encoding> {
    match input {
        TextInput::Text(text) => embedder.encode(&text, options),
        TextInput::Tokens(ids) => {
            ensure!(options.prompt_name.is_none(), InvalidArgument, "a prompt_name goes only with text");
            embedder.frame(unframed(&ids, embedder.backbone.text().tokenizer()?)?, options)
        }
    }
}

/// Another tokenizer's ids would be embedded as noise. Only the special tokens around them show whose they are.
fn unframed<'a>(ids: &'a [u32], tokenizer: &Tokenizer) -> Result<&'a [u32]> {
    const REMEDY: &str = "send text, as LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False";
    let frame = tokenizer.frame(&[], Truncation::NONE);
    let (before, after) = frame.split_at(tokenizer.start().len());
    ensure!(
        !frame.is_empty(),
        InvalidArgument,
        "the model's tokenizer adds no special tokens, so its ids cannot be told from another's; {REMEDY}"
    );
    ids.strip_prefix(before).and_then(|rest| rest.strip_suffix(after)).ok_or_else(|| error!(
        InvalidArgument,
        "these ids lack the special tokens of the model's tokenizer, {before:?} before and {after:?} after, so they \
         may be another's; {REMEDY}"
    ))
}
