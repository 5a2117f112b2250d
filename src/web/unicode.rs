//! Regular expressions and normal forms, for which the browser has the tables.

use std::ops::Range;

use js_sys::JsString;
use wasm_bindgen::prelude::*;

use super::describe;

#[wasm_bindgen]
extern "C" {
    type RegExp;

    #[wasm_bindgen(constructor, catch)]
    fn new(source: &str, flags: &str) -> Result<RegExp, JsValue>;

    #[wasm_bindgen(method, catch)]
    fn exec(this: &RegExp, text: &JsString) -> Result<Option<Found>, JsValue>;

    #[wasm_bindgen(method, getter = lastIndex)]
    fn last_index(this: &RegExp) -> usize;

    #[wasm_bindgen(method, setter = lastIndex)]
    fn set_last_index(this: &RegExp, index: usize);

    type Found;

    #[wasm_bindgen(method, getter)]
    fn index(this: &Found) -> usize;
}

pub struct Regex(RegExp);

impl Regex {
    pub fn new(source: &str) -> Result<Self, String> {
        RegExp::new(source, "gu").map(Self).map_err(|thrown| describe(&thrown))
    }

    /// In bytes of UTF-8, where JavaScript counts units of UTF-16.
    pub fn find_all(&self, text: &str) -> Result<Vec<Range<usize>>, String> {
        let (whole, mut matches, mut rest, mut units) = (JsString::from(text), Vec::new(), text.chars(), 0);
        let mut advance = |to: usize| {
            while units < to {
                units += rest.next().map_or(1, char::len_utf16);
            }
            (text.len() - rest.as_str().len(), rest.clone().next())
        };
        self.0.set_last_index(0);
        while let Some(found) = self.0.exec(&whole).map_err(|thrown| describe(&thrown))? {
            let last = self.0.last_index();
            let ((start, _), (end, next)) = (advance(found.index()), advance(last));
            matches.push(start..end);
            // An empty match would be found again.
            if start == end {
                self.0.set_last_index(last + next.map_or(1, char::len_utf16));
            }
        }
        Ok(matches)
    }
}

pub fn normalized(text: &str, form: &str) -> String {
    JsString::from(text).normalize(form).into()
}
