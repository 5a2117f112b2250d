//! Chat templates, rendered as transformers renders them.

use std::sync::OnceLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

use super::python;
use crate::error::{Result, error};

/// A template comes with the model, so it must not be able to run or write for ever.
const FUEL: u64 = 20_000_000;
const MAX_OWN_TEXT: usize = 1 << 20;
const MAX_GROWTH: usize = 8;

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    /// Whether it shows a content only as a list of parts, once that has been tried.
    pub needs_parts: OnceLock<bool>,
}

impl ChatTemplate {
    /// `tokens` are the special tokens by their roles, such as `bos_token`.
    pub fn new(source: Option<&str>, tokens: &[(String, String)]) -> Result<Self> {
        let source =
            source.ok_or_else(|| error!(ChatTemplate, "the model has no chat template; use its instruct variant"))?;
        let invalid = |cause| error!(ChatTemplate, "the model's chat template is invalid: {cause}");
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(invalid)?);
        environment.set_fuel(Some(FUEL));
        python::add_to(&mut environment);
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        environment.add_global("add_generation_prompt", true);
        for (role, token) in tokens {
            environment.add_global(role.clone(), token.clone());
        }
        environment.add_template_owned("chat", normalize(source)).map_err(invalid)?;
        Ok(Self { environment, source: source.into(), needs_parts: OnceLock::new() })
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn render(&self, variables: Map<String, Value>) -> Result<String> {
        let variables = Value::Object(variables);
        let limit = variables.to_string().len().saturating_mul(MAX_GROWTH).saturating_add(MAX_OWN_TEXT);
        let mut output = Limited { text: Vec::new(), limit };
        let context = minijinja::Value::from(Serde(&variables));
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

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, content: &str) -> Result<String> {
        let messages = serde_json::json!([{"role": "user", "content": content}]);
        let template = ChatTemplate::new(Some(source), &[("bos_token".into(), "<s>".into())])?;
        template.render(Map::from_iter([("messages".into(), messages)]))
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
    fn numbers_are_printed_as_python_prints_them() {
        let source = "{{ 1e-7 }} {{ 1e16 | string }} {{ 2.0 }} {{ 2 }} {{ true }}";
        assert_eq!(render(source, "").unwrap(), "1e-07 1e+16 2.0 2 True");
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
