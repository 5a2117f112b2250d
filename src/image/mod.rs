//! Pictures as 8-bit RGB: decoded, and resized as Pillow does it.

mod decode;
mod resize;

pub use resize::Filter;

/// The height and the width.
pub type Size = [usize; 2];

#[derive(Clone)]
pub struct Image {
    pub size: Size,
    pub pixels: Vec<[u8; 3]>,
}

impl Image {
    pub fn pixel(&self, y: usize, x: usize) -> [u8; 3] {
        self.pixels[y * self.size[1] + x]
    }
}
