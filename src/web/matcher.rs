//! The exports of the grammar module. `web::grammar`, in the text module, is their only caller.

use wasm_bindgen::prelude::*;

use crate::error::Error;
use crate::grammar::matcher;

#[wasm_bindgen]
pub struct Vocabulary(matcher::Vocabulary);

#[wasm_bindgen]
pub struct Matcher(matcher::Matcher);

#[wasm_bindgen(js_name = createVocabulary)]
pub fn create_vocabulary(bytes: &[u8], lengths: &[u32], end_tokens: &[u32]) -> Result<Vocabulary, String> {
    matcher::Vocabulary::new(bytes, lengths, end_tokens).map(Vocabulary).map_err(message)
}

#[wasm_bindgen]
impl Vocabulary {
    pub fn compile(&self, grammars: &str) -> Result<Matcher, String> {
        self.0.compile(grammars).map(Matcher).map_err(message)
    }
}

#[wasm_bindgen]
impl Matcher {
    pub fn fork(&self) -> Result<Matcher, String> {
        self.0.fork().map(Self).map_err(message)
    }

    pub fn mask(&mut self) -> Result<Vec<u32>, String> {
        self.0.mask().map_err(message)
    }

    pub fn consume(&mut self, token: u32) -> Result<(), String> {
        self.0.consume(token).map_err(message)
    }
}

fn message(error: Error) -> String {
    error.message
}
