//! `/v1/responses`: a chat in other shapes. Its request becomes a chat's, and the chat's chunks become its events.

mod input;
mod memory;
mod output;

use lanecast_base::Result;
pub use memory::ResponseStore;
use output::OutputItems;
use serde_json::{Value, json};

use super::fields::{CLIENT, Fields, HARMLESS};
use super::generation::GenerationRequest;
use super::{chat, fresh_number, now};
use crate::task::Model;

/// The fields that are as in a chat.
const SHARED: &[&str] = &[
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "stop",
    "ignore_eos",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "parallel_tool_calls",
    "top_logprobs",
    "chat_template_kwargs",
];

/// Those that a response repeats.
const ECHOED: &[&str] = &[
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
];

/// These concern OpenAI's own tools and records. Whatever `truncation` says, too long a conversation is refused.
const IDLE: &[&str] = &["client_metadata", "max_tool_calls", "stream_options", "truncation"];

pub struct ResponseRequest {
    generation: GenerationRequest,
    /// The response before it has any output.
    envelope: Value,
    /// If they are to be stored. The instructions are not among them.
    messages: Option<Vec<Value>>,
    pub streams: bool,
}

impl ResponseRequest {
    pub async fn prepare(model: &Model, memory: &ResponseStore, mut request: Fields) -> Result<Self> {
        let envelope = envelope(&request);
        let stores = request.optional("store")?.unwrap_or(true);
        let streams = request.flag("stream")?;
        let messages = input::messages(&mut request, memory)?;
        let instructed = input::instructed(messages.clone(), request.optional("instructions")?);
        let generation = chat::prepare(model, as_chat(request, instructed)?).await?;
        Ok(Self { generation, envelope, messages: stores.then_some(messages), streams })
    }

    pub async fn run(
        self,
        model: &Model,
        name: &str,
        memory: &ResponseStore,
        emit: &mut dyn FnMut(Value),
    ) -> Result<Value> {
        let Self { generation, envelope: mut response, messages, streams } = self;
        let mut sequence = 0u64..;
        let mut send = |mut event: Value| {
            if streams {
                event["sequence_number"] = sequence.next().into();
                emit(event);
            }
        };
        response["model"] = name.into();
        send(json!({"type": "response.created", "response": response}));
        send(json!({"type": "response.in_progress", "response": response}));

        let mut output = OutputItems::new(&mut send);
        let chat = generation.run(model, name, &mut |_, _| {}, &mut |chunk| output.push(&chunk["choices"][0])).await?;
        let is_cut = chat["choices"][0]["finish_reason"] == "length";
        let status = if is_cut { "incomplete" } else { "completed" };
        let mut items = output.finish(status);
        if let Some(messages) = messages {
            input::store(memory, &response["id"], messages, &items)?;
        }
        if !streams {
            items.retain(|item| !input::is_broken_call(&item["type"], &item["status"]));
        }
        response["status"] = status.into();
        response["incomplete_details"] = is_cut.then(|| json!({"reason": "max_output_tokens"})).into();
        response["output"] = items.into();
        response["usage"] = usage(&chat["usage"]);
        send(json!({"type": format!("response.{status}"), "response": response}));
        Ok(response)
    }
}

/// Whoever has an id can go on from what it names. The keys of the hash are random, so it cannot be guessed.
fn secret_id(prefix: &str) -> String {
    format!("{prefix}_{:016x}{:016x}", fresh_number(), fresh_number())
}

fn envelope(request: &Fields) -> Value {
    let mut response = json!({
        "id": secret_id("resp"),
        "object": "response",
        "created_at": now().as_secs(),
        "status": "in_progress",
        "error": null,
        "incomplete_details": null,
        "output": [],
        "usage": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "store": true,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
    });
    for &field in ECHOED {
        response[field] = request.peek().get(field).unwrap_or(&response[field]).clone();
    }
    response
}

fn as_chat(mut request: Fields, messages: Vec<Value>) -> Result<Fields> {
    let mut chat = json!({"stream": true});
    chat["messages"] = messages.into();
    for &field in SHARED.iter().chain(CLIENT) {
        chat[field] = request.value(field).into();
    }
    chat["max_tokens"] = request.optional::<usize>("max_output_tokens")?.into();
    chat["tools"] = request.objects("tools")?.into_iter().map(tool).collect::<Result<_>>()?;
    chat["tool_choice"] = match request.value("tool_choice") {
        Some(choice) if choice["type"] == "function" => json!({"function": choice}),
        choice => choice.into(),
    };

    let included: Vec<String> = request.optional("include")?.unwrap_or_default();
    let has_logprobs = included.iter().any(|it| it == "message.output_text.logprobs");
    chat["logprobs"] = (has_logprobs || chat["top_logprobs"].as_u64() > Some(0)).into();

    let mut reasoning = request.object("reasoning")?;
    chat["reasoning_effort"] = reasoning.optional::<String>("effort")?.into();
    reasoning.finish(&["summary", "generate_summary"])?;

    let mut text = request.object("text")?;
    chat["verbosity"] = text.optional::<String>("verbosity")?.into();
    chat["response_format"] = format(text.object("format")?)?;
    text.finish(&[])?;

    request.only("background", false.into())?;
    request.finish(&[HARMLESS, IDLE].concat())?;
    Fields::new(chat, String::new())
}

fn tool(mut fields: Fields) -> Result<Value> {
    fields.only("type", "function".into())?;
    Ok(json!({"type": "function", "function": fields.peek()}))
}

fn format(mut fields: Fields) -> Result<Value> {
    let format = match fields.optional::<String>("type")?.as_deref() {
        None | Some("text") => Value::Null,
        Some("json_object") => json!({"type": "json_object"}),
        Some("json_schema") => {
            let schema = fields.required::<Value>("schema")?;
            json!({"type": "json_schema", "json_schema": {"schema": schema, "description": fields.value("description")}})
        }
        Some(_) => return Err(fields.invalid("type", "must be text, json_object or json_schema")),
    };
    fields.finish(&["name", "description", "strict"]).map(|()| format)
}

fn usage(chat: &Value) -> Value {
    let reasoning_tokens = chat["completion_tokens_details"]["reasoning_tokens"].as_u64().unwrap_or(0);
    let cached_tokens = &chat["prompt_tokens_details"]["cached_tokens"];
    json!({
        "input_tokens": chat["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": chat["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": chat["total_tokens"],
    })
}
