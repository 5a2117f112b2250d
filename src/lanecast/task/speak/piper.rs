//! Speaks with a voice of Piper, one sentence at a time.

use std::collections::HashMap;
use std::rc::Rc;

use lanecast_backend::Place;
use lanecast_base::{Result, bail, ensure};
use lanecast_io::format::Content;
use lanecast_io::source::Store;
use lanecast_ir::DType;
use lanecast_media::audio::Resampler;
use lanecast_models::audio::piper::PiperConfig;
use lanecast_text::Text;
use tokio::sync::Mutex;
use web_time::{SystemTime, UNIX_EPOCH};

use super::{SPEECH_RATE, SpeakOptions};
use crate::task::options::check_range;
use crate::task::{LoadOptions, OnnxModel, OnnxSession, OpenModel, Placement, Tensor, forget_if_damaged};

pub struct PiperSpeaker {
    pub config: PiperConfig,
    pub text: Text,
    /// Overlapping calls take turns, sentence by sentence.
    session: Mutex<OnnxSession>,
    sound: [(String, Place); 1],
    has_speakers: bool,
    pub placement: Placement,
}

pub struct PiperSpeech {
    sentences: Vec<Vec<usize>>,
    scales: [f32; 3],
    speaker: usize,
    seed: u32,
}

impl OpenModel {
    pub(super) async fn load_piper(self, options: &LoadOptions, store: Rc<dyn Store>) -> Result<PiperSpeaker> {
        let Self { text, file, location, reporter, .. } = self;
        let config = forget_if_damaged(&location, PiperConfig::read(&file.path, &location).await).await?;
        Resampler::new(config.sample_rate, SPEECH_RATE)?;
        let Content::Onnx(header) = &file.content else { bail!(Internal, "a Piper voice is not ONNX") };
        let model = OnnxModel::of(header, location, &HashMap::new(), &reporter).await?;
        let Some(output) = model.ports.outputs.first() else { bail!(InvalidModel, "{} has no output", file.path) };
        let sound = [(output.name.clone(), Place::Host)];
        let has_speakers = model.ports.inputs.iter().any(|port| port.name == "sid");
        let device = options.device(&[], store, &reporter).await?;
        let placement = Placement::of(&device);
        let mut session = model.start_on(device, options).seeded();
        session.prepare(&sound).await?;
        Ok(PiperSpeaker { config, text, session: session.into(), sound, has_speakers, placement })
    }
}

impl PiperSpeaker {
    pub async fn prepare(&self, text: &str, options: SpeakOptions) -> Result<PiperSpeech> {
        let SpeakOptions { recording, speaker, phonemes, language, speed, temperature, seed, max_frames } = options;
        ensure!(recording.is_none(), InvalidArgument, "voice: a Piper voice cannot imitate a recording");
        ensure!(language.is_none(), InvalidArgument, "language: a Piper voice speaks only its own");
        ensure!(max_frames.is_none(), InvalidArgument, "max_frames: a Piper voice has no frames");
        check_range("speed", speed, 0.25..=4.0)?;
        let speaker = self.config.speaker(speaker.as_deref())?;
        let phonemes = match (phonemes, &self.config.espeak_voice) {
            (Some(phonemes), _) => phonemes,
            #[cfg(feature = "native")]
            (None, Some(voice)) => super::espeak::phonemize(text, voice).await?,
            #[cfg(not(feature = "native"))]
            (None, Some(_)) => bail!(InvalidArgument, "phonemes: are missing"),
            (None, None) => text.to_lowercase(),
        };
        let sentences = self.config.sentences(&phonemes);
        ensure!(!sentences.is_empty(), InvalidArgument, "there is no text to speak");
        let [noise, length, length_noise] = self.config.scales;
        let temperature = temperature.unwrap_or(1.0) as f32;
        let scales = [noise * temperature, length / speed.unwrap_or(1.0) as f32, length_noise * temperature];
        let clock = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u32;
        Ok(PiperSpeech { sentences, scales, speaker, seed: seed.map_or_else(clock, |seed| seed as u32) })
    }

    pub async fn speak(&self, speech: PiperSpeech, emit: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let mut resampler = Resampler::new(self.config.sample_rate, SPEECH_RATE)?;
        let mut samples = Vec::new();
        for (index, ids) in (0..).zip(&speech.sentences) {
            let mut feeds = vec![
                ("input".into(), integers(vec![1, ids.len()], ids)),
                ("input_lengths".into(), integers(vec![1], &[ids.len()])),
                ("scales".into(), floats(&speech.scales)),
            ];
            feeds.extend(self.has_speakers.then(|| ("sid".into(), integers(vec![1], &[speech.speaker]))));
            let mut session = self.session.lock().await;
            session.seed(speech.seed.wrapping_add(index));
            let sound = session.run(feeds, &self.sound).await?[0].data.values();
            drop(session);
            resampler.push(&at_full_scale(sound)?, &mut samples)?;
            emit(&std::mem::take(&mut samples))?;
        }
        resampler.finish(&mut samples)?;
        emit(&samples)
    }
}

/// Piper makes each sentence as loud as it can be. The margin is for the resampler's overshoot.
fn at_full_scale(mut sound: Vec<f32>) -> Result<Vec<f32>> {
    ensure!(sound.iter().all(|x| x.is_finite()), NonFiniteLogits, "the sound is not finite; the weights are damaged");
    let peak = sound.iter().fold(1e-2, |peak: f32, x| peak.max(x.abs()));
    sound.iter_mut().for_each(|x| *x *= 0.95 / peak);
    Ok(sound)
}

fn integers(shape: Vec<usize>, values: &[usize]) -> Tensor {
    let bytes = Vec::from_iter(values.iter().flat_map(|&value| (value as i64).to_le_bytes()));
    Tensor { dtype: DType::I64, shape, data: bytes.into() }
}

fn floats(values: &[f32]) -> Tensor {
    let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    Tensor { dtype: DType::F32, shape: vec![values.len()], data: bytes.into() }
}
