//! Has the browser, or in Node the module of codecs, decode an image.

use js_sys::Uint8Array;
use lanecast_media::image::{Image, check_size};
use wasm_bindgen::prelude::*;

use super::message;

// The path is that of pkg-template/src/pixels.ts, from where the module's own script lies.
#[wasm_bindgen(raw_module = "../pixels.js")]
extern "C" {
    #[wasm_bindgen(catch, js_name = decodeImage)]
    async fn decode_image(file: Uint8Array) -> Result<JsValue, JsValue>;

    #[wasm_bindgen(catch, js_name = readPixels)]
    fn read_pixels(bitmap: &Bitmap) -> Result<Vec<u8>, JsValue>;
}

#[wasm_bindgen]
extern "C" {
    type Bitmap;

    #[wasm_bindgen(method, getter)]
    fn width(this: &Bitmap) -> usize;

    #[wasm_bindgen(method, getter)]
    fn height(this: &Bitmap) -> usize;

    #[wasm_bindgen(method)]
    fn close(this: &Bitmap);
}

pub async fn decode(file: &[u8]) -> Result<Image, String> {
    let bitmap: Bitmap = decode_image(file.into()).await.map_err(message)?.unchecked_into();
    let size = [bitmap.height(), bitmap.width()];
    let rgb = check_size(size[1], size[0]).and_then(|()| read_pixels(&bitmap).map_err(message));
    bitmap.close();
    Ok(Image { size, pixels: bytemuck::cast_vec(rgb?) })
}
