//! The exports of the grammar module. `grammar`, in another module, is their only caller.

use lanecast_base::Error;
use lanecast_grammar::{Grammar, Matcher, Vocabulary, engine};
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
pub struct VocabularyHandle(Box<dyn Vocabulary>);

#[wasm_bindgen]
pub struct MatcherHandle(Box<dyn Matcher>);

#[wasm_bindgen(js_name = createVocabulary)]
pub fn create_vocabulary(bytes: &[u8], lengths: &[u32], end_tokens: &[u32]) -> Result<VocabularyHandle, String> {
    engine::vocabulary(bytes, lengths, end_tokens).map(VocabularyHandle).map_err(message)
}

#[wasm_bindgen]
impl VocabularyHandle {
    pub fn compile(&self, source: String, is_schema: bool, after_space: bool) -> Result<MatcherHandle, String> {
        let grammar = match is_schema {
            true => {
                Grammar::JsonSchema(serde_json::from_str(&source).map_err(lanecast_grammar::refusal).map_err(message)?)
            }
            false => Grammar::Lark(source),
        };
        self.0.compile(&grammar, after_space).map(MatcherHandle).map_err(message)
    }
}

#[wasm_bindgen]
impl MatcherHandle {
    pub fn fork(&self) -> Result<MatcherHandle, String> {
        self.0.fork().map(Self).map_err(message)
    }

    pub fn mask(&mut self) -> Result<Vec<u32>, String> {
        self.0.mask().map_err(message)
    }

    pub fn forced(&mut self) -> Result<Vec<u8>, String> {
        self.0.forced().map_err(message)
    }

    pub fn consume(&mut self, token: u32) -> Result<(), String> {
        self.0.consume(token).map_err(message)
    }
}

fn message(error: Error) -> String {
    error.message.clone()
}
