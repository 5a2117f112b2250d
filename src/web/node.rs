//! What Node has in place of a browser's, as in pkg-template/src/node.ts.

use js_sys::Array;
use wasm_bindgen::prelude::*;
use web_sys::Blob;

#[wasm_bindgen(raw_module = "../node.js")]
extern "C" {
    #[wasm_bindgen(js_name = inNode)]
    pub fn node() -> Option<Node>;
}

#[wasm_bindgen]
extern "C" {
    pub type Node;

    #[wasm_bindgen(catch, method, js_name = openWithin)]
    pub fn open_within(this: &Node, root: &str, path: &str) -> Result<Option<Blob>, JsValue>;

    #[wasm_bindgen(catch, method, js_name = listFolder)]
    pub fn list_folder(this: &Node, root: &str) -> Result<Array, JsValue>;
}
