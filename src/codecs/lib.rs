//! The binary's decoders, for Node. A page has its browser's, and never downloads this.
//!
//! It is a crate of its own so that the layers above `media` are not built a second time for its feature.

#![cfg(target_arch = "wasm32")]

use futures::FutureExt;
use lanecast_media::audio::Recording;
use lanecast_media::image::Image;
use wasm_bindgen::prelude::*;

/// What wasm memory holds of one recording, twice over: over four hours at 16 kHz.
const MOST_SAMPLES: usize = 1 << 28;

/// With the whole file at hand, a decoder never waits.
fn at_once<T, E: ToString>(work: impl Future<Output = Result<T, E>>) -> Result<T, JsError> {
    let outcome = work.now_or_never().ok_or_else(|| JsError::new("the decoder waits for more"))?;
    outcome.map_err(|cause| JsError::new(&cause.to_string()))
}

#[wasm_bindgen]
pub struct Pixels {
    pub width: usize,
    pub height: usize,
    all: Vec<[u8; 3]>,
}

#[wasm_bindgen]
impl Pixels {
    pub fn rgb(self) -> Vec<u8> {
        bytemuck::cast_vec(self.all)
    }
}

#[wasm_bindgen(js_name = decodeImage)]
pub fn decode_image(file: &[u8]) -> Result<Pixels, JsError> {
    let Image { size: [height, width], pixels } = at_once(lanecast_media::image::decode_file(file))?;
    Ok(Pixels { width, height, all: pixels })
}

#[wasm_bindgen(js_name = decodeSound)]
pub fn decode_sound(file: &[u8], rate: usize) -> Result<Vec<f32>, JsError> {
    let samples =
        at_once(async { Recording::decode(file, rate, MOST_SAMPLES).await.map_err(|it| it.message.clone()) })?;
    if samples.len() > MOST_SAMPLES {
        return Err(JsError::new(&format!("it has over {MOST_SAMPLES} samples; convert it to WAV, or cut it")));
    }
    Ok(samples)
}
