//! Image files, where there is no browser to decode them.

use std::error::Error;
use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage, Rgba};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{Image, MAX_PIXELS, check_size};

const UNKNOWN: &str = "it is not PNG, JPEG, WebP, AVIF, GIF, BMP or TIFF";
const PNG_END: &[u8] = b"\0\0\0\0IEND\xae\x42\x60\x82";

pub type DecodeResult<T> = Result<T, Box<dyn Error>>;

pub async fn decode(file: &[u8]) -> DecodeResult<Image> {
    let image = match image::guess_format(file) {
        Ok(ImageFormat::Jpeg) => jpeg(file)?,
        // Pillow and browsers do not miss its last chunk, and a second one is never read.
        Ok(ImageFormat::Png) => other(&[file, PNG_END].concat(), ImageFormat::Png)?,
        Ok(ImageFormat::Avif) => avif(file, None)?,
        Ok(format) if format.reading_enabled() => other(file, format)?,
        // `image` knows only one of AVIF's brands.
        _ => avif(file, Some(UNKNOWN))?,
    };
    let size = [image.height(), image.width()].map(|side| side as usize);
    let pixels = match image.has_alpha() {
        true => image.into_rgba8().pixels().map(on_white).collect(),
        false => bytemuck::cast_slice_box(image.into_rgb8().into_raw().into_boxed_slice()).into_vec(),
    };
    Ok(Image { size, pixels })
}

/// `problem` is what to say if it is none.
#[cfg(not(target_arch = "wasm32"))]
fn avif(file: &[u8], problem: Option<&str>) -> DecodeResult<DynamicImage> {
    let parsed = zenavif_parse::AvifParser::from_bytes(file);
    super::avif::decode(&parsed.map_err(|cause| problem.map_or(cause.to_string(), String::from))?)
}

/// Its decoder needs a C library and threads.
#[cfg(target_arch = "wasm32")]
fn avif(_: &[u8], _: Option<&str>) -> DecodeResult<DynamicImage> {
    Err("it is not PNG, JPEG, WebP, GIF, BMP or TIFF".into())
}

fn on_white(&Rgba([red, green, blue, alpha]): &Rgba<u8>) -> [u8; 3] {
    [red, green, blue].map(|own| 255 - ((u16::from(255 - own) * u16::from(alpha) + 127) / 255) as u8)
}

fn other(file: &[u8], format: ImageFormat) -> DecodeResult<DynamicImage> {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(8 * MAX_PIXELS as u64);
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    reader.limits(limits.clone());
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    check_size(width as usize, height as usize)?;
    limits.reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// `image` has the same decoder, but lets it fill with grey what a file lacks.
fn jpeg(file: &[u8]) -> DecodeResult<DynamicImage> {
    let options = DecoderOptions::default().set_strict_mode(false).jpeg_set_out_colorspace(ColorSpace::RGB);
    let options = options.set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(file), options);
    // In this mode it tells when it runs out of bytes, and still forgives small flaws.
    decoder.set_incremental_mode(true);
    decoder.decode_headers()?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    check_size(width, height)?;
    let mut pixels = RgbImage::new(width as u32, height as u32);
    let outcome = decoder.decode_into(&mut pixels);
    // After the last row, nothing can be amiss that matters.
    if decoder.decoded_output_bytes() != Some(pixels.len()) {
        outcome?;
    }
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    let mut image = DynamicImage::from(pixels);
    image.apply_orientation(orientation.unwrap_or(Orientation::NoTransforms));
    Ok(image)
}
