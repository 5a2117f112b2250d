//! Chat, as typed calls over OpenAI's requests.

use std::future::poll_fn;
use std::sync::mpsc::{self, Receiver};
use std::task::Poll;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::{FutureExt, LocalBoxFuture, OptionFuture};
use lanecast_base::{Result, ensure};
use lanecast_models::Role;
use lanecast_text::{Message, text_part};
use pollster::block_on;
use serde_json::{Value, json};

use super::ModelSource;
use crate::native;
use crate::openai::{Delta, Endpoint, Service};
use crate::task::{Draft, FinishReason, GenerateOptions, LoadOptions, Wanted};

/// A model that answers conversations, from GGUF, safetensors or ONNX.
///
/// It keeps the KV caches of its last few conversations, so a call that goes on with one of them computes only what is new.
pub struct ChatModel(Service);

/// How a reply is generated. What is left out comes from the model's generation config.
#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    /// Stop after this many tokens. Otherwise the reply runs to an end token or to the end of the context.
    pub max_tokens: Option<usize>,
    /// 0 is greedy. If the model recommends none, it is 0.7.
    pub temperature: Option<f64>,
    /// Sample among this many of the likeliest tokens; 0 keeps all.
    pub top_k: Option<u32>,
    /// Sample among the likeliest tokens whose probabilities reach this. If the model recommends none, it is 0.95.
    pub top_p: Option<f64>,
    /// Makes sampling repeatable.
    pub seed: Option<i64>,
    /// Stop before any of these texts.
    pub stop: Vec<String>,
    /// Structured output: the reply meets this JSON schema, unless it ends with [`FinishReason::Length`].
    pub json_schema: Option<Value>,
}

/// What a [`ChatModel`] has answered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reply {
    /// The answer, without the reasoning.
    pub text: String,
    /// What a reasoning model wrote before its answer.
    pub reasoning: Option<String>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The length of the reply, with its reasoning.
    pub completion_tokens: usize,
}

/// The pieces of a reply's text, as they are generated. Dropping it stops the model. See [`ChatModel::stream`].
#[must_use = "nothing is generated until it is iterated"]
pub struct ReplyStream<'a> {
    work: LocalBoxFuture<'a, Result<Reply>>,
    pieces: Receiver<String>,
    outcome: Option<Result<Reply>>,
    has_ended: bool,
}

impl ChatModel {
    /// Fetches the model, or takes it from the cache, and loads it with its vision and audio encoders.
    pub fn load(source: impl Into<ModelSource>, options: &LoadOptions) -> Result<Self> {
        options.check()?;
        let source = source.into();
        let host = source.host();
        block_on(async {
            let opened = source.open(&host).await?;
            opened.expect(Role::Generator)?;
            let mmproj = OptionFuture::from(source.mmproj.as_ref().map(|name| native::locate(name, &host)));
            let mut opened = opened.with_mmproj(mmproj.await.transpose()?, Wanted::ALL, options.image_upscale).await?;
            if let Some(name) = source.draft.as_ref().filter(|_| options.draft != Draft::Off) {
                opened = opened.with_draft(native::locate(name, &host).await?).await?;
            }
            if let Some(name) = &source.lora {
                opened = opened.with_lora(native::locate(name, &host).await?)?;
            }
            // Calls cannot overlap.
            let options = LoadOptions { parallel: Some(1), ..options.clone() };
            Service::load(opened, native::public_name(&source.name), &options, host.store).await.map(Self)
        })
    }

    /// Changes its LoRA adapter, or with `None` takes that away. The model's own weights stay loaded.
    pub fn set_lora(&mut self, adapter: Option<ModelSource>) -> Result<()> {
        block_on(async {
            let location = adapter.as_ref().map(async |it| native::locate(&it.name, &it.host()).await);
            self.0.set_lora(OptionFuture::from(location).await.transpose()?).await
        })
    }

    /// Applies the model's chat template to `messages`, and generates the whole reply.
    ///
    /// ```
    /// use lanecast::{ChatModel, ChatOptions, LoadOptions, Message};
    /// use serde_json::json;
    ///
    /// let mut model = ChatModel::load("HuggingFaceTB/SmolLM2-135M-Instruct", &LoadOptions::default())?;
    /// let json_schema = Some(json!({"enum": ["Paris", "Rome"]}));
    /// let options = ChatOptions { temperature: Some(0.0), json_schema, ..Default::default() };
    /// let reply = model.chat(&[Message::user("What is the capital of France?")], &options)?;
    /// assert_eq!(reply.text, r#""Paris""#);
    /// # Ok::<(), lanecast::Error>(())
    /// ```
    pub fn chat(&mut self, messages: &[Message], options: &ChatOptions) -> Result<Reply> {
        self.stream(messages, options).finish()
    }

    /// As [`chat`](Self::chat), with the text handed over piece by piece.
    ///
    /// ```
    /// use lanecast::{ChatModel, ChatOptions, Code, LoadOptions, Message};
    ///
    /// let options = LoadOptions { context: Some(256), ..Default::default() };
    /// let mut model = ChatModel::load("HuggingFaceTB/SmolLM2-135M-Instruct", &options)?;
    /// let greedy = ChatOptions { temperature: Some(0.0), ..Default::default() };
    /// let messages = [Message::user("Tell me a story.")];
    ///
    /// // Only the pieces that are taken are generated.
    /// let start = model.stream(&messages, &greedy).take(3).collect::<Result<String, _>>()?;
    /// let reply = model.chat(&messages, &ChatOptions { max_tokens: Some(3), ..greedy.clone() })?;
    /// assert_eq!(reply.text, start);
    ///
    /// // An error is the last item.
    /// let mut stream = model.stream(&[Message::user("word ".repeat(300))], &greedy);
    /// assert_eq!(stream.next().unwrap().unwrap_err().code, Code::ContextOverflow);
    /// assert!(stream.next().is_none());
    /// # Ok::<(), lanecast::Error>(())
    /// ```
    pub fn stream(&mut self, messages: &[Message], options: &ChatOptions) -> ReplyStream<'_> {
        let request = request_of(messages, options);
        let (sender, pieces) = mpsc::channel();
        let emit = move |delta: Delta| {
            let chunk = delta.into_json();
            if let Some(text) = chunk["choices"][0]["delta"]["content"].as_str().filter(|text| !text.is_empty()) {
                _ = sender.send(text.to_owned());
            }
        };
        // JSON would turn a number that is not finite into null, and so into the default.
        let sampling = GenerateOptions { temperature: options.temperature, top_p: options.top_p, ..Default::default() };
        let work = async move {
            sampling.check()?;
            self.answer(request, emit).await.map(|response| reply_of(&response))
        };
        ReplyStream { work: work.boxed_local(), pieces, outcome: None, has_ended: false }
    }

    /// Answers the body of a request to OpenAI's `/v1/chat/completions`, as `lanecast serve` would. That reaches what
    /// [`ChatOptions`] lacks, such as tools, penalties and logprobs. It cannot stream.
    ///
    /// ```
    /// use lanecast::{ChatModel, LoadOptions};
    /// use serde_json::json;
    ///
    /// let mut model = ChatModel::load("HuggingFaceTB/SmolLM2-135M-Instruct", &LoadOptions::default())?;
    /// let messages = json!([{"role": "user", "content": "Hi"}]);
    /// let response = model.request(json!({"messages": messages, "max_tokens": 1, "logprobs": true}))?;
    /// assert!(response["choices"][0]["logprobs"]["content"][0]["logprob"].is_number());
    /// # Ok::<(), lanecast::Error>(())
    /// ```
    pub fn request(&mut self, body: Value) -> Result<Value> {
        ensure!(body["stream"] != true, InvalidArgument, "stream: a request is answered whole; call `stream`");
        block_on(self.answer(body, drop))
    }

    /// Computes the KV cache of `messages` now, so that a later call whose messages start with them is quick. With
    /// `store` it is also written to the cache folder, where a later load of the same model finds it. Returns whether
    /// it was stored.
    pub fn prefill(&mut self, messages: &[Message], store: bool) -> Result<bool> {
        let body = json!({"messages": Value::from_iter(messages.iter().map(message_of)), "store": store});
        block_on(async {
            Ok(self.0.answer(self.0.prepare(Endpoint::Prefill, body, None).await?, drop).await?["stored"] == true)
        })
    }

    async fn answer(&self, body: Value, emit: impl FnMut(Delta)) -> Result<Value> {
        let call = self.0.prepare(Endpoint::Chat, body, None).await?;
        self.0.answer(call, emit).await
    }
}

impl ReplyStream<'_> {
    /// Generates what is left, and returns the whole reply.
    pub fn finish(self) -> Result<Reply> {
        self.outcome.unwrap_or_else(|| block_on(self.work))
    }
}

impl Iterator for ReplyStream<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        block_on(poll_fn(|context| {
            if let Ok(piece) = self.pieces.try_recv() {
                return Poll::Ready(Some(Ok(piece)));
            }
            if let Some(outcome) = &self.outcome {
                let is_news = !std::mem::replace(&mut self.has_ended, true);
                return Poll::Ready(outcome.as_ref().err().filter(|_| is_news).cloned().map(Err));
            }
            if let Poll::Ready(outcome) = self.work.poll_unpin(context) {
                self.outcome = Some(outcome);
                context.waker().wake_by_ref();
            }
            self.pieces.try_recv().map_or(Poll::Pending, |piece| Poll::Ready(Some(Ok(piece))))
        }))
    }
}

fn request_of(messages: &[Message], options: &ChatOptions) -> Value {
    let ChatOptions { max_tokens, temperature, top_k, top_p, seed, stop, json_schema } = options;
    let format = json_schema.as_ref().map(|schema| json!({"type": "json_schema", "json_schema": {"schema": schema}}));
    json!({
        "messages": Value::from_iter(messages.iter().map(message_of)),
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "stop": stop,
        "response_format": format,
        "stream": true,
    })
}

fn message_of(Message { role, content, files }: &Message) -> Value {
    let image = |data| json!({"type": "image_url", "image_url": {"url": format!("data:;base64,{data}")}});
    let audio = |data| json!({"type": "input_audio", "input_audio": {"data": data}});
    let images = files.images.iter().map(|file| image(BASE64_STANDARD.encode(file)));
    let sounds = files.audio.iter().map(|file| audio(BASE64_STANDARD.encode(file)));
    json!({"role": role, "content": Value::from_iter(images.chain(sounds).chain([text_part(content)]))})
}

fn reply_of(response: &Value) -> Reply {
    let choice = &response["choices"][0];
    let text = |field| choice["message"][field].as_str().map(String::from);
    let count = |field| response["usage"][field].as_u64().unwrap_or(0) as usize;
    Reply {
        text: text("content").unwrap_or_default(),
        reasoning: text("reasoning_content"),
        finish_reason: if choice["finish_reason"] == "length" { FinishReason::Length } else { FinishReason::Stop },
        prompt_tokens: count("prompt_tokens"),
        completion_tokens: count("completion_tokens"),
    }
}
