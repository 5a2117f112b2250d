//! Feature extractors: from samples to the log-mel spectrogram that each model was trained on.

use super::mel::{MelScale, MelSpectrogram, hann};

/// Of nearly all models that take speech in.
pub const SAMPLE_RATE: usize = 16000;

/// The samples from one frame to the next.
pub const HOP_LENGTH: usize = 160;

/// NeMo keeps its logarithms finite with this.
const LOG_GUARD: f32 = 1.0 / (1 << 24) as f32;

const PREEMPHASIS: f32 = 0.97;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeatureExtractor {
    Whisper,
    Parakeet,
    /// Parakeet's as llama.cpp has them: with a periodic window, other guards and one more frame, of zeros.
    Lfm2,
    Gemma4,
    /// Whisper's on another scale, and always an even number of frames.
    Granite,
    /// Of MiMo-Audio, at 24 kHz.
    Mimo,
    /// Of the voices of Qwen3-TTS, at 24 kHz.
    Ecapa,
}

impl FeatureExtractor {
    /// `[frames, mels]`. Fewer than `min_samples` are padded with silence.
    pub fn extract(self, samples: &[f32], min_samples: usize, mels: usize) -> Vec<f32> {
        let mut samples = samples.to_vec();
        samples.resize(samples.len().max(min_samples).max(4 * HOP_LENGTH), 0.0);
        match self {
            Self::Whisper => whisper(&samples, mels),
            Self::Parakeet => {
                let levels = nemo(samples, mels, hann(400, 399));
                let logs = mapped(levels, &|level| (level + LOG_GUARD).ln());
                standardized(logs, mels, |variance| variance.sqrt() + 1e-5)
            }
            Self::Lfm2 => {
                let levels = nemo(samples, mels, hann(400, 400));
                let logs = mapped(levels, &|level| level.max(LOG_GUARD).ln());
                let features = standardized(logs, mels, |variance| (variance + 1e-5).sqrt());
                [features, vec![0.0; mels]].concat()
            }
            Self::Gemma4 => gemma4(&samples, mels),
            Self::Granite => granite(&samples, mels),
            Self::Mimo => mimo(&samples, mels),
            Self::Ecapa => ecapa(&samples, mels),
        }
    }
}

/// What most extractors start from.
fn spectrogram(mels: usize, window: Vec<f32>) -> MelSpectrogram {
    MelSpectrogram {
        rate: SAMPLE_RATE,
        mels,
        scale: MelScale::Slaney,
        fft_size: 512,
        window,
        hop: HOP_LENGTH,
        is_power: true,
    }
}

fn whisper(samples: &[f32], mels: usize) -> Vec<f32> {
    let spectrogram = MelSpectrogram { fft_size: 400, ..spectrogram(mels, hann(400, 400)) };
    let mut levels = spectrogram.compute(&reflect_padded(samples, 200));
    levels.truncate(samples.len() / HOP_LENGTH * mels);
    within_80_decibels(levels)
}

fn granite(samples: &[f32], mels: usize) -> Vec<f32> {
    let spectrogram = MelSpectrogram { scale: MelScale::Htk, ..spectrogram(mels, hann(400, 400)) };
    let mut features = within_80_decibels(spectrogram.compute(&reflect_padded(samples, 200)));
    features.truncate(features.len() - features.len() % (2 * mels));
    features
}

fn mimo(samples: &[f32], mels: usize) -> Vec<f32> {
    let window = hann(960, 960);
    let spectrogram =
        MelSpectrogram { rate: 24000, mels, scale: MelScale::Htk, fft_size: 960, window, hop: 240, is_power: false };
    mapped(spectrogram.compute(&reflect_padded(samples, 480)), &|level| level.max(1e-7).ln())
}

fn within_80_decibels(levels: Vec<f32>) -> Vec<f32> {
    let peak = levels.iter().copied().fold(0.0, f32::max);
    let floor = (peak * 1e-8).max(1e-10);
    mapped(levels, &|level| level.max(floor).log10() / 4.0 + 1.0)
}

/// Before the logarithm.
fn nemo(mut samples: Vec<f32>, mels: usize, window: Vec<f32>) -> Vec<f32> {
    for at in (1..samples.len()).rev() {
        samples[at] -= PREEMPHASIS * samples[at - 1];
    }
    let padded = [&[0.0; 200], &samples[..], &[0.0; 200]].concat();
    let mut levels = spectrogram(mels, window).compute(&padded);
    levels.truncate(samples.len() / HOP_LENGTH * mels);
    levels
}

fn gemma4(samples: &[f32], mels: usize) -> Vec<f32> {
    let spectrogram = MelSpectrogram { scale: MelScale::Htk, is_power: false, ..spectrogram(mels, hann(320, 320)) };
    // A frame counts only if one more sample follows it.
    let padded = [&[0.0; 160], &samples[..samples.len() - 1]].concat();
    mapped(spectrogram.compute(&padded), &|level| (level + 1e-3).ln())
}

fn ecapa(samples: &[f32], mels: usize) -> Vec<f32> {
    let usual = spectrogram(mels, hann(1024, 1024));
    let spectrogram = MelSpectrogram { rate: 24000, fft_size: 1024, hop: 256, is_power: false, ..usual };
    mapped(spectrogram.compute(&reflect_padded(samples, 384)), &|level| level.max(1e-5).ln())
}

fn mapped(levels: Vec<f32>, function: &dyn Fn(f32) -> f32) -> Vec<f32> {
    levels.into_iter().map(function).collect()
}

/// With `count` mirrored samples at each end. There must be more than `count`.
fn reflect_padded(samples: &[f32], count: usize) -> Vec<f32> {
    let before = samples[1..=count].iter().rev();
    let after = samples.iter().rev().skip(1).take(count);
    before.chain(samples).chain(after).copied().collect()
}

/// Each mel less its mean over time, and divided by the `deviation` that follows from its variance.
fn standardized(mut features: Vec<f32>, mels: usize, deviation: fn(f64) -> f64) -> Vec<f32> {
    let frames = (features.len() / mels) as f64;
    for mel in 0..mels {
        let column = || features.iter().skip(mel).step_by(mels).map(|&feature| f64::from(feature));
        let mean = column().sum::<f64>() / frames;
        let variance = column().map(|feature| (feature - mean).powi(2)).sum::<f64>() / (frames - 1.0);
        let deviation = deviation(variance);
        for feature in features.iter_mut().skip(mel).step_by(mels) {
            *feature = ((f64::from(*feature) - mean) / deviation) as f32;
        }
    }
    features
}

/// The fixture is from tests/full/make_features.py.
#[test]
fn features_are_those_of_the_reference_extractors() {
    let fixture: Vec<f32> = bytemuck::pod_collect_to_vec(include_bytes!("../../../tests/fixtures/features.bin"));
    let (samples, mut rest) = fixture.split_at(2500);
    use FeatureExtractor::*;
    for (extractor, mels) in [(Whisper, 80), (Whisper, 128), (Parakeet, 80), (Lfm2, 128), (Gemma4, 128), (Ecapa, 128)] {
        let got = extractor.extract(samples, 0, mels);
        assert_eq!(got.len(), rest[0] as usize, "{extractor:?}");
        let want = &rest[1..=got.len()];
        rest = &rest[1 + got.len()..];
        let worst = got.iter().zip(want).map(|(got, want)| (got - want).abs()).fold(0.0, f32::max);
        assert!(worst < 1e-4, "{extractor:?}: {worst}");
    }
    assert!(rest.is_empty());
}
