//! `/v1/rerank`, in the shape that Cohere, Jina and vLLM share, and `/v1/classify`.

use futures_lite::future::yield_now;
use lanecast_base::{Result, ensure, sort};
use lanecast_text::{CacheScope, Encoding};
use serde_json::{Value, json};

use super::embeddings::MAX_INPUTS;
use super::fields::{Fields, HARMLESS};
use crate::task::{Classifier, Progress};

/// A query is tokenized and run again with each document, so its length counts that often.
const MAX_QUERY_BYTES: usize = 1 << 16;

pub struct ClassifierRequest {
    inputs: Vec<Encoding>,
    scope: CacheScope,
    answer: Answer,
}

enum Answer {
    Labels,
    /// The documents are kept only to be returned.
    Ranking {
        top_n: usize,
        documents: Option<Vec<String>>,
    },
}

impl ClassifierRequest {
    pub async fn rerank(model: &Classifier, mut request: Fields) -> Result<Self> {
        _ = model.labels.relevance()?;
        let query = request.required::<String>("query")?;
        let instruction = request.optional::<String>("instruction")?;
        let bytes = query.len() + instruction.as_ref().map_or(0, String::len);
        ensure!(bytes <= MAX_QUERY_BYTES, InvalidArgument, "query: the limit is {MAX_QUERY_BYTES} bytes");
        if instruction.is_some() {
            model.check_instruction()?;
        }
        let documents = request.required::<Vec<Value>>("documents")?;
        ensure!(documents.len() <= MAX_INPUTS, InvalidArgument, "documents: the limit is {MAX_INPUTS} texts");
        let top_n = request.optional("top_n")?.unwrap_or(usize::MAX);
        ensure!(top_n > 0, InvalidArgument, "top_n: must be at least 1");
        let returns_documents = request.flag("return_documents")?;
        let truncates = request.flag("truncate")?;
        let scope = request.scope();
        request.finish(HARMLESS)?;

        let mut inputs = Vec::new();
        let mut texts = Vec::new();
        for (index, document) in documents.into_iter().enumerate() {
            let name = format!("documents[{index}]");
            let (document, _) = texts_of(document, &name, false)?;
            let input = model.encode_pair(instruction.as_deref(), [&query, &document], truncates);
            inputs.push(input.map_err(|error| error.within(format!("{name} with the query")))?);
            texts.push(document);
            // Other requests go on meanwhile.
            yield_now().await;
        }
        Ok(Self { inputs, scope, answer: Answer::Ranking { top_n, documents: returns_documents.then_some(texts) } })
    }

    pub async fn classify(model: &Classifier, mut request: Fields) -> Result<Self> {
        let items = match request.required("input")? {
            Value::Array(items) => items,
            single => vec![single],
        };
        ensure!(items.len() <= MAX_INPUTS, InvalidArgument, "input: the limit is {MAX_INPUTS} texts");
        let truncates = request.flag("truncate")?;
        let scope = request.scope();
        request.finish(HARMLESS)?;

        let mut inputs = Vec::new();
        for (index, item) in items.into_iter().enumerate() {
            let name = format!("input[{index}]");
            let input = match &texts_of(item, &name, true)? {
                (text, None) => model.encode(text, truncates),
                (first, Some(second)) => model.encode_pair(None, [first, second], truncates),
            };
            inputs.push(input.map_err(|error| error.within(name))?);
            yield_now().await;
        }
        Ok(Self { inputs, scope, answer: Answer::Labels })
    }

    pub async fn run(self, model: &Classifier, name: &str, progress: Progress<'_>) -> Result<Value> {
        let logits = model.backbone.run(&self.inputs, self.scope, progress).await?;
        let tokens: usize = self.inputs.iter().map(|input| input.ids.len()).sum();
        let mut response = json!({"model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
        match self.answer {
            Answer::Labels => {
                let labelled =
                    |(label, score): (usize, f64)| json!({"label": model.labels.names[label], "score": score});
                let scored =
                    |logits: &Vec<f32>| Value::from_iter(best_first(model.labels.scores(logits)).map(labelled));
                response["data"] = logits.iter().map(scored).collect();
            }
            Answer::Ranking { top_n, documents } => {
                let relevance = model.labels.relevance()?;
                let result = |(index, score): (usize, f64)| {
                    let mut result = json!({"index": index, "relevance_score": score});
                    if let Some(documents) = &documents {
                        result["document"] = json!({"text": documents[index]});
                    }
                    result
                };
                let scores = logits.iter().map(|logits| relevance(logits)).collect();
                response["results"] = best_first(scores).take(top_n).map(result).collect();
            }
        }
        Ok(response)
    }
}

/// An item is a string, or an object with a `text` and perhaps a `text_pair`.
fn texts_of(item: Value, name: &str, may_be_pair: bool) -> Result<(String, Option<String>)> {
    if let Value::String(text) = item {
        return Ok((text, None));
    }
    ensure!(item.is_object(), InvalidArgument, "{name}: must be a string, or an object with a text");
    let mut fields = Fields::new(item, name.into())?;
    let text = fields.required("text")?;
    let second = if may_be_pair { fields.optional("text_pair")? } else { None };
    fields.finish(&[]).map(|()| (text, second))
}

/// Each with its index. Equal ones keep their order.
fn best_first(scores: Vec<f64>) -> impl Iterator<Item = (usize, f64)> {
    let mut ranked = Vec::from_iter(scores.into_iter().enumerate());
    sort::by(&mut ranked, |a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    ranked.into_iter()
}
