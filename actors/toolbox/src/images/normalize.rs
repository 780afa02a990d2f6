//! Turns a file into an image that every provider takes, or says why it cannot.

use std::io::Cursor;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};

use image::codecs::jpeg::JpegEncoder;
use image::metadata::Orientation;
use image::{DynamicImage, GenericImageView, ImageDecoder, ImageError, ImageFormat, ImageReader, Rgba, RgbaImage};
use troupe_messages::tools::ToolError;

const JPEG_QUALITY: u8 = 85;

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) pixels: NonZeroU64,
    pub(super) side: NonZeroU32,
    pub(super) bytes: NonZeroUsize,
}

impl Bounds {
    /// By how much each side must shrink to fit. At least 1 if it fits already.
    fn scale(self, (width, height): (u32, u32)) -> f64 {
        let by_area = (self.pixels.get() as f64 / (f64::from(width) * f64::from(height))).sqrt();
        by_area.min(f64::from(self.side.get()) / f64::from(width.max(height)))
    }
}

pub(super) struct Normal {
    pub(super) file: Vec<u8>,
    pub(super) format: ImageFormat,
    pub(super) size: (u32, u32),
    pub(super) original_size: (u32, u32),
}

pub(super) fn invalid(why: impl std::fmt::Display) -> ToolError {
    ToolError::new("INVALID_IMAGE", why.to_string())
}

fn damaged(error: ImageError) -> ToolError {
    invalid(format!("the image is damaged: {error}"))
}

fn too_large(why: String) -> ToolError {
    ToolError::new("IMAGE_TOO_LARGE", why + "; scale it down or crop it first")
}

/// Refuses what is beyond `taken`, and brings the rest within `kept`.
pub(super) fn normalize(file: Vec<u8>, taken: Bounds, kept: Bounds) -> Result<Normal, ToolError> {
    if file.len() > taken.bytes.get() {
        return Err(too_large(format!("the image has more than {} bytes", taken.bytes)));
    }
    let format = image::guess_format(&file).ok().filter(ImageFormat::reading_enabled);
    let format = format.ok_or_else(|| invalid("it is not a PNG, JPEG, WebP or GIF image"))?;
    let mut decoder = ImageReader::with_format(Cursor::new(&file), format).into_decoder().map_err(damaged)?;
    // From the header alone: a small file can claim a size that would fill the memory.
    let (width, height) = decoder.dimensions();
    if width == 0 || height == 0 {
        return Err(invalid("the image has no pixels"));
    }
    if taken.scale((width, height)) < 1.0 {
        let Bounds { pixels, side, .. } = taken;
        return Err(too_large(format!("{width}x{height} is more than {pixels} pixels, or {side} on a side")));
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    picture.apply_orientation(orientation);

    let original_size = picture.dimensions();
    let mut scale = kept.scale(original_size).min(1.0);
    // Not every server reads WebP or GIF, or heeds a photo's orientation.
    let universal = matches!(format, ImageFormat::Png | ImageFormat::Jpeg) && orientation == Orientation::NoTransforms;
    if universal && scale == 1.0 && file.len() <= kept.bytes.get() {
        return Ok(Normal { file, format, size: original_size, original_size });
    }
    let formats = [ImageFormat::Png, ImageFormat::Jpeg];
    loop {
        let side = |length: u32| ((f64::from(length) * scale + 1e-6) as u32).max(1);
        let size = (side(original_size.0), side(original_size.1));
        let scaled = picture.thumbnail_exact(size.0, size.1).into_rgba8();
        for &format in &formats[usize::from(format == ImageFormat::Jpeg)..] {
            let file = encode(&scaled, format).map_err(damaged)?;
            if file.len() <= kept.bytes.get() {
                return Ok(Normal { file, format, size, original_size });
            }
        }
        if size == (1, 1) {
            return Err(invalid(format!("no image fits in {} bytes; raise normalizedImageMaxBytes", kept.bytes)));
        }
        scale *= 0.7;
    }
}

fn encode(picture: &RgbaImage, format: ImageFormat) -> Result<Vec<u8>, ImageError> {
    let mut file = Cursor::new(Vec::new());
    if format == ImageFormat::Jpeg {
        // JPEG has no transparency, and dark text would vanish on black.
        let mut paper = RgbaImage::from_pixel(picture.width(), picture.height(), Rgba([255; 4]));
        image::imageops::overlay(&mut paper, picture, 0, 0);
        JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY).encode_image(&paper)?;
    } else {
        picture.write_to(&mut file, format)?;
    }
    Ok(file.into_inner())
}

#[cfg(test)]
mod tests {
    use image::RgbImage;

    use super::*;

    fn bounds(side: u32, bytes: usize) -> Bounds {
        Bounds { pixels: NonZeroU64::MAX, side: side.try_into().unwrap(), bytes: bytes.try_into().unwrap() }
    }

    fn noise(width: u32, height: u32, format: ImageFormat) -> Vec<u8> {
        let shade = |x: u32, y: u32| (x.wrapping_mul(2_654_435_761) ^ y.wrapping_mul(40_503)).wrapping_pow(3) >> 11;
        let picture = RgbImage::from_fn(width, height, |x, y| [shade(x, y) as u8, shade(y, x) as u8, 9].into());
        let mut file = Cursor::new(Vec::new());
        picture.write_to(&mut file, format).unwrap();
        file.into_inner()
    }

    #[test]
    fn each_format_comes_out_as_png_or_jpeg_and_what_fits_is_not_touched() {
        use ImageFormat::{Gif, Jpeg, Png, WebP};
        for (given, expected) in [(Png, Png), (Jpeg, Jpeg), (Gif, Png), (WebP, Png)] {
            let file = noise(12, 8, given);
            let normal = normalize(file.clone(), bounds(12, 9999), bounds(12, 9999)).unwrap();
            assert_eq!((image::guess_format(&normal.file).unwrap(), normal.size), (expected, (12, 8)));
            assert_eq!(normal.file == file, given == expected);
        }
    }

    #[test]
    fn a_large_image_shrinks_to_both_bounds_and_keeps_its_shape() {
        let shrunk = |kept| normalize(noise(200, 100, ImageFormat::Png), bounds(200, 1 << 20), kept).unwrap();
        let by_side = shrunk(bounds(50, 1 << 20));
        assert_eq!(image::load_from_memory(&by_side.file).unwrap().dimensions(), (50, 25));
        let by_bytes = shrunk(bounds(200, 2000));
        assert!(by_bytes.file.len() <= 2000 && by_bytes.size.0 < 200 && by_bytes.original_size == (200, 100));
    }

    #[test]
    fn fake_cut_and_huge_images_are_refused() {
        let code = |file: &[u8], taken| normalize(file.to_vec(), taken, taken).err().unwrap().code;
        let file = noise(40, 40, ImageFormat::Png);
        for bad in [&b""[..], b"<html>404</html>", b"BM not supported", &file[..file.len() / 2]] {
            assert_eq!(code(bad, bounds(40, 1 << 20)), "INVALID_IMAGE");
        }
        assert_eq!(code(&file, bounds(40, 100)), "IMAGE_TOO_LARGE");
        // Half of the file shows that the size is judged before any pixel is decoded.
        assert_eq!(code(&file[..file.len() / 2], bounds(39, 1 << 20)), "IMAGE_TOO_LARGE");
    }
}
