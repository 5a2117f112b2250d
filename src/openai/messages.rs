//! Checks a request's messages and tools, and gives them the shapes that templates expect.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::error::{Result, ensure};
use crate::text::Conversation;

const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

pub fn conversation(request: &mut Fields) -> Result<Conversation> {
    let mut images = Vec::new();
    let messages = request.objects("messages")?.into_iter().map(|fields| message(fields, &mut images));
    let messages = messages.collect::<Result<Vec<_>>>()?;
    ensure!(!messages.is_empty(), InvalidArgument, "messages: there are no messages");
    let tools = request.objects("tools")?.into_iter().map(tool).collect::<Result<Vec<_>>>()?;
    let mut names = std::collections::BTreeSet::new();
    if let Some(name) = tools.iter().map(|tool| &tool["function"]["name"]).find(|name| !names.insert(name.as_str())) {
        return Err(request.invalid("tools", format!("two are named {name}")));
    }
    let variables: Map<_, _> = request.optional("chat_template_kwargs")?.unwrap_or_default();
    if let Some(name) = RESERVED_VARIABLES.iter().find(|&&name| variables.contains_key(name)) {
        return Err(request.invalid("chat_template_kwargs", format!("{name} cannot be set here")));
    }
    Ok(Conversation { messages, tools, variables, images })
}

fn message(mut fields: Fields, images: &mut Vec<Vec<u8>>) -> Result<Value> {
    let role = fields.required::<String>("role")?;
    let role = match &role[..] {
        "developer" => "system",
        known @ ("system" | "user" | "assistant" | "tool") => known,
        _ => return Err(fields.invalid("role", "must be system, developer, user, assistant or tool")),
    };
    let content = match fields.value("content") {
        None if role == "assistant" => "".into(),
        Some(text @ Value::String(_)) => text,
        Some(Value::Array(parts)) => content(&parts, images).map_err(|problem| fields.invalid("content", problem))?,
        _ => return Err(fields.invalid("content", "must be a string or a list of text and image_url parts")),
    };
    let mut message = json!({"role": role, "content": content});
    for field in ["name", "tool_call_id", "reasoning_content"] {
        if let Some(text) = fields.optional::<String>(field)? {
            message[field] = text.into();
        }
    }
    // Some templates know it by this name, which transformers fills in too.
    if let Some(thought) = message.get("reasoning_content").cloned() {
        message["thinking"] = thought;
    }
    let calls = fields.objects("tool_calls")?.into_iter().map(call).collect::<Result<Vec<_>>>()?;
    if !calls.is_empty() {
        ensure!(role == "assistant", InvalidArgument, "{}: only the assistant calls", fields.name("tool_calls"));
        message["tool_calls"] = calls.into();
    }
    // Clients send back the messages that they were given, with what they added to them.
    fields.finish(&["annotations", "refusal", "parsed"]).map(|()| message)
}

/// A string, unless some part is an image. Those are added to `images`.
fn content(parts: &[Value], images: &mut Vec<Vec<u8>>) -> Result<Value, &'static str> {
    let mut shaped = Vec::new();
    for part in parts {
        match (part["type"].as_str(), part["text"].as_str(), part["image_url"]["url"].as_str()) {
            (Some("text"), Some(text), _) => shaped.push(json!({"type": "text", "text": text})),
            (Some("image_url"), _, Some(url)) => {
                images.push(data_of(url)?);
                shaped.push(json!({"type": "image"}));
            }
            _ => return Err("must be a string or a list of text and image_url parts"),
        }
    }
    let text: Option<String> = shaped.iter().map(|part| part["text"].as_str()).collect();
    Ok(text.map_or(shaped.into(), Value::from))
}

/// No other address is fetched, since a server would then fetch whatever its clients name.
fn data_of(url: &str) -> Result<Vec<u8>, &'static str> {
    let parts = url.split_once(',').filter(|(kind, _)| kind.starts_with("data:") && kind.ends_with(";base64"));
    let (_, data) = parts.ok_or("an image's url must be a data URL in base64")?;
    BASE64_STANDARD.decode(data.replace(['\r', '\n'], "")).map_err(|_| "an image's data URL is not valid base64")
}

fn call(mut fields: Fields) -> Result<Value> {
    fields.only("type", "function".into())?;
    let mut function = fields.object("function")?;
    let name = function.required::<String>("name")?;
    let arguments = match function.value("arguments").filter(|arguments| arguments != "") {
        None => json!({}),
        Some(Value::String(json)) => serde_json::from_str(&json).unwrap_or_default(),
        Some(parsed) => parsed,
    };
    ensure!(arguments.is_object(), InvalidArgument, "{}: must be the JSON of an object", function.name("arguments"));
    let id = fields.required::<String>("id")?;
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

/// Templates print a tool, so its fields keep their order.
fn tool(mut fields: Fields) -> Result<Value> {
    let whole = fields.peek().clone();
    fields.only("type", "function".into())?;
    let mut function = fields.object("function")?;
    let mut tool = Value::from(whole);
    tool["function"] = function.peek().clone().into();

    let name = function.required::<String>("name")?;
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) {
        return Err(function.invalid("name", "must be of letters, digits, _, - and ."));
    }
    function.optional::<String>("description")?;
    function.object("parameters")?.only("type", "object".into())?;
    function.flag("strict")?;
    fields.finish(&[]).map(|()| tool)
}
