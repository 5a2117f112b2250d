//! `/v1/chat/completions`.

use lanecast_base::{Result, bail, ensure};
use lanecast_text::{Calls, Conversation, Demand, ReplyForm, ReplyPart, ReplyReader, Tokenizer};
use serde_json::{Value, json};

use super::fields::{Fields, HARMLESS};
use super::generation::{ChoiceKind, ChoiceWriter, GenerationRequest, Token};
use super::{fresh_id, messages};
use crate::task::{FinishReason, Logprob, Model, Piece};

pub async fn prepare(model: &Model, mut request: Fields) -> Result<GenerationRequest> {
    let (conversation, demand) = conversation(&mut request)?;
    if let Calls::Named(name) = &demand.calls {
        let is_offered = conversation.tools.iter().any(|tool| tool["function"]["name"] == *name);
        ensure!(is_offered, InvalidArgument, "tool_choice: {name} is not among the tools");
    }
    let has_tools = !conversation.tools.is_empty();
    ensure!(has_tools || demand.calls != Calls::Required, InvalidArgument, "tool_choice: there are no tools");

    let mut generation = GenerationRequest::new(&mut request)?;
    let options = &mut generation.options;
    options.max_tokens = request.optional("max_completion_tokens")?.or(options.max_tokens);
    let has_logprobs = request.flag("logprobs")?;
    let top = request.optional("top_logprobs")?.unwrap_or(0);
    ensure!(has_logprobs || top == 0, InvalidArgument, "top_logprobs: needs logprobs to be true");
    options.top_logprobs = has_logprobs.then_some(top);
    request.only("modalities", json!(["text"]))?;
    // It only promises speed.
    request.value("prediction");
    let scope = request.scope();
    request.finish(HARMLESS)?;

    let tokenizer = model.text.tokenizer()?;
    let (prompt, mut form) = model.converse(conversation, scope).await?;
    options.special_tokens = form.has_special_markers(tokenizer);
    options.constraint = form.grammar(&demand, tokenizer)?.map(|grammar| model.constrain(&grammar)).transpose()?;
    generation.kind = ChoiceKind::Chat { form, parallel: demand.parallel };
    generation.of([Ok(prompt)].into_iter(), model).await
}

/// With all that the model is shown.
pub fn conversation(request: &mut Fields) -> Result<(Conversation, Demand)> {
    let shown = request.peek().get("response_format").and_then(|format| shown_schema(&format["json_schema"]));
    let demand = take_demand(request)?;
    let mut conversation = messages::conversation(request)?;
    if request.value("tool_choice").is_some_and(|choice| choice == "none") {
        conversation.tools.clear();
    }
    if let (true, Some(schema)) = (request.optional("show_schema")?.unwrap_or(true), shown) {
        conversation.ask_for(schema);
    }
    Ok((conversation, demand))
}

/// With the format's description, unless it has one of its own.
fn shown_schema(format: &Value) -> Option<Value> {
    let mut schema = format.get("schema")?.clone();
    if let (Some(keywords), text @ Value::String(_)) = (schema.as_object_mut(), &format["description"]) {
        keywords.entry("description").or_insert(text.clone());
    }
    Some(schema)
}

pub fn demand_of(body: &Value) -> Result<Demand> {
    take_demand(&mut Fields::new(body.clone(), String::new())?)
}

/// Leaves the tools and the choice among them to be read again.
fn take_demand(request: &mut Fields) -> Result<Demand> {
    let [tools, choice] = ["tools", "tool_choice"].map(|field| request.peek().get(field).unwrap_or(&Value::Null));
    let is_strict = tools.as_array().into_iter().flatten().any(|tool| tool["function"]["strict"] == true);
    let calls = match (choice.as_str().or(choice.is_null().then_some("auto")), choice["function"]["name"].as_str()) {
        (Some("auto"), _) if is_strict => Calls::Strict,
        (Some("auto" | "none"), _) => Calls::Free,
        (Some("required"), _) => Calls::Required,
        (None, Some(name)) => Calls::Named(name.into()),
        _ => bail!(InvalidArgument, "tool_choice: must be none, auto, required or a named function"),
    };
    let mut format = request.object("response_format")?;
    let schema = match format.optional::<String>("type")?.as_deref() {
        None | Some("text") => None,
        Some("json_object") => Some(json!({"type": "object"})),
        Some("json_schema") => {
            let mut described = format.object("json_schema")?;
            let schema = described.value("schema").ok_or_else(|| described.invalid("schema", "is missing"))?;
            described.finish(&["name", "description", "strict"])?;
            Some(schema)
        }
        Some(_) => return Err(format.invalid("type", "must be text, json_object or json_schema")),
    };
    format.finish(&[])?;
    Ok(Demand { schema, calls, parallel: request.optional("parallel_tool_calls")?.unwrap_or(true) })
}

/// Builds the whole message from the very deltas that it streams, but for calls that break off.
pub struct ChatChoice<'a> {
    form: &'a ReplyForm,
    tokenizer: &'a Tokenizer,
    parallel: bool,
    reader: ReplyReader<'a>,
    has_started: bool,
    reasoning: String,
    content: String,
    calls: Vec<StreamedCall>,
    /// Whether the call that is being read is one too many.
    skips_call: bool,
    logprobs: Vec<Value>,
}

struct StreamedCall {
    id: String,
    name: String,
    arguments: String,
}

impl StreamedCall {
    fn is_whole(&self) -> bool {
        serde_json::from_str::<Value>(&self.arguments).is_ok()
    }

    fn to_json(&self) -> Value {
        json!({"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}

impl<'a> ChatChoice<'a> {
    pub fn new(form: &'a ReplyForm, tokenizer: &'a Tokenizer, parallel: bool) -> Self {
        let (reasoning, content, calls, skips_call, logprobs) = Default::default();
        let reader = ReplyReader::new(form);
        Self { form, tokenizer, parallel, reader, has_started: false, reasoning, content, calls, skips_call, logprobs }
    }

    fn read(&mut self, text: &str, is_last: bool) -> Vec<Value> {
        let mut deltas = Vec::new();
        if !std::mem::replace(&mut self.has_started, true) {
            deltas.push(json!({"role": "assistant", "content": ""}));
        }
        for part in self.reader.read(text, is_last) {
            deltas.push(match part {
                ReplyPart::Reasoning(text) => {
                    self.reasoning += &text;
                    json!({"reasoning_content": text})
                }
                ReplyPart::Text(text) => {
                    self.content += &text;
                    json!({"content": text})
                }
                ReplyPart::Call(name) => {
                    self.skips_call = !self.parallel && self.calls.iter().any(StreamedCall::is_whole);
                    if self.skips_call {
                        continue;
                    }
                    let call = StreamedCall { id: fresh_id(), name, arguments: String::new() };
                    let mut delta = call.to_json();
                    delta["index"] = self.calls.len().into();
                    self.calls.push(call);
                    json!({"tool_calls": [delta]})
                }
                ReplyPart::Arguments(_) if self.skips_call => continue,
                ReplyPart::Arguments(json) => {
                    let index = self.calls.len() - 1;
                    self.calls[index].arguments += &json;
                    json!({"tool_calls": [{"index": index, "function": {"arguments": json}}]})
                }
            });
        }
        deltas
    }

    fn describe(&self, logprob: &Logprob) -> Value {
        let Token { text, bytes, logprob } = Token::new(logprob, self.tokenizer);
        json!({"token": text, "logprob": logprob, "bytes": bytes})
    }
}

impl ChoiceWriter for ChatChoice<'_> {
    fn push(&mut self, piece: Piece) -> Vec<Value> {
        let is_stray = self.form.has_special_markers(self.tokenizer) && self.form.is_stray(piece.text, self.tokenizer);
        let mut updates = updates(self.read(if is_stray { "" } else { piece.text }, false));
        if let Some(logprobs) = piece.logprobs {
            let mut entry = self.describe(&logprobs.chosen);
            entry["top_logprobs"] = logprobs.top.iter().map(|logprob| self.describe(logprob)).collect();
            // OpenAI's Python client would count logprobs twice if they came with the role.
            let has_carrier = updates.last().is_some_and(|update| update["delta"]["role"].is_null());
            let mut carrier = updates.pop_if(|_| has_carrier).unwrap_or(json!({"delta": {}}));
            carrier["logprobs"] = json!({"content": [entry], "refusal": null});
            updates.push(carrier);
            self.logprobs.push(entry);
        }
        updates
    }

    fn finish(&mut self, reason: FinishReason) -> (Vec<Value>, Value) {
        let mut updates = updates(self.read("", true));
        let calls = Vec::from_iter(self.calls.iter().filter(|call| call.is_whole()).map(StreamedCall::to_json));
        let has_calls = !calls.is_empty();
        let reason = if has_calls && reason == FinishReason::Stop { json!("tool_calls") } else { json!(reason) };
        updates.push(json!({"delta": {}, "finish_reason": reason}));

        let content = Some(&self.content).filter(|content| !content.is_empty() || !has_calls);
        let mut message = json!({"role": "assistant", "content": content});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = json!(self.reasoning);
        }
        if has_calls {
            message["tool_calls"] = json!(calls);
        }
        let logprobs = (!self.logprobs.is_empty()).then(|| json!({"content": self.logprobs, "refusal": null}));
        (updates, json!({"message": message, "logprobs": logprobs, "finish_reason": reason}))
    }
}

fn updates(deltas: Vec<Value>) -> Vec<Value> {
    deltas.into_iter().map(|delta| json!({"delta": delta})).collect()
}
