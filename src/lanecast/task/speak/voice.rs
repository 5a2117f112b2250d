//! Voice cloning: turns a recording of a voice into input embeddings for the talker.

use std::rc::Rc;

use lanecast_backend::{Place, TensorMap};
use lanecast_base::Reporter;
use lanecast_base::{Result, ensure};
use lanecast_io::source::Store;
use lanecast_ir::{Bindings, Graph};
use lanecast_media::audio::Recording;
use lanecast_models::audio::speech::{INPUT, OUTPUT, RATE, VoiceEncoder};

use super::codec::ENDLESS;
use crate::task::LoadOptions;
use crate::task::runner::{Runner, sized};

const MAX_SAMPLES: usize = 30 * RATE;

/// Mimi takes this many frames at a time: its first convolution is 64 floats for each sample.
const CHUNK_FRAMES: usize = 8;

/// ECAPA mirrors its frames, so it needs a few.
const MIN_SAMPLES: usize = RATE / 10;

pub fn graph(encoder: &VoiceEncoder) -> Result<Graph> {
    encoder.build(CHUNK_FRAMES)
}

/// ECAPA takes a recording whole, and Mimi as a stream.
pub fn bounds(encoder: &VoiceEncoder) -> Bindings {
    if encoder.extractor.is_some() { sized(256) } else { Bindings::step(1, ENDLESS) }
}

pub async fn samples(file: &[u8]) -> Result<Vec<f32>> {
    let mut samples = Recording::decode(file, RATE, MAX_SAMPLES).await.map_err(|error| error.within("the voice"))?;
    samples.truncate(MAX_SAMPLES);
    Ok(samples)
}

/// How many embeddings these samples give.
pub fn rows(encoder: &VoiceEncoder, samples: &[f32]) -> usize {
    if encoder.extractor.is_some() { samples.len().min(1) } else { samples.len().div_ceil(encoder.frame) }
}

pub async fn embed(runner: &mut Runner, encoder: &VoiceEncoder, samples: &[f32]) -> Result<Vec<f32>> {
    let mut embeddings = Vec::<f32>::new();
    if encoder.extractor.is_none() {
        runner.past.set(0);
        for mut chunk in samples.chunks(CHUNK_FRAMES * encoder.frame).map(<[f32]>::to_vec) {
            chunk.resize(CHUNK_FRAMES * encoder.frame, 0.0);
            embeddings.extend(runner.advance(&TensorMap::new().with(INPUT, &chunk)).await?.values::<f32>(OUTPUT)?);
        }
    } else if let Some(extractor) = encoder.extractor.filter(|_| !samples.is_empty()) {
        let features = extractor.extract(samples, MIN_SAMPLES, encoder.frame);
        let at = sized(features.len() / encoder.frame);
        embeddings = runner.run(at, &TensorMap::new().with(INPUT, &features), Place::Host).await?.values(OUTPUT)?;
    }
    embeddings.truncate(rows(encoder, samples) * encoder.width);
    let is_finite = embeddings.iter().all(|value| value.is_finite());
    ensure!(is_finite, NonFiniteLogits, "the voice's embeddings are not finite; the encoder's weights are damaged");
    Ok(embeddings)
}

/// The embeddings of a recording, and how wide each is.
pub async fn encode_voice(
    encoder: &VoiceEncoder,
    file: &[u8],
    options: &LoadOptions,
    store: Rc<dyn Store>,
    reporter: &Reporter,
) -> Result<(Vec<f32>, usize)> {
    let samples = samples(file).await?;
    let mut device = options.open_device(&[], store, reporter).await?;
    let mut runner = Runner::load(graph(encoder)?, bounds(encoder), &mut device, options, reporter).await?;
    Ok((embed(&mut runner, encoder, &samples).await?, encoder.width))
}
