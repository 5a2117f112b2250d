//! The prompt that asks a decoder whether a document answers a query.

use lanecast_base::{Result, ensure};
use serde_json::{Map, Value, json};

use super::guard::Guard;
use super::template::ChatTemplate;
use super::{Text, Tokenizer, Truncation};

/// What Qwen3-Reranker was trained with, in llama.cpp's form.
const QWEN3: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the \
    Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: \
    Given a web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: \
    {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

const USUAL_INSTRUCTION: &str = "Given a web search query, retrieve relevant passages that answer the query";

/// A chat template for messages with the roles `query` and `document`, perhaps after an instruction as `system`.
pub struct PairTemplate {
    template: ChatTemplate,
    variables: Map<String, Value>,
}

pub struct Pair<'a> {
    pub instruction: Option<&'a str>,
    pub query: &'a str,
    pub document: &'a str,
}

impl Text {
    /// Its chat template, unless that leaves out the query or the document.
    pub fn pair_template(&self, variables: Map<String, Value>) -> Option<PairTemplate> {
        let template = PairTemplate { template: self.chat.as_ref().ok()?.template.clone(), variables };
        let [query, document] = ["(the query)", "(the document)"];
        let text = template.render(&Pair { instruction: None, query, document }, &|text| text.into()).ok()?;
        (text.contains(query) && text.contains(document)).then_some(template)
    }
}

impl PairTemplate {
    pub fn qwen3() -> Result<Self> {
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
        Ok(Self { template: ChatTemplate::new(Some(&source), &[])?, variables: Map::new() })
    }

    pub fn takes_instruction(&self) -> bool {
        let mark = "(the instruction)";
        let pair = Pair { instruction: Some(mark), query: "", document: "" };
        self.render(&pair, &|text| text.into()).is_ok_and(|text| text.contains(mark))
    }

    /// A truncated prompt keeps what follows the document, which asks for the answer.
    pub fn encode(&self, tokenizer: &Tokenizer, pair: &Pair, truncation: Truncation) -> Result<Vec<u32>> {
        let guard = Guard::new(tokenizer, &self.template.source, Vec::new());
        let encode = |document| -> Result<Vec<u32>> {
            let text = self.render(&Pair { document, ..*pair }, &|text| guard.protect_text(text))?;
            let mut ids = Vec::new();
            tokenizer.encode_after(&guard.settle(&text), &mut ids).map(|()| ids)
        };
        let mut ids = encode(pair.document)?;
        if ids.len() > truncation.tokens {
            let [one, other] = [encode("A")?, encode("7")?];
            let start = one.iter().zip(&other).take_while(|(a, b)| a == b).count();
            let end = one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count();
            let most = truncation.tokens;
            ensure!(start + end < most, ContextOverflow, "the query leaves none of the {most} tokens for a document");
            ids.drain(most - end..ids.len() - end);
        }
        Ok(ids)
    }

    fn render(&self, pair: &Pair, protect: &dyn Fn(&str) -> String) -> Result<String> {
        let texts = [("system", pair.instruction), ("query", Some(pair.query)), ("document", Some(pair.document))];
        let messages =
            texts.iter().filter_map(|(role, text)| Some(json!({"role": role, "content": protect((*text)?)})));
        let mut variables = self.variables.clone();
        variables.entry("add_generation_prompt").or_insert(false.into());
        variables.insert("messages".into(), messages.collect());
        self.template.render(variables)
    }
}
