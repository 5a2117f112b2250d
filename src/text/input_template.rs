//! The prompt around the input of a decoder that reranks or embeds, as sentence-transformers renders it.

use lanecast_base::{Error, Result, ensure};
use serde_json::{Map, Value, json};

use super::guard::Guard;
use super::template::ChatTemplate;
use super::{Text, Tokenizer, Truncation, text_part};

/// What Qwen3-Reranker was trained with, in llama.cpp's form.
const QWEN3: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the \
    Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: \
    Given a web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: \
    {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

const USUAL_INSTRUCTION: &str = "Given a web search query, retrieve relevant passages that answer the query";

pub struct InputTemplate {
    template: ChatTemplate,
    form: MessageForm,
}

/// How a model's chat template is called.
#[derive(Clone, Default)]
pub struct MessageForm {
    pub variables: Map<String, Value>,
    /// Whether a message's content is a list of parts.
    pub has_parts: bool,
}

/// It becomes a message of the `user`, or one with the role `query` and one with `document`.
#[derive(Clone, Copy)]
pub struct TemplateInput<'a> {
    /// A `system` message goes first, unless this is empty.
    pub instruction: &'a str,
    pub query: Option<&'a str>,
    pub text: &'a str,
}

impl Text {
    /// From its chat template.
    pub fn input_template(&self, form: MessageForm) -> Result<InputTemplate> {
        Ok(InputTemplate { template: self.chat.as_ref().map_err(Error::clone)?.template.clone(), form })
    }
}

impl InputTemplate {
    pub fn qwen3_reranker() -> Result<Self> {
        Self::with_placeholders(QWEN3)
    }

    /// From a text with `{query}` and `{document}`, as GGUF has it.
    pub fn with_placeholders(text: &str) -> Result<Self> {
        let instruction = format!("{{{{ messages[0].content if messages[2] is defined else '{USUAL_INSTRUCTION}' }}}}");
        // Jinja drops a last line break.
        let source = format!("{text}\n")
            .replace(USUAL_INSTRUCTION, &instruction)
            .replace("{query}", "{{ messages[-2].content }}")
            .replace("{document}", "{{ messages[-1].content }}");
        Ok(Self { template: ChatTemplate::new(Some(&source), &[])?, form: MessageForm::default() })
    }

    /// A template for chats may leave out the roles that it does not know.
    pub fn takes_pairs(&self) -> bool {
        self.shows(TemplateInput { instruction: "", query: Some("(query)"), text: "(document)" })
    }

    pub fn takes_instruction(&self) -> bool {
        self.shows(TemplateInput { instruction: "(instruction)", query: Some(""), text: "" })
    }

    fn shows(&self, input: TemplateInput) -> bool {
        let texts = [input.instruction, input.query.unwrap_or_default(), input.text];
        self.render(input, &|text| text.into()).is_ok_and(|prompt| texts.iter().all(|text| prompt.contains(text)))
    }

    /// A truncated prompt keeps what follows the text, which asks for the answer.
    pub fn encode(&self, tokenizer: &Tokenizer, input: TemplateInput, truncation: Truncation) -> Result<Vec<u32>> {
        let guard = Guard::new(tokenizer, &self.template.source, Vec::new());
        let encode = |text| -> Result<Vec<u32>> {
            let prompt = self.render(TemplateInput { text, ..input }, &|text| guard.protect_text(text))?;
            let mut ids = Vec::new();
            tokenizer.encode_after(&guard.settle(&prompt), &mut ids).map(|()| ids)
        };
        let mut ids = encode(input.text)?;
        let most = truncation.tokens;
        if ids.len() > most {
            let [one, other] = [encode("A")?, encode("7")?];
            let start = one.iter().zip(&other).take_while(|(a, b)| a == b).count();
            let end = one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count();
            ensure!(start + end < most, ContextOverflow, "the prompt leaves none of its {most} tokens for the text");
            ids.drain(most - end..ids.len() - end);
        }
        Ok(ids)
    }

    fn render(&self, input: TemplateInput, protect: &dyn Fn(&str) -> String) -> Result<String> {
        let message = |role: &str, text: &str| match self.form.has_parts {
            true => json!({"role": role, "content": [text_part(&protect(text))]}),
            false => json!({"role": role, "content": protect(text)}),
        };
        let messages = [
            (!input.instruction.is_empty()).then(|| message("system", input.instruction)),
            input.query.map(|query| message("query", query)),
            Some(message(if input.query.is_some() { "document" } else { "user" }, input.text)),
        ];
        let mut variables = self.form.variables.clone();
        variables.entry("add_generation_prompt").or_insert(false.into());
        variables.insert("messages".into(), messages.into_iter().flatten().collect());
        self.template.render(variables)
    }
}
