//! What a tool's schema says of an argument, where a syntax writes them one by one.

use serde_json::{Map, Value};

pub const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

/// Schemas looked at for one argument. References may go in circles.
const MAX_STEPS: usize = 256;

pub fn property<'a>(parameters: &'a Value, key: &str) -> &'a Value {
    let joined = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|keyword| parameters[keyword].as_array()).flatten();
    let mut parts = [parameters].into_iter().chain(joined.map(|part| resolved(part, parameters)));
    parts.find_map(|part| part["properties"].get(key)).unwrap_or(&parameters["additionalProperties"])
}

fn target<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// The schema that this one only stands for, by a reference or an `allOf` of one.
pub fn resolved<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let inner = |&schema: &&'a Value| match schema["allOf"].as_array().map(Vec::as_slice) {
        Some([only]) if other_keyword(schema, &["allOf", DEFINITIONS[0], DEFINITIONS[1]]).is_none() => Some(only),
        _ if other_keyword(schema, &["$ref", DEFINITIONS[0], DEFINITIONS[1]]).is_none() => target(schema, root),
        _ => None,
    };
    std::iter::successors(Some(schema), inner).take(MAX_STEPS).last().unwrap_or(schema)
}

/// A whole document, with the keywords that its top level stands for.
pub fn flattened(root: &Value) -> Value {
    with_definitions(resolved(root, root), root)
}

pub fn with_definitions(schema: &Value, root: &Value) -> Value {
    let Some(schema) = schema.as_object() else { return schema.clone() };
    let definitions = DEFINITIONS.iter().filter_map(|&key| Some((key.into(), root.get(key)?.clone())));
    Map::from_iter(schema.clone().into_iter().chain(definitions)).into()
}

/// By its types and constants alone.
pub fn admits(schema: &Value, root: &Value, value: &Value) -> bool {
    fn within(schema: &Value, root: &Value, value: &Value, steps: &mut usize) -> bool {
        *steps += 1;
        let is_type = |name: &Value| name.as_str().is_some_and(|name| has_type(value, name));
        let listed = |keyword: &str| schema[keyword].as_array().map(|list| list.iter());
        let is_spent = *steps > MAX_STEPS;
        let mut holds = |part: &Value| within(part, root, value, steps);
        !is_spent
            && *schema != false
            && listed("type")
                .map_or(schema["type"].is_null() || is_type(&schema["type"]), |mut names| names.any(is_type))
            && schema.get("const").is_none_or(|only| only == value)
            && listed("enum").is_none_or(|mut choices| choices.any(|choice| choice == value))
            && target(schema, root).is_none_or(&mut holds)
            && listed("allOf").is_none_or(|mut parts| parts.all(&mut holds))
            && ["anyOf", "oneOf"].into_iter().filter_map(listed).all(|mut choices| choices.any(&mut holds))
    }
    within(schema, root, value, &mut 0)
}

fn has_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => {
            name == "number" || name == "integer" && number.as_f64().is_some_and(|it| it.fract() == 0.0)
        }
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

/// Whether a schema asks for any string, or for one of a list. A grammar can spell those without JSON's quotes.
pub fn is_bare_string(schema: &Value) -> bool {
    schema["type"] == "string" && other_keyword(schema, &["type", "enum"]).is_none()
}

/// A keyword that is not among `known` and does more than describe.
pub fn other_keyword<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a str> {
    const NOTES: [&str; 9] =
        ["description", "title", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$schema"];
    schema.as_object()?.keys().map(String::as_str).find(|key| !known.contains(key) && !NOTES.contains(key))
}
