//! Chat templates, rendered as transformers renders them.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind, Value, context};
use serde::{Deserialize, Serialize};
use web_time::{SystemTime, UNIX_EPOCH};

use crate::error::{Result, error};

/// A template comes with the model, so it must not be able to run or write for ever.
const FUEL: u64 = 20_000_000;
const MAX_OWN_TEXT: usize = 1 << 20;
const MAX_GROWTH: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    pub fn new(source: Option<&str>, bos: Option<String>, eos: Option<String>) -> Result<Self> {
        let source =
            source.ok_or_else(|| error!(ChatTemplate, "the model has no chat template; use its instruct variant"))?;
        let invalid = |cause| error!(ChatTemplate, "the model's chat template is invalid: {cause}");
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(invalid)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", tojson);
        environment.add_global("bos_token", bos.unwrap_or_default());
        environment.add_global("eos_token", eos.unwrap_or_default());
        environment.add_template_owned("chat", normalize(source)).map_err(invalid)?;
        Ok(Self { environment })
    }

    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let given: usize = messages.iter().map(|message| message.content.len() + message.role.len() + 64).sum();
        let mut output =
            Limited { text: Vec::new(), limit: given.saturating_mul(MAX_GROWTH).saturating_add(MAX_OWN_TEXT) };
        let messages = Value::from(Serde(messages));
        let context = context! { messages, add_generation_prompt => true, tools => (), documents => () };
        let template = self.environment.get_template("chat");
        match template.and_then(|template| template.render_captured_to(context, &mut output).map(drop)) {
            Ok(()) => Ok(String::from_utf8_lossy(&output.text).into_owned()),
            Err(cause) if cause.kind() == ErrorKind::WriteFailure => {
                Err(error!(ChatTemplate, "the model's chat template writes more than {} bytes", output.limit))
            }
            Err(cause) => Err(error!(ChatTemplate, "the model's chat template refused these messages: {cause}")),
        }
    }
}

struct Limited {
    text: Vec<u8>,
    limit: usize,
}

impl std::io::Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.text.write(&bytes[..bytes.len().min(self.limit - self.text.len())])
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Jinja reads every line ending as `\n`. The `generation` tags only mark text for training.
fn normalize(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            source = source.replace(&format!("{open} {tag} {close}"), &format!("{open} {plain} {close}"));
        }
    }
    source
}

fn failure(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// In UTC.
fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let seconds = SystemTime::now().duration_since(UNIX_EPOCH).map_err(failure)?.as_secs();
    let (now, mut text) = (chrono::DateTime::from_timestamp(seconds as i64, 0).unwrap_or_default(), String::new());
    write!(text, "{}", now.format(format)).map_err(|_| failure(format!("{format} is not a date format")))?;
    Ok(text)
}

/// Python's `json.dumps`: no HTML is escaped, and a space follows each separator.
fn tojson(value: Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut json = Vec::new();
    match options.get::<Option<usize>>("indent")? {
        Some(indent) => {
            let indent = " ".repeat(indent.min(64));
            let formatter = serde_json::ser::PrettyFormatter::with_indent(indent.as_bytes());
            value.serialize(&mut serde_json::Serializer::with_formatter(&mut json, formatter))
        }
        None => value.serialize(&mut serde_json::Serializer::with_formatter(&mut json, Spaced)),
    }
    .map_err(failure)?;
    String::from_utf8(json).map_err(failure)
}

struct Spaced;

impl serde_json::ser::Formatter for Spaced {
    fn begin_array_value<W: ?Sized + std::io::Write>(&mut self, writer: &mut W, first: bool) -> std::io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + std::io::Write>(&mut self, writer: &mut W, first: bool) -> std::io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + std::io::Write>(&mut self, writer: &mut W) -> std::io::Result<()> {
        writer.write_all(b": ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, content: &str) -> Result<String> {
        let message = Message { role: "user".into(), content: content.into() };
        ChatTemplate::new(Some(source), Some("<s>".into()), None)?.render(&[message])
    }

    #[test]
    fn blocks_are_trimmed_and_python_methods_work() {
        let source = "{{ bos_token }}\r\n  {% for m in messages %}\r\n\
                      {% generation %}{{ m.content.strip().upper() }}{% endgeneration %}!{% endfor %}";
        assert_eq!(render(source, " hi ").unwrap(), "<s>\nHI!");
    }

    #[test]
    fn a_message_stays_text() {
        assert_eq!(render("{{ messages[0].content }}", "{{ 1 + 1 }} <b>").unwrap(), "{{ 1 + 1 }} <b>");
        assert_eq!(render("{{ messages | tojson }}", "<é>\"").unwrap(), r#"[{"role": "user", "content": "<é>\""}]"#);
    }

    #[test]
    fn the_date_is_available() {
        assert!(render("{{ strftime_now('%Y') }}", "").unwrap().parse::<u32>().unwrap() >= 2024);
    }

    #[test]
    fn a_template_can_refuse_but_not_hang() {
        assert!(
            render("{{ raise_exception('roles must alternate') }}", "")
                .unwrap_err()
                .message
                .contains("roles must alternate")
        );
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(render(endless, "").unwrap_err().message.contains("fuel"));
        let wordy = "{% for a in range(9999) %}{{ 'a' * 9999 }}{% endfor %}";
        assert!(render(wordy, "").unwrap_err().message.contains("writes more than"));
    }
}
