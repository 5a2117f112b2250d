//! Stands in for `grammar::matcher` in the text module, and calls it in the grammar module.

use wasm_bindgen::prelude::*;

use super::describe;
use crate::error::{Code, Error, Result, error};
use crate::grammar::refusal;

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
    fn compile(this: &Handle, grammars: &str) -> Result<Handle, JsValue>;

    #[wasm_bindgen(method, catch)]
    fn fork(this: &Handle) -> Result<Handle, JsValue>;

    #[wasm_bindgen(method, catch)]
    fn mask(this: &Handle) -> Result<Vec<u32>, JsValue>;

    #[wasm_bindgen(method, catch)]
    fn consume(this: &Handle, token: u32) -> Result<(), JsValue>;

    #[wasm_bindgen(method, catch)]
    fn free(this: &Handle) -> Result<(), JsValue>;
}

pub struct Vocabulary(Owned);
pub struct Matcher(Owned);

/// The garbage collector does not see how much memory is behind a handle.
struct Owned(Handle);

impl Drop for Owned {
    fn drop(&mut self) {
        _ = self.0.free();
    }
}

pub async fn load() -> Result<()> {
    let unavailable =
        |thrown: JsValue| error!(EngineUnavailable, "{}", thrown.unchecked_into::<js_sys::Error>().message());
    load_module().await.map(drop).map_err(|thrown| unavailable(thrown).within("for a schema"))
}

impl Vocabulary {
    pub fn new(bytes: &[u8], lengths: &[u32], end_tokens: &[u32]) -> Result<Self> {
        Ok(Self(Owned(create_vocabulary(bytes, lengths, end_tokens).map_err(failure)?)))
    }

    pub fn compile(&self, grammars: &str) -> Result<Matcher> {
        Ok(Matcher(Owned(self.0.0.compile(grammars).map_err(failure)?)))
    }
}

impl Matcher {
    pub fn fork(&self) -> Result<Self> {
        Ok(Self(Owned(self.0.0.fork().map_err(failure)?)))
    }

    pub fn mask(&mut self) -> Result<Vec<u32>> {
        self.0.0.mask().map_err(failure)
    }

    pub fn consume(&mut self, token: u32) -> Result<()> {
        self.0.0.consume(token).map_err(failure)
    }
}

/// The module throws a refusal as a string. Anything else is a trap: llguidance panics on some schemas.
fn failure(thrown: JsValue) -> Error {
    thrown
        .as_string()
        .map_or_else(|| refusal(describe(&thrown)), |message| Error::new(Code::UnsupportedSchema, message))
}
