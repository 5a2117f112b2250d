//! Has the script fetch a part of this module.

use js_sys::{JsString, Reflect};
use lanecast_base::{Code, Error, Result};
use wasm_bindgen::prelude::*;

// pkg-template/tools/module.js writes these scripts.
#[cfg_attr(feature = "text", wasm_bindgen(raw_module = "./lanecast_parts.js"))]
#[cfg_attr(not(any(feature = "text", feature = "vectors")), wasm_bindgen(raw_module = "./onnx_parts.js"))]
#[cfg_attr(all(not(feature = "text"), feature = "vectors"), wasm_bindgen(raw_module = "./vectors_parts.js"))]
extern "C" {
    #[wasm_bindgen(catch, js_name = fetchPart)]
    async fn fetch_part(name: &str, exports: JsValue) -> Result<JsValue, JsValue>;
}

/// Gives its `WebAssembly.Module`.
pub async fn fetch(name: &str) -> Result<JsValue> {
    fetch_part(name, wasm_bindgen::exports()).await.map_err(|thrown| unavailable(&thrown))
}

/// From the `LanecastError` of a module that did not load.
pub fn unavailable(thrown: &JsValue) -> Error {
    let field = |name: &str| Reflect::get(thrown, &JsString::from(name)).ok().and_then(|value| value.as_string());
    let is_mismatch = field("code").is_some_and(|code| code == "VERSION_MISMATCH");
    let code = if is_mismatch { Code::VersionMismatch } else { Code::EngineUnavailable };
    Error::new(code, field("message").unwrap_or_default())
}
