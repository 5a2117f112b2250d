//! Text to speech, with a model that generates the frames of a codec, or with a voice of Piper.

mod codec;
#[cfg(feature = "native")]
mod espeak;
mod piper;
mod talker;
mod vocoder;
mod voice;

use std::rc::Rc;

use codec::{CodecSpeaker, CodecSpeech};
use lanecast_base::{Result, parts};
use lanecast_io::source::Store;
use lanecast_models::Role;
pub use lanecast_models::audio::speech::RATE as SPEECH_RATE;
use lanecast_text::Text;
use piper::{PiperSpeaker, PiperSpeech};
pub use voice::encode_voice;

use super::options::check_range;
use super::{LoadOptions, OpenModel, Placement};

/// Of 80 ms each.
pub const CHUNK_FRAMES: usize = 4;

pub enum Speaker {
    Codec(Box<CodecSpeaker>),
    Piper(Box<PiperSpeaker>),
}

/// A text and options that have passed every check.
pub enum Speech<'a> {
    Codec(&'a CodecSpeaker, Box<CodecSpeech>),
    Piper(&'a PiperSpeaker, PiperSpeech),
}

#[derive(Default)]
pub struct SpeakOptions {
    /// A recording, of which the first 30 seconds count.
    pub recording: Option<Vec<u8>>,
    /// One of a Piper voice's speakers.
    pub speaker: Option<String>,
    /// What a Piper voice says in place of the text, in IPA.
    pub phonemes: Option<String>,
    pub language: Option<String>,
    pub speed: Option<f64>,
    pub temperature: Option<f64>,
    pub seed: Option<i64>,
    pub max_frames: Option<usize>,
}

impl OpenModel {
    /// After `with_mmproj`. A codec's vocoder takes `chunk_frames` at a time.
    pub async fn load_speaker(
        self,
        options: &LoadOptions,
        chunk_frames: usize,
        store: Rc<dyn Store>,
    ) -> Result<Speaker> {
        options.check()?;
        Ok(match self.role {
            Role::Voice => Speaker::Piper(parts::piper(async || self.load_piper(options, store).await).await?.into()),
            _ => Speaker::Codec(
                parts::speech(async || self.load_codec(options, chunk_frames, store).await).await?.into(),
            ),
        })
    }
}

impl Speaker {
    /// The most positions of a voice, a text and its frames together. For Piper, the most phonemes of a sentence.
    pub fn context(&self) -> usize {
        match self {
            Self::Codec(speaker) => speaker.context(),
            Self::Piper(_) => lanecast_models::audio::piper::MAX_PHONEMES,
        }
    }

    pub fn placement(&self) -> &Placement {
        match self {
            Self::Codec(speaker) => &speaker.placement,
            Self::Piper(speaker) => &speaker.placement,
        }
    }

    pub fn text(&self) -> &Text {
        match self {
            Self::Codec(speaker) => &speaker.text,
            Self::Piper(speaker) => &speaker.text,
        }
    }

    /// Whether `name` is one of its speakers.
    pub fn has_speaker(&self, name: &str) -> bool {
        matches!(self, Self::Piper(speaker) if speaker.config.has_speaker(name))
    }

    /// The voice of eSpeak NG that must make its phonemes, if any.
    pub fn espeak_voice(&self) -> Option<&str> {
        if let Self::Piper(speaker) = self { speaker.config.espeak_voice.as_deref() } else { None }
    }

    pub async fn prepare(&self, text: &str, options: SpeakOptions) -> Result<Speech<'_>> {
        check_range("temperature", options.temperature, 0.0..=10.0)?;
        Ok(match self {
            Self::Codec(speaker) => {
                Speech::Codec(speaker, parts::speech(async || speaker.prepare(text, options).await).await?.into())
            }
            Self::Piper(speaker) => {
                Speech::Piper(speaker, parts::piper(async || speaker.prepare(text, options).await).await?)
            }
        })
    }
}

impl Speech<'_> {
    /// Emits samples at `SPEECH_RATE`. Dropping the future cancels it.
    pub async fn speak(self, emit: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        match self {
            Self::Codec(speaker, speech) => parts::speech(async || speaker.speak(*speech, emit).await).await,
            Self::Piper(speaker, speech) => parts::piper(async || speaker.speak(speech, emit).await).await,
        }
    }
}
