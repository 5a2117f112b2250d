//! Calls the grammar module from the others.

use lanecast_base::{Code, Error, Result};
use lanecast_grammar::refusal;
use lanecast_grammar::{Grammar, Matcher, Vocabulary};
use wasm_bindgen::prelude::*;

use super::describe;

// The path is that of pkg-template/src/grammar.ts, from where the module's own script lies.
#[wasm_bindgen(raw_module = "../grammar.js")]
extern "C" {
    #[wasm_bindgen(catch, js_name = loadGrammarModule)]
    async fn load_module() -> Result<JsValue, JsValue>;

    #[wasm_bindgen(catch, js_name = createVocabulary)]
    fn create_vocabulary(bytes: &[u8], lengths: &[u32], end_tokens: &[u32]) -> Result<Handle, JsValue>;
}

#[wasm_bindgen]
extern "C" {
    /// A vocabulary or a matcher in the other module.
    type Handle;

    #[wasm_bindgen(method, catch)]
    fn compile(this: &Handle, source: &str, is_schema: bool, after_space: bool) -> Result<Handle, JsValue>;

    #[wasm_bindgen(method, catch)]
    fn fork(this: &Handle) -> Result<Handle, JsValue>;

    #[wasm_bindgen(method, catch)]
    fn mask(this: &Handle) -> Result<Vec<u32>, JsValue>;

    #[wasm_bindgen(method, catch)]
    fn forced(this: &Handle) -> Result<Vec<u8>, JsValue>;

    #[wasm_bindgen(method, catch)]
    fn consume(this: &Handle, token: u32) -> Result<(), JsValue>;

    #[wasm_bindgen(method, catch)]
    fn free(this: &Handle) -> Result<(), JsValue>;
}

/// The garbage collector does not see how much memory is behind a handle.
struct Owned(Handle);

impl Drop for Owned {
    fn drop(&mut self) {
        _ = self.0.free();
    }
}

/// Must have succeeded before a grammar is compiled.
pub async fn load() -> Result<()> {
    load_module().await.map(drop).map_err(|thrown| super::parts::unavailable(&thrown).within("for a schema"))
}

pub fn vocabulary(bytes: &[u8], lengths: &[u32], end_tokens: &[u32]) -> Result<Box<dyn Vocabulary>> {
    Ok(Box::new(Owned(create_vocabulary(bytes, lengths, end_tokens).map_err(failure)?)))
}

impl Vocabulary for Owned {
    fn compile(&self, grammar: &Grammar, after_space: bool) -> Result<Box<dyn Matcher>> {
        let matcher = match grammar {
            Grammar::JsonSchema(schema) => self.0.compile(&schema.to_string(), true, after_space),
            Grammar::Lark(source) => self.0.compile(source, false, after_space),
        };
        Ok(Box::new(Self(matcher.map_err(failure)?)))
    }
}

impl Matcher for Owned {
    fn fork(&self) -> Result<Box<dyn Matcher>> {
        Ok(Box::new(Self(self.0.fork().map_err(failure)?)))
    }

    fn mask(&mut self) -> Result<Vec<u32>> {
        self.0.mask().map_err(failure)
    }

    fn forced(&mut self) -> Result<Vec<u8>> {
        self.0.forced().map_err(failure)
    }

    fn consume(&mut self, token: u32) -> Result<()> {
        self.0.consume(token).map_err(failure)
    }
}

/// The module throws a refusal as a string. Anything else is a trap: llguidance panics on some schemas.
fn failure(thrown: JsValue) -> Error {
    thrown
        .as_string()
        .map_or_else(|| refusal(describe(&thrown)), |message| Error::new(Code::UnsupportedSchema, message))
}
