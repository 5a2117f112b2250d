//! PNG, JPEG and WebP, turned upright, with what is transparent on white. A browser decodes them itself.

use imagesize::ImageType;

use super::Image;
use crate::error::{Result, bail, ensure, error};
#[cfg(target_arch = "wasm32")]
use crate::web::pixels::decode;

const MAX_PIXELS: usize = 1 << 26;

/// No browser's canvas need be longer.
const MAX_SIDE: usize = 1 << 14;

impl Image {
    pub async fn decode(file: &[u8]) -> Result<Self> {
        let damaged = |cause: &dyn std::fmt::Display| error!(InvalidImage, "the image cannot be decoded: {cause}");
        match imagesize::image_type(file) {
            Ok(ImageType::Jpeg) if !has_jpeg_end(file) => return Err(damaged(&"it is cut short")),
            Ok(ImageType::Png | ImageType::Jpeg | ImageType::Webp) => {}
            _ => bail!(InvalidImage, "the image is not a PNG, a JPEG or a WebP"),
        }
        let imagesize::ImageSize { width, height } = imagesize::blob_size(file).map_err(|cause| damaged(&cause))?;
        check_size(width, height)?;
        let image = decode(file).await.map_err(|cause| damaged(&cause))?;
        check_size(image.size[1], image.size[0]).map(|()| image)
    }
}

fn check_size(width: usize, height: usize) -> Result<()> {
    ensure!(
        width.max(height) <= MAX_SIDE && (1..=MAX_PIXELS).contains(&(width * height)),
        InvalidImage,
        "the image is {width} by {height}; it may have from 1 to {MAX_PIXELS} pixels, and {MAX_SIDE} on a side"
    );
    Ok(())
}

/// Decoders fill what a JPEG lacks with grey. A thumbnail among its first segments has an end of its own.
fn has_jpeg_end(file: &[u8]) -> bool {
    let mut rest = &file[2..];
    while let [0xff, 0xe0..=0xfe, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).any(|marker| marker == [0xff, 0xd9])
}

#[cfg(not(target_arch = "wasm32"))]
async fn decode(file: &[u8]) -> image::ImageResult<Image> {
    use image::{DynamicImage, ImageDecoder, ImageReader};
    let mut decoder = ImageReader::new(std::io::Cursor::new(file)).with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    // The header that was checked need not be the one that the decoder goes by.
    image::Limits::default().reserve(decoder.total_bytes())?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    let on_white = |&image::Rgba([red, green, blue, alpha]): &image::Rgba<u8>| {
        [red, green, blue].map(|own| 255 - ((u16::from(255 - own) * u16::from(alpha) + 127) / 255) as u8)
    };
    let size = [image.height(), image.width()].map(|side| side as usize);
    Ok(Image { size, pixels: image.into_rgba8().pixels().map(on_white).collect() })
}
