//! Runs the talker, which makes a frame of 80 ms in each step, and hands its frames to the vocoder.

use std::ops::{ControlFlow, Range};

use lanecast_backend::TensorMap;
use lanecast_base::{Result, ensure};
use lanecast_ir::Sampling;
use lanecast_ir::names::SAMPLING;
use lanecast_models::audio::speech::{FRAME, FrameKind, NOISE, ROWS, Row, Script, Synthesizer, Utterance, VOICE, code};

use super::vocoder::Vocoder;
use crate::task::runner::{Generator, Next, PromptChunk, Runner};

/// Speaks the utterances of one script. It is the speech models' part in the generation loop.
pub struct Talker<'a> {
    model: &'a Synthesizer,
    script: &'a Script,
    sampling: Sampling,
    random: fastrand::Rng,
    vocoder: Vocoder<'a>,
    /// The rest are of the current utterance. This many frames are kept from the one that says to end.
    tail: usize,
    frames: usize,
    /// How many frames it will have, once one has said to end.
    limit: Option<usize>,
}

pub struct Spoken {
    pub frames: usize,
    /// False if it was cut.
    pub has_ended: bool,
}

impl<'a> Talker<'a> {
    pub fn new(model: &'a Synthesizer, script: &'a Script, sampling: Sampling, vocoder: Vocoder<'a>) -> Self {
        let random = fastrand::Rng::with_seed(sampling.seed.into());
        Self { model, script, sampling, random, vocoder, tail: 0, frames: 0, limit: None }
    }

    /// Takes in the script's opening. `voice` has a vector for each of its rows that takes one.
    pub async fn open(&self, runner: &mut Runner, voice: &[f32]) -> Result<()> {
        runner.past.set(0);
        self.prefill(runner, &self.script.opening, voice, self.first_inputs(), &[]).await
    }

    /// Each utterance follows the opening afresh.
    pub async fn speak(&mut self, runner: &mut Runner, utterance: &Utterance, max_frames: usize) -> Result<Spoken> {
        runner.past.set(self.script.opening.len());
        self.vocoder.restart();
        self.tail = utterance.tail;
        self.frames = 0;
        self.limit = None;
        let random_before = self.random.clone();
        let mut inputs = self.first_inputs();
        inputs.extend(self.noise());
        self.prefill(runner, &utterance.rows, &[], inputs, &[FRAME]).await?;
        // The prompt's last step makes the first frame.
        let end = self.model.context.min(runner.past.get() + utterance.frames.min(max_frames) - 1);
        _ = runner.decode(end, &[FRAME], self).await?;
        // Steps that ran past the end drew noise too. How many did depends on timing, so their draws must not count.
        self.random = random_before;
        for _ in 0..self.frames {
            self.noise();
        }
        self.vocoder.flush().await?;
        Ok(Spoken { frames: self.frames, has_ended: self.limit.is_some() })
    }

    /// `inputs` go with the first step, and stay for the others.
    async fn prefill(
        &self,
        runner: &mut Runner,
        rows: &[Row],
        voice: &[f32],
        mut inputs: TensorMap,
        outputs: &[&str],
    ) -> Result<()> {
        let start = runner.past.get();
        let width = self.model.width;
        let mut vectors = voice.chunks(width);
        let chunk = |_: &mut Runner, positions: Range<usize>| {
            let rows = &rows[positions.start - start..positions.end - start];
            let mut embeddings = vec![0.0; rows.len() * width];
            let for_voice = embeddings.chunks_mut(width).zip(rows).filter(|(_, row)| row.more == Row::VOICE);
            for_voice.zip(&mut vectors).for_each(|((embedding, _), vector)| embedding.copy_from_slice(vector));
            Ok(PromptChunk::whole(positions, std::mem::take(&mut inputs).with(ROWS, rows).with(VOICE, &embeddings)))
        };
        runner.prefill(start + rows.len(), outputs, chunk).await
    }

    /// The sampler's settings, and zeros for the inputs that a prompt has no use for.
    fn first_inputs(&self) -> TensorMap {
        match self.model.frame_kind {
            FrameKind::Latent => TensorMap::new().with(NOISE, &vec![0f32; self.model.frame]),
            FrameKind::Codes => {
                let settings = TensorMap::new().with(SAMPLING, &self.sampling.encode());
                (0..self.model.frame).fold(settings, |inputs, index| inputs.with(code(index), &[0]))
            }
        }
    }

    /// A latent frame is made from noise. Codes are sampled on the device.
    fn noise(&mut self) -> TensorMap {
        match self.model.frame_kind {
            FrameKind::Latent => {
                TensorMap::new().with(NOISE, &normal(&mut self.random, self.model.frame, self.sampling.temperature))
            }
            FrameKind::Codes => TensorMap::new(),
        }
    }
}

impl Generator for Talker<'_> {
    async fn next(&mut self, runner: &mut Runner) -> Result<Next> {
        Ok(Next::position(runner, self.noise().with(ROWS, &[self.script.frame_row])))
    }

    async fn accept(&mut self, _: &mut Runner, outputs: &TensorMap) -> Result<ControlFlow<()>> {
        let output: Vec<f32> = outputs.values(FRAME)?;
        // The sampler gives a negative code for logits that are not finite.
        let is_valid = |&value: &f32| value.is_finite() && (self.model.frame_kind == FrameKind::Latent || value >= 0.0);
        ensure!(
            output.iter().all(is_valid),
            NonFiniteLogits,
            "a frame is not finite; the weights are damaged or need an f32 cache"
        );
        let (frame, ending) = output.split_at(self.model.frame);
        if ending[0] > 0.0 && self.frames >= self.script.least_frames {
            self.limit.get_or_insert(self.frames + self.tail);
        }
        if self.limit != Some(self.frames) {
            self.vocoder.push(frame).await?;
            self.frames += 1;
        }
        Ok(if self.limit == Some(self.frames) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }
}

/// Gaussian noise, by Box and Muller's transform.
fn normal(random: &mut fastrand::Rng, count: usize, variance: f32) -> Vec<f32> {
    let mut unit = || ((random.u64(..) >> 41) as f32 + 0.5) / (1 << 23) as f32;
    let mut draw = || (-2.0 * variance * unit().ln()).sqrt() * (std::f32::consts::TAU * unit()).cos();
    (0..count).map(|_| draw()).collect()
}

#[test]
fn noise_has_its_variance() {
    let draws = normal(&mut fastrand::Rng::with_seed(1), 100_000, 0.7);
    let moment = |power| draws.iter().map(|draw| draw.powi(power)).sum::<f32>() / draws.len() as f32;
    assert!(moment(1).abs() < 0.01 && (moment(2) - 0.7).abs() < 0.01 && (moment(4) - 3.0 * 0.49).abs() < 0.05);
}
