//! What transformers adds to Jinja, with Python's output to the character.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::Value;
use web_time::{SystemTime, UNIX_EPOCH};

const MAX_INDENT: usize = 64;

pub fn add_to(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", |value: minijinja::Value| printed(&value));
    environment.set_formatter(|output, _, value| Ok(output.write_str(&printed(value))?));
}

/// Python's `str`.
fn printed(value: &minijinja::Value) -> String {
    let number =
        f64::try_from(value.clone()).ok().filter(|it| value.is_number() && !value.is_integer() && it.is_finite());
    number.map_or_else(|| value.to_string(), float)
}

/// Python's `json.dumps`, with characters beyond ASCII left as they are.
pub fn dumps(value: &Value) -> String {
    JsonStyle { indent: None, comma: ", ", colon: ": " }.write(value, 0)
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// In UTC.
fn strftime_now(format: &str) -> Result<String, Error> {
    let seconds = SystemTime::now().duration_since(UNIX_EPOCH).map_err(failure)?.as_secs();
    let (now, mut text) = (chrono::DateTime::from_timestamp(seconds as i64, 0).unwrap_or_default(), String::new());
    write!(text, "{}", now.format(format)).map_err(|_| failure(format!("{format} is not a date format")))?;
    Ok(text)
}

fn tojson(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut value = serde_json::to_value(value).map_err(failure)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        None => (if indent.is_some() { "," } else { ", " }, ": "),
        Some([comma, colon]) => (&comma[..], &colon[..]),
        Some(_) => return Err(failure("tojson takes two separators")),
    };
    let json = JsonStyle { indent, comma, colon }.write(&value, 0);
    let in_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let escape = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
    Ok(if in_ascii { json.encode_utf16().map(escape).collect() } else { json })
}

struct JsonStyle<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
}

impl JsonStyle<'_> {
    fn write(&self, value: &Value, depth: usize) -> String {
        let inner = |value| self.write(value, depth + 1);
        let (open, items, close): (_, Vec<_>, _) = match value {
            Value::Array(items) if !items.is_empty() => ('[', items.iter().map(inner).collect(), ']'),
            Value::Object(members) if !members.is_empty() => {
                let member =
                    |(key, value): (&String, _)| format!("{}{}{}", Value::from(&key[..]), self.colon, inner(value));
                ('{', members.iter().map(member).collect(), '}')
            }
            Value::Number(number) if number.is_f64() => return float(number.as_f64().unwrap_or_default()),
            plain => return plain.to_string(),
        };
        let line = |depth| self.indent.map_or_else(String::new, |indent| format!("\n{}", " ".repeat(indent * depth)));
        let items = items.join(&format!("{}{}", self.comma, line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
}

/// Python gives an exponent a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
