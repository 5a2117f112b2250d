//! Chat templates, rendered as transformers renders them.

mod bounds;
mod jinja;
mod methods;
mod python;
mod source;
mod transformers;

use lanecast_base::{Result, error};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

#[derive(Clone)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    pub source: String,
}

impl ChatTemplate {
    /// `tokens` are the special tokens by their roles, such as `bos_token`.
    pub fn new(source: Option<&str>, tokens: &[(String, String)]) -> Result<Self> {
        let source =
            source.ok_or_else(|| error!(ChatTemplate, "the model has no chat template; use its instruct variant"))?;
        let invalid = |cause| error!(ChatTemplate, "the model's chat template is invalid: {cause}");
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(invalid)?;
        let adapted = source::adapt(source, &syntax).map_err(invalid)?;
        environment.set_syntax(syntax);
        bounds::add_to(&mut environment);
        jinja::add_to(&mut environment);
        transformers::add_to(&mut environment);
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        environment.add_global("add_generation_prompt", true);
        for (role, token) in tokens {
            environment.add_global(role.clone(), token.clone());
        }
        environment.add_template_owned("chat", adapted).map_err(invalid)?;
        Ok(Self { environment, source: source.into() })
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn render(&self, variables: Map<String, Value>) -> Result<String> {
        let variables = Value::Object(variables);
        let bytes = variables.to_string().len();
        let messages = variables["messages"].as_array().map_or(0, Vec::len);
        let mut environment = self.environment.clone();
        let mut output = bounds::Output::new(bytes);
        environment.set_fuel(Some(bounds::fuel(bytes, messages)));
        let context = minijinja::Value::from(Serde(&variables));
        let template = environment.get_template("chat");
        match template.and_then(|template| template.render_captured_to(context, &mut output).map(drop)) {
            Ok(()) => Ok(String::from_utf8_lossy(&output.text).into_owned()),
            Err(cause) if cause.kind() == ErrorKind::WriteFailure => {
                Err(error!(ChatTemplate, "the model's chat template writes more than {} bytes", output.limit))
            }
            Err(cause) if cause.kind() == ErrorKind::OutOfFuel => {
                Err(error!(ChatTemplate, "the model's chat template takes more steps or memory than the limit"))
            }
            Err(cause) => Err(error!(ChatTemplate, "the model's chat template refused these messages: {cause}")),
        }
    }
}

/// Python's `json.dumps`, with characters beyond ASCII left as they are.
pub fn dumps(value: &Value) -> Result<String> {
    ChatTemplate::new(Some("{{ value | tojson }}"), &[])?.render(Map::from_iter([("value".into(), value.clone())]))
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
        assert!(render(endless, "").unwrap_err().message.contains("more steps"));
        let wordy = "{% for a in range(9999) %}{{ 'a' * 9999 }}{% endfor %}";
        assert!(render(wordy, "").unwrap_err().message.contains("writes more than"));
    }
}
