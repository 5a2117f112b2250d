//! Parses tool calls.

use serde_json::{Map, Value};

use super::cursor::{Cursor, Failure, Parsed};
use super::syntax::{MISTRAL_ARGUMENTS, MISTRAL_ID, XML_VALUE_END};
use super::{Syntax, Tool, ToolCall};

/// The calls in one pair of brackets. They must be to these tools.
pub fn parse(cursor: &mut Cursor, syntax: Syntax, tools: &[Tool]) -> Parsed<Vec<ToolCall>> {
    let (open, close) = syntax.brackets();
    cursor.expect(open)?;
    let calls = match syntax.is_list() {
        true => cursor.expect("[").and_then(|()| cursor.items("]", |cursor| call(cursor, syntax, tools)))?,
        false => vec![call(cursor, syntax, tools)?],
    };
    // A model may end its turn without the closing bracket.
    if !close.is_empty() && !cursor.is_at_end() {
        cursor.expect(close)?;
    }
    let is_offered = |call: &ToolCall| tools.iter().any(|tool| tool.name == call.name);
    if !calls.is_empty() && calls.iter().all(is_offered) { Ok(calls) } else { Err(Failure::Invalid) }
}

fn call(cursor: &mut Cursor, syntax: Syntax, tools: &[Tool]) -> Parsed<ToolCall> {
    let (name, arguments) = match syntax {
        Syntax::Hermes | Syntax::Llama | Syntax::MistralList | Syntax::Granite | Syntax::Phi => {
            return ToolCall::from_json(&cursor.value()?).ok_or(Failure::Invalid);
        }
        Syntax::Mistral => {
            let name = cursor.word()?;
            if cursor.eat(MISTRAL_ID)? {
                cursor.word()?;
            }
            cursor.expect(MISTRAL_ARGUMENTS)?;
            cursor.expect("{")?;
            (name, cursor.members(":", "}")?)
        }
        Syntax::Pythonic => {
            let name = cursor.word()?;
            cursor.expect("(")?;
            (name, cursor.members("=", ")")?)
        }
        Syntax::Gemma => {
            cursor.expect("call:")?;
            let name = cursor.word()?;
            cursor.expect("{")?;
            (name, cursor.members(":", "}")?)
        }
        Syntax::Xml => {
            cursor.expect("<function=")?;
            let name = cursor.word()?;
            let tool = tools.iter().find(|tool| tool.name == name).ok_or(Failure::Invalid)?;
            cursor.expect(">")?;
            (name, xml_arguments(cursor, &tool.parameters)?)
        }
    };
    Ok(ToolCall { name: name.into(), arguments })
}

fn xml_arguments(cursor: &mut Cursor, parameters: &Value) -> Parsed<Map<String, Value>> {
    let mut arguments = Map::new();
    while !cursor.eat("</function>")? {
        cursor.expect("<parameter=")?;
        let key = cursor.until(">")?;
        arguments.insert(key.into(), xml_value(cursor, &parameters["properties"][key])?);
    }
    Ok(arguments)
}

/// A string has no quotes here, so only its schema tells `1` from `"1"`.
fn xml_value(cursor: &mut Cursor, schema: &Value) -> Parsed<Value> {
    if !is_bare_string(schema) {
        let mut ahead = cursor.clone();
        match ahead.value().and_then(|value| ahead.expect(XML_VALUE_END).map(|()| value)) {
            Ok(value) if !is_rather_text(&value, schema) => {
                *cursor = ahead;
                return Ok(value);
            }
            Err(Failure::Unfinished) => return Err(Failure::Unfinished),
            _ => {}
        }
    }
    let text = cursor.until(XML_VALUE_END)?;
    let text = text.strip_prefix('\n').unwrap_or(text);
    Ok(text.strip_suffix('\n').unwrap_or(text).into())
}

/// Whether a schema allows strings, and surely not this value's type.
fn is_rather_text(value: &Value, schema: &Value) -> bool {
    let kinds: &[_] = match value {
        Value::Null => &["null"],
        Value::Bool(_) => &["boolean"],
        Value::Number(_) => &["number", "integer"],
        Value::String(_) => &["string"],
        Value::Array(_) => &["array"],
        Value::Object(_) => &["object"],
    };
    names_type(schema, "string")
        && !kinds.iter().any(|kind| names_type(schema, kind))
        && alternatives(schema).all(|alternative| !alternative["type"].is_null())
}

fn alternatives(schema: &Value) -> impl Iterator<Item = &Value> {
    ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten()
}

fn names_type(schema: &Value, kind: &str) -> bool {
    schema["type"] == kind
        || schema["type"].as_array().is_some_and(|kinds| kinds.iter().any(|named| named == kind))
        || alternatives(schema).any(|alternative| names_type(alternative, kind))
}

/// Whether a schema asks for any string, or for one of a list. A grammar can spell those without JSON's quotes.
pub fn is_bare_string(schema: &Value) -> bool {
    schema["type"] == "string" && other_keyword(schema, &["type", "enum"]).is_none()
}

/// A keyword that is not among `known` and does more than describe.
pub fn other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a str> {
    const NOTES: [&str; 7] = ["description", "title", "default", "examples", "deprecated", "$comment", "$schema"];
    schema.as_object()?.keys().map(String::as_str).find(|key| !known.contains(key) && !NOTES.contains(key))
}
