//! Turns frames into samples, a chunk of frames at a time.

use lanecast_backend::TensorMap;
use lanecast_base::{Result, ensure};
use lanecast_models::audio::speech::{INPUT, OUTPUT};

use crate::task::runner::Runner;

pub struct Vocoder<'a> {
    pub runner: &'a mut Runner,
    pub emit: &'a mut dyn FnMut(&[f32]) -> Result<()>,
    pub frame_width: usize,
    pub chunk_frames: usize,
    /// The frames of the chunk so far.
    pub chunk: Vec<f32>,
}

impl Vocoder<'_> {
    /// The next frames do not continue the last ones.
    pub fn restart(&mut self) {
        self.runner.past.set(0);
    }

    pub async fn push(&mut self, frame: &[f32]) -> Result<()> {
        self.chunk.extend(frame);
        if self.chunk.len() == self.chunk_frames * self.frame_width { self.flush().await } else { Ok(()) }
    }

    /// A short chunk is padded, which changes none of its own samples.
    pub async fn flush(&mut self) -> Result<()> {
        let mut chunk = std::mem::take(&mut self.chunk);
        let frames = chunk.len() / self.frame_width;
        if frames == 0 {
            return Ok(());
        }
        chunk.resize(self.chunk_frames * self.frame_width, 0.0);
        let mut samples: Vec<f32> = self.runner.advance(&TensorMap::new().with(INPUT, &chunk)).await?.values(OUTPUT)?;
        samples.truncate(samples.len() / self.chunk_frames * frames);
        let is_finite = samples.iter().all(|sample| sample.is_finite());
        ensure!(is_finite, NonFiniteLogits, "the sound is not finite; the vocoder's weights are damaged");
        samples.iter_mut().for_each(|sample| *sample = sample.clamp(-1.0, 1.0));
        (self.emit)(&samples)
    }
}
