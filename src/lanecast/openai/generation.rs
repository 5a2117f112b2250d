//! What chat and completions share: the sampling fields, and the envelope around their choices.

use std::cell::{Cell, RefCell};

use futures::FutureExt;
use futures_lite::future::{try_zip, yield_now};
use lanecast_base::{Result, ensure, sort};
use lanecast_text::{Prompt, ReplyForm, Tokenizer};
use serde_json::{Value, json};

use super::chat::ChatChoice;
use super::completions::TextChoice;
use super::fields::Fields;
use super::{fresh_id, fresh_number, now};
use crate::task::{Completion, FinishReason, GenerateOptions, Logprob, Model, Piece, Progress};

/// In one request, over all its prompts.
const MAX_CHOICES: usize = 128;
/// Each token's text is searched for every stop string.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 64 << 10;
/// JSON has no infinity. This is what OpenAI gives instead.
const LEAST_LOGPROB: f32 = -9999.0;

pub struct GenerationRequest {
    pub kind: ChoiceKind,
    pub options: GenerateOptions,
    pub choices_per_prompt: usize,
    pub streams: bool,
    streams_usage: bool,
    prompts: Vec<Prompt>,
}

/// One that has been generated.
struct Choice {
    index: usize,
    whole: Value,
    completion: Completion,
    reasoning_tokens: usize,
}

pub enum ChoiceKind {
    Text,
    Chat { form: ReplyForm, parallel: bool },
}

/// Gives one reply an endpoint's shape. An update is the choice in a chunk.
pub trait ChoiceWriter {
    fn push(&mut self, piece: Piece) -> Vec<Value>;
    /// The last updates, and the whole choice.
    fn finish(&mut self, reason: FinishReason) -> (Vec<Value>, Value);
}

impl GenerationRequest {
    pub fn new(request: &mut Fields) -> Result<Self> {
        let stop = match request.peek().get("stop") {
            Some(Value::String(_)) => vec![request.required("stop")?],
            _ => request.optional("stop")?.unwrap_or_default(),
        };
        ensure!(
            stop.len() <= MAX_STOPS && stop.iter().map(String::len).sum::<usize>() <= MAX_STOP_BYTES,
            InvalidArgument,
            "stop: the limit is {MAX_STOPS} strings, of {MAX_STOP_BYTES} bytes in all"
        );
        let options = GenerateOptions {
            max_tokens: request.limit("max_tokens", usize::MAX)?,
            temperature: request.optional("temperature")?,
            top_k: request.limit("top_k", 0)?,
            top_p: request.optional("top_p")?,
            min_p: request.optional("min_p")?,
            seed: request.optional("seed")?,
            stop,
            ignore_eos: request.flag("ignore_eos")?,
            presence_penalty: request.optional("presence_penalty")?,
            frequency_penalty: request.optional("frequency_penalty")?,
            repetition_penalty: request.optional("repetition_penalty")?,
            logit_bias: request.optional("logit_bias")?.unwrap_or_default(),
            ..Default::default()
        };
        let mut stream_options = request.object("stream_options")?;
        let streams_usage = stream_options.flag("include_usage")?;
        stream_options.finish(&["include_obfuscation"])?;
        let choices_per_prompt = request.optional("n")?.unwrap_or(1);
        let streams = request.flag("stream")?;
        Ok(Self { kind: ChoiceKind::Text, options, choices_per_prompt, streams, streams_usage, prompts: Vec::new() })
    }

    /// Each prompt is made only once those before it have passed, and other requests go on in between.
    pub async fn of(mut self, prompts: impl ExactSizeIterator<Item = Result<Prompt>>, model: &Model) -> Result<Self> {
        let choices = self.choices_per_prompt.saturating_mul(prompts.len());
        ensure!(
            (1..=MAX_CHOICES).contains(&choices),
            InvalidArgument,
            "n: this asks for {choices} choices; a request has from 1 to {MAX_CHOICES}"
        );
        for prompt in prompts {
            let prompt = prompt?;
            model.check(&prompt, &self.options)?;
            self.prompts.push(prompt);
            if self.prompts.len() > 1 {
                yield_now().await;
            }
        }
        Ok(self)
    }

    /// The choices are generated together, as many at a time as the model allows. `progress` is that of the first prompt.
    pub async fn run(
        self,
        model: &Model,
        name: &str,
        progress: Progress<'_>,
        emit: &mut dyn FnMut(Value),
    ) -> Result<Value> {
        let (prefix, of_whole, of_chunk) = match self.kind {
            ChoiceKind::Text => ("cmpl", "text_completion", "text_completion"),
            ChoiceKind::Chat { .. } => ("chatcmpl", "chat.completion", "chat.completion.chunk"),
        };
        let id = format!("{prefix}-{}", fresh_id());
        let created = now().as_secs();
        let envelope = |object: &str, choices: Vec<Value>| json!({"id": id, "object": object, "created": created, "model": name, "choices": choices});
        let count = self.prompts.len() * self.choices_per_prompt;
        let emit = RefCell::new(emit);
        let progress = Cell::new(Some(progress));
        let next = Cell::new(0);
        let done = RefCell::new(Vec::new());
        let work = async || {
            while next.get() < count {
                let index = next.replace(next.get() + 1);
                let send = |update| emit.borrow_mut()(envelope(of_chunk, vec![numbered(index, update)]));
                let choice = self.choice(model, index, progress.take().unwrap_or(&mut |_, _| {}), &send).await?;
                done.borrow_mut().push(choice);
            }
            Result::Ok(())
        };
        // `try_join_all` would add a scheduler to the download.
        let mut workers = work().boxed_local();
        for _ in 1..model.parallel.min(count) {
            workers = async { try_zip(workers, work().boxed_local()).await.map(drop) }.boxed_local();
        }
        workers.await?;
        let mut choices = done.into_inner();
        sort::by_key(&mut choices, |choice| choice.index);
        let total = |step: usize, count: fn(&Choice) -> usize| choices.iter().step_by(step).map(count).sum::<usize>();
        let prompt_tokens = total(self.choices_per_prompt, |it| it.completion.usage.prompt_tokens);
        let cached_tokens = total(self.choices_per_prompt, |it| it.completion.usage.cached_tokens);
        let completion_tokens = total(1, |it| it.completion.usage.completion_tokens);
        let reasoning_tokens = total(1, |it| it.reasoning_tokens);
        let proposed = total(1, |it| it.completion.draft.proposed);
        let accepted = total(1, |it| it.completion.draft.accepted);

        let with_usage = |mut response: Value| {
            response["usage"] = json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            });
            if reasoning_tokens > 0 {
                response["usage"]["completion_tokens_details"] = json!({"reasoning_tokens": reasoning_tokens});
            }
            if proposed > 0 {
                response["draft"] = json!({"proposed": proposed, "accepted": accepted});
            }
            response
        };
        if self.streams && self.streams_usage {
            emit.borrow_mut()(with_usage(envelope(of_chunk, Vec::new())));
        }
        Ok(with_usage(envelope(of_whole, choices.into_iter().map(|it| numbered(it.index, it.whole)).collect())))
    }

    async fn choice(
        &self,
        model: &Model,
        index: usize,
        progress: Progress<'_>,
        emit: &dyn Fn(Value),
    ) -> Result<Choice> {
        let tokenizer = model.text.tokenizer()?;
        let repeat = (index % self.choices_per_prompt) as i64;
        let seed = self.options.seed.map_or(fresh_number() as i64, |seed| seed.wrapping_add(repeat));
        let options = GenerateOptions { seed: Some(seed), ..self.options.clone() };
        let mut writer: Box<dyn ChoiceWriter> = match &self.kind {
            ChoiceKind::Text => Box::new(TextChoice::new(tokenizer)),
            ChoiceKind::Chat { form, parallel } => Box::new(ChatChoice::new(form, tokenizer, *parallel)),
        };
        // Reasoning comes first, so it has all tokens up to its last piece.
        let mut pieces = 0;
        let mut reasoning = 0;
        let mut send = |updates: Vec<Value>| {
            pieces += 1;
            if updates.iter().any(|update| update["delta"]["reasoning_content"].is_string()) {
                reasoning = pieces;
            }
            updates.into_iter().filter(|_| self.streams).for_each(emit);
        };
        let prompt = &self.prompts[index / self.choices_per_prompt];
        let completion = model.generate(prompt, &options, progress, |piece| send(writer.push(piece))).await?;
        let (updates, whole) = writer.finish(completion.finish_reason);
        send(updates);
        Ok(Choice { index, whole, reasoning_tokens: completion.usage.completion_tokens.min(reasoning), completion })
    }
}

/// Adds the fields that every choice has.
fn numbered(index: usize, mut choice: Value) -> Value {
    choice["index"] = index.into();
    for field in ["logprobs", "finish_reason"] {
        choice[field] = choice[field].take();
    }
    choice
}

/// A token as logprobs describe it.
pub struct Token {
    pub text: String,
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

impl Token {
    pub fn new(&Logprob { token, logprob }: &Logprob, tokenizer: &Tokenizer) -> Self {
        // Parts of characters must not all look the same.
        let text = String::from_utf8(tokenizer.bytes_or_name(token))
            .unwrap_or_else(|part| format!("bytes:{}", part.as_bytes().escape_ascii()));
        Self { text, bytes: tokenizer.bytes(token), logprob: logprob.max(LEAST_LOGPROB) }
    }
}
