//! Pillow 13's resampling: one axis after the other, with weights in fixed point, and rounded to bytes in between.

use std::f64::consts::PI;
use std::ops::Range;

use super::{Image, Size};

const WEIGHT_BITS: u32 = 22;

/// The first pixel that a new one takes from, and the weight of each from there on.
type PixelTaps = (usize, Vec<i32>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    fn reach(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match (self, distance.abs()) {
            (_, x) if x >= self.reach() => 0.0,
            (Self::Bilinear, x) => 1.0 - x,
            (Self::Bicubic, x) if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x) => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            (Self::Lanczos, x) => sinc(x) * sinc(x / 3.0),
        }
    }

    /// For a place on an axis that goes from one length to another: the first old place that it takes from, and the
    /// share of each from there on.
    pub fn shares(self, from: usize, to: usize, place: usize) -> (usize, Vec<f64>) {
        let scale = from as f64 / to as f64;
        let centre = (place as f64 + 0.5) * scale;
        let spread = scale.max(1.0);
        let [first, end] = [-1.0, 1.0].map(|side| ((centre + side * self.reach() * spread + 0.5) as usize).min(from));
        let weights: Vec<_> = (first..end).map(|old| self.at((old as f64 - centre + 0.5) / spread)).collect();
        let total: f64 = weights.iter().sum();
        (first, weights.into_iter().map(|weight| weight / total).collect())
    }

    fn taps(self, from: usize, to: usize, places: Range<usize>) -> Vec<PixelTaps> {
        let fixed = |share: f64| (share * f64::from(1 << WEIGHT_BITS)).round() as i32;
        let shares = places.map(|place| self.shares(from, to, place));
        shares.map(|(first, shares)| (first, shares.into_iter().map(fixed).collect())).collect()
    }
}

/// What a resized image is laid on, which cuts it or pads it.
#[derive(Clone, Copy)]
pub struct Frame {
    pub size: Size,
    pub fill: [u8; 3],
    /// Else it lies at the top left.
    pub is_centred: bool,
}

impl Frame {
    /// Black, with the image at its centre.
    pub fn new(size: Size) -> Self {
        Self { size, fill: [0; 3], is_centred: true }
    }
}

impl Image {
    /// The part of this `size` whose first pixel is at `corner`.
    pub fn cropped(&self, [top, left]: Size, size: Size) -> Self {
        let lines = self.pixels.chunks_exact(self.size[1]).skip(top).take(size[0]);
        Self { size, pixels: lines.flat_map(|line| &line[left..left + size[1]]).copied().collect() }
    }

    /// Resized to `size`, and then laid on a frame. What that cuts is never computed, so `size` may be huge.
    pub fn resized(&self, size: Size, Frame { size: frame, fill, is_centred }: Frame, filter: Filter) -> Self {
        let margin = |spare: usize| if is_centred { spare / 2 } else { 0 };
        if [size, frame] == [self.size; 2] {
            return self.clone();
        }
        let [down, across] = [0, 1].map(|axis| {
            let first = margin(size[axis].saturating_sub(frame[axis]));
            filter.taps(self.size[axis], size[axis], first..first + size[axis].min(frame[axis]))
        });
        let [shorter, narrower] = [0, 1].map(|axis| self.size[axis] as i64 - size[axis] as i64);
        let shown = match shorter > (2 * narrower).max(0) {
            true => self.along_columns(&down).along_rows(&across),
            false => self.along_rows(&across).along_columns(&down),
        };
        if shown.size == frame {
            return shown;
        }
        let [top, left] = [0, 1].map(|axis| margin(frame[axis] - shown.size[axis]));
        let mut pixels = vec![fill; frame[0] * frame[1]];
        for (row, own) in pixels.chunks_exact_mut(frame[1]).skip(top).zip(shown.pixels.chunks_exact(shown.size[1])) {
            row[left..left + own.len()].copy_from_slice(own);
        }
        Self { size: frame, pixels }
    }

    fn along_rows(&self, taps: &[PixelTaps]) -> Self {
        let mut pixels = Vec::with_capacity(self.size[0] * taps.len());
        for row in self.pixels.chunks_exact(self.size[1]) {
            pixels.extend(taps.iter().map(|(first, weights)| mix(&row[*first..], 1, weights)));
        }
        Self { size: [self.size[0], taps.len()], pixels }
    }

    fn along_columns(&self, taps: &[PixelTaps]) -> Self {
        let width = self.size[1];
        let mut pixels = Vec::with_capacity(taps.len() * self.size[1]);
        for (first, weights) in taps {
            pixels.extend((0..width).map(|x| mix(&self.pixels[first * width + x..], width, weights)));
        }
        Self { size: [taps.len(), width], pixels }
    }
}

/// Plain loops, since the wasm modules inline little.
fn mix(pixels: &[[u8; 3]], stride: usize, weights: &[i32]) -> [u8; 3] {
    let [mut red, mut green, mut blue] = [1 << (WEIGHT_BITS - 1); 3];
    let mut tap = 0;
    while tap < weights.len() {
        let pixel = pixels[tap * stride];
        let weight = weights[tap];
        red += i32::from(pixel[0]) * weight;
        green += i32::from(pixel[1]) * weight;
        blue += i32::from(pixel[2]) * weight;
        tap += 1;
    }
    let byte = |sum: i32| (sum >> WEIGHT_BITS).clamp(0, 255) as u8;
    [byte(red), byte(green), byte(blue)]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// tests/fixtures/make_resized.py has the same cases.
    #[test]
    fn pixels_equal_pillows() {
        let mut expected = &include_bytes!("../../../tests/fixtures/resized.bin")[..];
        let sizes = [([37, 53], [9, 14]), ([5, 3], [17, 8]), ([1, 1], [2, 3]), ([700, 3], [12, 4]), ([6, 90], [6, 7])];
        for filter in [Filter::Bilinear, Filter::Bicubic, Filter::Lanczos] {
            for (size, to) in sizes {
                let noise = |at: usize| [0, 1, 2].map(|channel| ((at * 3 + channel).pow(2) * 7919 % 1009 % 256) as u8);
                let image = Image { size, pixels: (0..size[0] * size[1]).map(noise).collect() };
                let own = expected.split_off(..to[0] * to[1] * 3).unwrap();
                assert_eq!(
                    image.resized(to, Frame::new(to), filter).pixels.as_flattened(),
                    own,
                    "{filter:?} to {to:?}"
                );
            }
        }
        assert!(expected.is_empty());
    }
}
