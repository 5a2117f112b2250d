//! Reads training data: a line of JSON for each conversation or text, as OpenAI's fine-tuning and TRL have them.

use lanecast_base::{Result, bail, ensure, error};
use lanecast_text::{Lesson, Text, check_length};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::fields::Fields;
use super::messages;
use crate::task::{Dataset, Example};

/// `name` is the data's, for messages. No example has over `context` tokens before its last.
pub fn read_examples(name: &str, lines: &str, text: &Text, context: usize) -> Result<Dataset> {
    text.tokenizer()?;
    let mut examples = Vec::new();
    let mut hasher = Sha256::new();
    // Files that have been joined have a byte-order mark where each began.
    let lines = lines.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
    for (line, json) in (1..).zip(lines).filter(|(_, json)| !json.is_empty()) {
        let mut read = || {
            let value: Value = serde_json::from_str(json).map_err(|cause| {
                let cause = cause.to_string().replace("line 1 ", "");
                error!(InvalidArgument, "it is not valid JSON ({cause}); each example must be on a line of its own")
            })?;
            hasher.update(value.to_string());
            lessons(value, text, context)
        };
        let lessons = read().map_err(|error| error.within(format_args!("{name}, line {line}")))?;
        examples.extend(lessons.into_iter().map(|Lesson { tokens, trained }| Example { line, tokens, trained }));
    }
    ensure!(!examples.is_empty(), InvalidArgument, "{name} has no examples");
    Ok(Dataset { examples, digest: hex::encode(&hasher.finalize()[..12]) })
}

/// Other fields, such as an id or a source, are passed over.
fn lessons(mut line: Value, text: &Text, context: usize) -> Result<Vec<Lesson>> {
    if line["messages"].is_null() {
        let Some(document) = line["text"].as_str() else {
            bail!(InvalidArgument, r#"it must be {{"messages": [...]}} or {{"text": "..."}}"#);
        };
        return pieces(document, text, context);
    }
    name_calls(&mut line["messages"]);
    let conversation = messages::conversation(&mut Fields::new(line, String::new())?)?;
    let has_files = !conversation.files.images.is_empty() || !conversation.files.audio.is_empty();
    ensure!(!has_files, InvalidArgument, "it has an image or a recording, and only text can be trained on");
    check_length(conversation.bytes(), context)?;
    let count = conversation.messages.len();
    ensure!(count <= context, ContextOverflow, "it has {count} messages, and the context holds {context} tokens");
    let lessons = text.lessons(&conversation)?;
    let longest = lessons.iter().map(|lesson| lesson.tokens.len() - 1).fold(0, usize::max);
    ensure!(
        longest <= context,
        ContextOverflow,
        "it has {longest} tokens, and the context holds {context}; raise that"
    );
    Ok(lessons)
}

/// All of a text is trained, and its end. A long one is cut into pieces.
fn pieces(document: &str, text: &Text, context: usize) -> Result<Vec<Lesson>> {
    ensure!(!document.is_empty(), InvalidArgument, "its text is empty");
    let mut tokens = text.prompt(document)?.tokens;
    let has_end = tokens.last().is_some_and(|last| text.end_tokens.contains(last));
    tokens.extend(text.end_tokens.first().filter(|_| !has_end));
    ensure!(tokens.len() > 1, InvalidArgument, "its text is only one token");
    let piece = |first: usize| {
        let tokens = tokens[first..tokens.len().min(first + context + 1)].to_vec();
        Lesson { trained: std::iter::once(1..tokens.len()).collect(), tokens }
    };
    Ok((0..tokens.len() - 1).step_by(context).map(piece).collect())
}

/// Datasets often leave out the ids of tool calls, which a request must have. Results then follow in their calls' order.
fn name_calls(messages: &mut Value) {
    let mut count = 0;
    let mut unanswered = Vec::new().into_iter();
    for message in messages.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        if let Some(calls) = message.get_mut("tool_calls").and_then(Value::as_array_mut) {
            let ids = calls.iter_mut().filter_map(Value::as_object_mut).map(|call| {
                count += 1;
                filled(call, "id", format!("call{count:05}").into())
            });
            unanswered = Vec::from_iter(ids).into_iter();
        } else if message.get("role").is_some_and(|role| role == "tool") {
            filled(message, "tool_call_id", unanswered.next().unwrap_or_default());
        }
    }
}

/// What the field has, once it has been given `default` if it had nothing.
fn filled(object: &mut Map<String, Value>, key: &str, default: Value) -> Value {
    let field = object.entry(key).or_insert(Value::Null);
    if field.is_null() {
        *field = default;
    }
    field.clone()
}
