//! Speech to text, a window at a time. Each starts where the last whole segment of the one before it ended.

mod seams;
mod silence;
mod subtitles;
mod transcript;
mod window;
mod words;

use std::rc::Rc;

use lanecast_base::{Result, bail, ensure};
use lanecast_io::source::Store;
use lanecast_ir::DType;
use lanecast_media::audio::{HOP_LENGTH, Recording, SAMPLE_RATE, Upload};
use lanecast_models::Role;
use lanecast_models::audio::whisper::Whisper;
use lanecast_text::{Text, Tokenizer};
use tokio::sync::Mutex;

use super::options::check_range;
use super::{LoadOptions, OpenModel, Placement, forget_if_damaged};
use seams::{Seam, TokenSpan, WindowKind};
pub use subtitles::Subtitles;
use transcript::{Segment, seconds};
pub use transcript::{Transcript, Update};
use window::{WindowOptions, WindowTranscriber, WindowTranscript};

/// The samples of one timestamp.
const TICK: usize = 2 * HOP_LENGTH;

pub struct Transcriber {
    pub text: Text,
    model: Whisper,
    /// Overlapping calls take turns, by the window.
    windows: Mutex<WindowTranscriber>,
    pub placement: Placement,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Timing {
    /// What fits one window is then decoded without timestamps, and is one segment.
    #[default]
    None,
    Segments,
    Words,
}

#[derive(Clone, Default)]
pub struct TranscribeOptions {
    /// A code such as `en`. Without one, it is detected in the first window that has speech.
    pub language: Option<String>,
    /// Into English.
    pub translates: bool,
    /// Text that every window is taken to follow.
    pub prompt: Option<String>,
    pub temperature: Option<f64>,
    pub timing: Timing,
    /// The audio arrives as it is spoken, and each second of it gives a draft.
    pub live: bool,
}

/// A recording whose header and options have passed every check.
pub struct Dictation {
    recording: Recording,
    options: WindowOptions,
    timing: Timing,
    live: bool,
}

impl OpenModel {
    pub async fn load_transcriber(self, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Transcriber> {
        options.check()?;
        self.expect(Role::Transcriber)?;
        self.text.tokenizer()?;
        let Self { text, file, location, reporter, .. } = self;
        let load = async {
            let mut model = Whisper::open(&file, &location, options.for_building().cache).await?;
            let mut graphs = [model.encoder()?, model.decoder()?];
            let device = options.open_device(&graphs.each_ref(), store, &reporter).await?;
            if device.gpu().is_none() {
                // The CPU would widen halves again for each token.
                model.memory_type = DType::F32;
                graphs = [model.encoder()?, model.decoder()?];
            }
            let placement = Placement::of(&device);
            let windows = WindowTranscriber::load(&model, graphs, device, options, &reporter).await?.into();
            location.keep().await?;
            Ok(Transcriber { placement, text, model, windows })
        };
        forget_if_damaged(&location, load.await).await
    }
}

impl Transcriber {
    /// The most tokens of a window.
    pub fn context(&self) -> usize {
        self.model.context
    }

    pub async fn prepare(&self, audio: Upload, options: TranscribeOptions) -> Result<Dictation> {
        let TranscribeOptions { language, translates, prompt, temperature, timing, live } = options;
        let special = &self.model.special_tokens;
        check_range("temperature", temperature, 0.0..=1.0)?;
        let language = self.language_token(language)?;
        ensure!(!translates || !special.languages.is_empty(), InvalidArgument, "the model knows only English");
        let can_time = timing != Timing::Words || !special.alignment_heads.is_empty();
        ensure!(can_time, InvalidArgument, "words cannot be timed: generation_config.json has no alignment_heads");
        let options = WindowOptions {
            previous_text: self.previous_text(prompt.unwrap_or_default().trim())?,
            language: language.or(special.own_language),
            task: special.task(translates),
            temperature: temperature.unwrap_or(0.0) as f32,
            has_timestamps: true,
        };
        Ok(Dictation { recording: Recording::open(audio, SAMPLE_RATE).await?, options, timing, live })
    }

    /// A model that knows only English has no token for it.
    fn language_token(&self, code: Option<String>) -> Result<Option<u32>> {
        let languages = &self.model.special_tokens.languages;
        let code = code.map(|code| code.to_lowercase());
        let Some(code) = code.filter(|code| code != "en" || !languages.is_empty()) else { return Ok(None) };
        let Some(&token) = languages.get(&code) else {
            let known = languages.keys().cloned().reduce(|all, code| all + " " + &code).unwrap_or("en".into());
            bail!(InvalidArgument, "the language {code:.40} is unknown; the model has {known}");
        };
        Ok(Some(token))
    }

    fn previous_text(&self, prompt: &str) -> Result<Vec<u32>> {
        if prompt.is_empty() {
            return Ok(Vec::new());
        }
        let special = &self.model.special_tokens;
        let tokens = self.text.tokenizer()?.encode(&format!(" {prompt}"))?;
        let length = tokens.len();
        let most = self.model.context / 2 - 1;
        ensure!(length <= most, ContextOverflow, "the prompt has {length} tokens, and Whisper takes {most}");
        ensure!(tokens.iter().all(|&token| token < special.end), InvalidArgument, "the prompt has a special token");
        Ok([vec![special.previous()], tokens].concat())
    }

    /// Dropping the future cancels it.
    pub async fn transcribe(&self, dictation: Dictation, emit: &mut dyn FnMut(Update)) -> Result<Transcript> {
        let Dictation { mut recording, mut options, timing, live } = dictation;
        let special = &self.model.special_tokens;
        let tokenizer = self.text.tokenizer()?;
        let full = self.model.frames * HOP_LENGTH;
        // What has been read of the recording from `offset` on.
        let mut samples = Vec::new();
        let mut offset = 0;
        let mut has_more = true;
        let mut segments = Vec::new();
        let mut draft = Vec::new();
        loop {
            let wanted = if live { full.min(samples.len() + SAMPLE_RATE) } else { full };
            while has_more && samples.len() <= wanted {
                has_more = recording.read(&mut samples).await?;
            }
            let sound = &samples[..samples.len().min(full)];
            let window = match sound.len() {
                0 => break,
                length if !has_more && length == samples.len() => WindowKind::Last,
                length if length == full => WindowKind::Full,
                _ => WindowKind::Growing(&draft),
            };
            options.has_timestamps = timing != Timing::None || offset > 0 || window != WindowKind::Last;
            let mut windows = self.windows.lock().await;
            let transcript = windows.transcribe(&self.model, sound, &options).await?;
            let mut spans = seams::spans(&transcript.tokens, special, sound.len());
            let Seam { settled, used } = seams::settle(&mut spans, transcript.has_ended, window, sound, tokenizer);
            let token_ends = match timing == Timing::Words && settled > 0 {
                true => windows.align(&self.model, &transcript, sound.len()).await?,
                false => Vec::new(),
            };
            drop(windows);
            let time = |sample: usize| seconds(offset + sample.min(used) as u64);
            for span in &spans[..settled] {
                let mut segment = self.segment(tokenizer, segments.len(), &transcript, span, offset);
                segment.words = words::timed(tokenizer, special, &transcript, span, &token_ends, time);
                if !segment.text.trim().is_empty() {
                    options.language = transcript.language;
                    emit(Update::Segment(&segment));
                    segments.push(segment);
                }
            }
            draft = spans[settled..].iter().map(|span| span.text.clone()).collect();
            if live {
                emit(Update::Draft(spell(tokenizer, &draft.concat())));
            }
            samples.drain(..used);
            offset += used as u64;
        }
        let named = special.languages.iter().find(|(_, token)| Some(**token) == options.language);
        let language = named.map(|(code, _)| code.clone()).or(special.languages.is_empty().then(|| "en".into()));
        Ok(Transcript { language, duration: seconds(offset), segments })
    }

    fn segment(
        &self,
        tokenizer: &Tokenizer,
        id: usize,
        window: &WindowTranscript,
        span: &TokenSpan,
        offset: u64,
    ) -> Segment {
        let is_text = |token: &u32| *token < self.model.special_tokens.end;
        let text = spell(tokenizer, &window.tokens.iter().copied().filter(is_text).collect::<Vec<_>>());
        let compressed = miniz_oxide::deflate::compress_to_vec_zlib(text.as_bytes(), 6);
        Segment {
            id,
            seek: offset / HOP_LENGTH as u64,
            start: seconds(offset + span.start as u64),
            end: seconds(offset + span.end as u64),
            text: spell(tokenizer, &span.text),
            tokens: window.tokens[span.tokens.clone()].into(),
            temperature: window.temperature,
            avg_logprob: window.avg_logprob,
            compression_ratio: text.len() as f32 / compressed.len() as f32,
            no_speech_prob: window.no_speech_prob,
            words: Vec::new(),
        }
    }
}

fn spell(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    String::from_utf8_lossy(&tokens.iter().flat_map(|&token| tokenizer.bytes(token)).collect::<Vec<_>>()).into()
}
