//! All that calls llguidance. Only strings and numbers go in and out, so that it can be a wasm module of its own.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher as Inner, ParserFactory};

use super::refusal;
use crate::error::Result;

/// A model's tokens as a trie. Building it is slow, so it is kept.
pub struct Vocabulary(ParserFactory);

/// How far a reply has come through a grammar.
pub struct Matcher(Inner);

impl Vocabulary {
    /// `bytes` are those of all tokens, joined. A token with none is allowed only where a grammar gives its id.
    /// There must be an end token.
    pub fn new(mut bytes: &[u8], lengths: &[u32], end_tokens: &[u32]) -> Result<Self> {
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
        Ok(Self(factory))
    }

    /// `grammars` is llguidance's list of them, in JSON.
    pub fn compile(&self, grammars: &str) -> Result<Matcher> {
        let grammars: TopLevelGrammar = serde_json::from_str(grammars).map_err(refusal)?;
        let mut matcher = Matcher(Inner::new(self.0.create_parser(grammars)));
        // This also finds a grammar that no reply can begin.
        matcher.mask()?;
        Ok(matcher)
    }
}

impl Matcher {
    pub fn fork(&self) -> Result<Self> {
        Ok(Self(self.0.deep_clone()))
    }

    /// A bit for each token, set if it may come next.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        Ok(self.0.compute_mask_or_eos().map_err(refusal)?.as_slice().to_vec())
    }

    pub fn consume(&mut self, token: u32) -> Result<()> {
        self.0.consume_token(token).map_err(refusal)
    }
}
