//! Pictures as 8-bit RGB: decoded, and resized as Pillow does it.

#[cfg(not(target_arch = "wasm32"))]
mod avif;
#[cfg(any(not(target_arch = "wasm32"), feature = "codecs"))]
mod decode;
mod resize;

#[cfg(any(not(target_arch = "wasm32"), feature = "codecs"))]
pub use decode::decode as decode_file;
use futures::future::LocalBoxFuture;
use lanecast_base::{Result, error};
pub use resize::{Filter, Frame};

/// The largest sensor of a phone has almost as many.
const MAX_PIXELS: usize = 200_000_000;

/// No browser's canvas need be longer.
const MAX_SIDE: usize = 1 << 14;

/// The browser decodes images, so a page downloads no codec.
#[cfg(target_arch = "wasm32")]
pub static DECODE: lanecast_base::Provided<Decode> = lanecast_base::Provided::later();

pub type Decode = fn(file: &[u8]) -> LocalBoxFuture<'_, Result<Image, String>>;

#[cfg(not(target_arch = "wasm32"))]
static DECODE: Decode = |file| Box::pin(async { decode::decode(file).await.map_err(|cause| cause.to_string()) });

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
        DECODE(file).await.map_err(|cause| error!(InvalidImage, "the image cannot be decoded: {cause}"))
    }

    /// The squares of this `side` that start at `corners`, with each byte as its colour's `levels` have it. A square has
    /// a plane for each colour, or else the colours innermost.
    pub fn patches(&self, corners: &[Size], side: usize, levels: &[Vec<f32>; 3], is_planar: bool) -> Vec<f32> {
        let area = side * side;
        let [per_pixel, per_colour] = if is_planar { [1, area] } else { [3, 1] };
        let mut values = vec![0.0; corners.len() * 3 * area];
        for (patch, [top, left]) in values.chunks_exact_mut(3 * area).zip(corners) {
            for at in 0..area {
                let pixel = self.pixels[(top + at / side) * self.size[1] + left + at % side];
                for colour in 0..3 {
                    patch[at * per_pixel + colour * per_colour] = levels[colour][usize::from(pixel[colour])];
                }
            }
        }
        values
    }
}

/// A decoder calls this before it makes room for the pixels.
pub fn check_size(width: usize, height: usize) -> Result<(), String> {
    if width.max(height) <= MAX_SIDE && (1..=MAX_PIXELS).contains(&(width * height)) {
        return Ok(());
    }
    Err(format!("it is {width} by {height}, and may have from 1 to {MAX_PIXELS} pixels, with {MAX_SIDE} on a side"))
}
