//! Mel spectrograms.

use std::f64::consts::TAU;
use std::sync::Arc;

use rustfft::Fft;
use rustfft::FftDirection::Forward;
use rustfft::algorithm::MixedRadixSmall;
use rustfft::algorithm::butterflies::{Butterfly2, Butterfly3, Butterfly4, Butterfly5};
use rustfft::num_complex::Complex;

pub struct MelSpectrogram {
    pub rate: usize,
    pub mels: usize,
    pub scale: MelScale,
    /// A frame of `window` is padded to this.
    pub fft_size: usize,
    pub window: Vec<f32>,
    pub hop: usize,
    /// A power spectrogram, or else one of magnitudes.
    pub is_power: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum MelScale {
    /// Linear up to 1 kHz, with filters of equal area.
    Slaney,
    /// With filters of equal height.
    Htk,
}

/// It is periodic if `period` is `length`, and symmetric if that is one less.
pub fn hann(length: usize, period: usize) -> Vec<f32> {
    (0..length).map(|at| (0.5 - 0.5 * (TAU * at as f64 / period as f64).cos()) as f32).collect()
}

/// Of a size whose factors are 2, 5 and at most one 3. The planner would bring all of its algorithms into the wasm module.
fn fft(size: usize) -> Arc<dyn Fft<f32>> {
    match size {
        2 => Arc::new(Butterfly2::new(Forward)),
        3 => Arc::new(Butterfly3::new(Forward)),
        4 => Arc::new(Butterfly4::new(Forward)),
        5 => Arc::new(Butterfly5::new(Forward)),
        _ => {
            let factor = if size.is_multiple_of(4) { 4 } else { 5 };
            Arc::new(MixedRadixSmall::new(fft(factor), fft(size / factor)))
        }
    }
}

impl MelScale {
    const KNEE: f64 = 15.0;

    fn mel(self, hertz: f64) -> f64 {
        match self {
            Self::Htk => (hertz / 700.0).ln_1p(),
            Self::Slaney if hertz < 1000.0 => hertz / 1000.0 * Self::KNEE,
            Self::Slaney => Self::KNEE + 27.0 * (hertz / 1000.0).log(6.4),
        }
    }

    fn hertz(self, mel: f64) -> f64 {
        match self {
            Self::Htk => 700.0 * mel.exp_m1(),
            Self::Slaney if mel < Self::KNEE => 1000.0 * mel / Self::KNEE,
            Self::Slaney => 1000.0 * 6.4f64.powf((mel - Self::KNEE) / 27.0),
        }
    }
}

impl MelSpectrogram {
    /// `[frames, mels]`, for the frames that lie wholly within `samples`.
    pub fn compute(&self, samples: &[f32]) -> Vec<f32> {
        let fft = fft(self.fft_size);
        let filters = self.filters();
        let magnitude = |bin: &Complex<f32>| if self.is_power { bin.norm_sqr() } else { bin.norm_sqr().sqrt() };
        let mut frame = Vec::new();
        let mut scratch = vec![Complex::ZERO; fft.get_inplace_scratch_len()];
        let mut levels = Vec::new();
        let mut mels = Vec::new();
        for samples in samples.windows(self.window.len()).step_by(self.hop) {
            // Most of Whisper's window is padding, which needs no FFT.
            if samples.iter().all(|&sample| sample == 0.0) {
                mels.resize(mels.len() + self.mels, 0.0);
                continue;
            }
            frame.clear();
            frame.extend(samples.iter().zip(&self.window).map(|(sample, weight)| Complex::from(sample * weight)));
            frame.resize(self.fft_size, Complex::ZERO);
            fft.process_with_scratch(&mut frame, &mut scratch);
            levels.clear();
            levels.extend(frame[..=self.fft_size / 2].iter().map(magnitude));
            mels.extend(filters.iter().map(|bins| bins.iter().map(|&(bin, weight)| levels[bin] * weight).sum::<f32>()));
        }
        mels
    }

    /// The bins under each triangle, with their weights.
    fn filters(&self) -> Vec<Vec<(usize, f32)>> {
        let top = self.scale.mel(self.rate as f64 / 2.0);
        let filter = |mel: usize| {
            let [low, peak, high] =
                [0, 1, 2].map(|at| self.scale.hertz(top * (mel + at) as f64 / (self.mels + 1) as f64));
            let height = if self.scale == MelScale::Slaney { 2.0 / (high - low) } else { 1.0 };
            let weight = |hertz: f64| height * ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
            let hertz = |bin: usize| (bin * self.rate) as f64 / self.fft_size as f64;
            let bins = (0..=self.fft_size / 2).map(|bin| (bin, weight(hertz(bin)) as f32));
            bins.filter(|&(_, weight)| weight > 0.0).collect()
        };
        (0..self.mels).map(filter).collect()
    }
}
