//! `/v1/audio/speech`.

use lanecast_base::{Result, ensure, parts};
use lanecast_media::audio::wav;
use lanecast_models::audio::piper;
use serde_json::{Value, json};

use super::fields::{Fields, HARMLESS, data_of};
use super::{Delivery, Delta};
use crate::task::{SPEECH_RATE, SpeakOptions, Speaker, Speech};

/// As OpenAI's.
const MAX_CHARACTERS: usize = 4096;

/// A number has many phonemes for each digit.
const MAX_PHONEME_BYTES: usize = 32 * MAX_CHARACTERS;

/// OpenAI's clients must name a voice. Each of these is the model's own.
const NAMES: &str = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse";

pub struct SpeechRequest<'a> {
    speech: Speech<'a>,
    has_header: bool,
    pub delivery: Delivery,
}

impl<'a> SpeechRequest<'a> {
    pub async fn prepare(model: &'a Speaker, mut request: Fields) -> Result<Self> {
        let phonemes = request.optional::<String>("phonemes")?;
        let input = input(&mut request)?;
        let bytes = phonemes.as_ref().map_or(0, String::len);
        ensure!(bytes <= MAX_PHONEME_BYTES, InvalidArgument, "phonemes: the limit is {MAX_PHONEME_BYTES} bytes");
        let (recording, speaker) = match request.optional::<String>("voice")? {
            Some(url) if url.starts_with("data:") => {
                (Some(data_of(&url).map_err(|it| request.invalid("voice", it))?), None)
            }
            name => (None, name.filter(|name| model.has_speaker(name) || !NAMES.split(' ').any(|own| own == name))),
        };
        let (has_header, kind) = match request.optional::<String>("response_format")?.as_deref() {
            None | Some("wav") => (true, "audio/wav"),
            Some("pcm") => (false, "audio/pcm"),
            Some(_) => return Err(request.invalid("response_format", "must be wav or pcm")),
        };
        let delivery = match request.optional::<String>("stream_format")?.as_deref() {
            None | Some("audio") => Delivery::Audio(kind),
            Some("sse") => Delivery::Events,
            Some(_) => return Err(request.invalid("stream_format", "must be audio or sse")),
        };
        let options = SpeakOptions {
            recording,
            speaker,
            phonemes,
            language: request.optional("language")?,
            speed: request.optional("speed")?,
            temperature: request.optional("temperature")?,
            seed: request.optional("seed")?,
            max_frames: request.optional("max_frames")?,
        };
        request.finish(HARMLESS)?;
        Ok(Self { speech: model.prepare(&input, options).await?, has_header, delivery })
    }

    pub async fn run(self, emit: &mut dyn FnMut(Delta)) -> Result<Value> {
        let mut send = |bytes| match self.delivery {
            Delivery::Events => emit(Delta::Json(Delta::Audio(bytes).into_json())),
            _ => emit(Delta::Audio(bytes)),
        };
        if self.has_header {
            send(wav::header(SPEECH_RATE, None));
        }
        self.speech
            .speak(&mut |samples| {
                send(wav::integers(samples));
                Ok(())
            })
            .await?;
        emit(Delta::Json(json!({"type": "speech.audio.done"})));
        Ok(Value::Null)
    }
}

/// The package has its own eSpeak NG, and asks what to give it. The answer is null for a model that is no Piper voice.
pub async fn clauses(model: &Speaker, mut request: Fields) -> Result<Value> {
    let Speaker::Piper(_) = model else { return Ok(Value::Null) };
    let input = input(&mut request)?;
    parts::piper(async || Ok(json!({"voice": model.espeak_voice(), "clauses": piper::clauses(&input)}))).await
}

fn input(request: &mut Fields) -> Result<String> {
    let input = request.required::<String>("input")?;
    ensure!(
        input.chars().count() <= MAX_CHARACTERS,
        InvalidArgument,
        "input: the limit is {MAX_CHARACTERS} characters"
    );
    Ok(input)
}
