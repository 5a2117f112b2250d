//! Pictures as 8-bit RGB: decoded, and resized as Pillow does it.

#[cfg(not(target_arch = "wasm32"))]
mod avif;
#[cfg(not(target_arch = "wasm32"))]
mod decode;
mod resize;

#[cfg(not(target_arch = "wasm32"))]
use decode::decode;
pub use resize::Filter;

use crate::error::{Result, error};
#[cfg(target_arch = "wasm32")]
use crate::web::pixels::decode;

/// The largest sensor of a phone has almost as many.
const MAX_PIXELS: usize = 200_000_000;

/// No browser's canvas need be longer.
const MAX_SIDE: usize = 1 << 14;

/// The height and the width.
pub type Size = [usize; 2];

#[derive(Clone)]
pub struct Image {
    pub size: Size,
    pub pixels: Vec<[u8; 3]>,
}

impl Image {
    /// Turned upright, with what is transparent on white.
    pub async fn decode(file: &[u8]) -> Result<Self> {
        decode(file).await.map_err(|cause| error!(InvalidImage, "the image cannot be decoded: {cause}"))
    }

    pub fn pixel(&self, y: usize, x: usize) -> [u8; 3] {
        self.pixels[y * self.size[1] + x]
    }
}

/// A decoder calls this before it makes room for the pixels.
pub fn check_size(width: usize, height: usize) -> Result<(), String> {
    if width.max(height) <= MAX_SIDE && (1..=MAX_PIXELS).contains(&(width * height)) {
        return Ok(());
    }
    Err(format!("it is {width} by {height}, and may have from 1 to {MAX_PIXELS} pixels, with {MAX_SIDE} on a side"))
}
