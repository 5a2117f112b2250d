//! All that calls llguidance, and prepares schemas for it.

mod lark;
mod respell;
mod schema;

use std::sync::Arc;

use lanecast_base::{Result, ensure};
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use serde_json::json;

use crate::{Grammar, Matcher, Vocabulary, refusal};

/// Compiling blocks other requests, and takes time in proportion to this.
const MAX_SOURCE: usize = 1 << 18;

pub fn vocabulary(mut bytes: &[u8], lengths: &[u32], end_tokens: &[u32]) -> Result<Box<dyn Vocabulary>> {
    let tokens: Vec<_> =
        lengths.iter().map(|&length| bytes.split_off(..length as usize).unwrap_or_default().to_vec()).collect();
    let factory = catch_unwind(|| {
        let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, end_tokens[0]), &tokens);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(end_tokens)));
        ParserFactory::new_simple(&environment)
    });
    let mut factory = factory.map_err(refusal)?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // It counts its symbols in 16 bits, and would panic on more.
    limits.max_grammar_size = 65_000;
    // Each optional property that could come next takes about five.
    limits.max_items_in_row = 20_000;
    Ok(Box::new(factory))
}

impl Vocabulary for ParserFactory {
    fn compile(&self, grammar: &Grammar, after_space: bool) -> Result<Box<dyn Matcher>> {
        let source = match grammar {
            Grammar::JsonSchema(given) => format!("start: %json {}", schema::prepare(given)?),
            Grammar::Lark(source) => lark::map_schemas(source, schema::prepare)?,
        };
        check_size(&source)?;
        let start = if after_space { r#"start: " "? @reply"# } else { "start: @reply" };
        let grammars = json!({ "grammars": [{ "lark_grammar": start }, { "name": "reply", "lark_grammar": source }] });
        let grammars: TopLevelGrammar = serde_json::from_str(&grammars.to_string()).map_err(refusal)?;
        let mut matcher = llguidance::Matcher::new(self.create_parser(grammars));
        // This also finds a grammar that no reply can begin.
        matcher.mask()?;
        Ok(Box::new(matcher))
    }
}

impl Matcher for llguidance::Matcher {
    fn fork(&self) -> Result<Box<dyn Matcher>> {
        Ok(Box::new(self.deep_clone()))
    }

    fn mask(&mut self) -> Result<Vec<u32>> {
        Ok(self.compute_mask_or_eos().map_err(refusal)?.as_slice().to_vec())
    }

    fn forced(&mut self) -> Result<Vec<u8>> {
        // The parser keeps what it has forced, and would then find no mask if that has a special token.
        Ok(self.clone().compute_ff_bytes())
    }

    fn consume(&mut self, token: u32) -> Result<()> {
        self.consume_token(token).map_err(refusal)
    }
}

fn check_size(source: &str) -> Result<()> {
    let size = source.len();
    ensure!(size <= MAX_SOURCE, UnsupportedSchema, "the schema has {size} bytes; the limit is {MAX_SOURCE}");
    Ok(())
}
