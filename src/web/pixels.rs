//! Has the browser decode an image.

use js_sys::Uint8Array;
use wasm_bindgen::prelude::*;

use super::describe;
use crate::image::Image;

// The path is that of pkg-template/src/pixels.ts, from where the module's own script lies.
#[wasm_bindgen(raw_module = "../pixels.js")]
extern "C" {
    #[wasm_bindgen(catch, js_name = decodeImage)]
    async fn decode_image(file: Uint8Array) -> Result<JsValue, JsValue>;
}

#[wasm_bindgen]
extern "C" {
    type Decoded;

    #[wasm_bindgen(method, getter)]
    fn width(this: &Decoded) -> usize;

    #[wasm_bindgen(method, getter)]
    fn height(this: &Decoded) -> usize;

    #[wasm_bindgen(method, getter)]
    fn rgb(this: &Decoded) -> Vec<u8>;
}

pub async fn decode(file: &[u8]) -> Result<Image, String> {
    let decoded: Decoded = decode_image(file.into()).await.map_err(|thrown| describe(&thrown))?.unchecked_into();
    Ok(Image { size: [decoded.height(), decoded.width()], pixels: bytemuck::cast_vec(decoded.rgb()) })
}
