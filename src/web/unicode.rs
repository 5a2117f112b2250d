//! Classes of characters and normal forms, for which the browser has the tables.

use js_sys::JsString;
use wasm_bindgen::prelude::*;

use super::describe;

#[wasm_bindgen]
extern "C" {
    type RegExp;

    #[wasm_bindgen(constructor, catch)]
    fn new(source: &str, flags: &str) -> Result<RegExp, JsValue>;

    #[wasm_bindgen(method)]
    fn test(this: &RegExp, text: &str) -> bool;
}

pub struct Regex(RegExp);

impl Regex {
    pub fn new(source: &str) -> Result<Self, String> {
        RegExp::new(source, "u").map(Self).map_err(|thrown| describe(&thrown))
    }

    pub fn test(&self, text: &str) -> bool {
        self.0.test(text)
    }
}

pub fn normalized(text: &str, form: &str) -> String {
    JsString::from(text).normalize(form).into()
}
