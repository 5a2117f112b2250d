//! Speech from a model that generates the frames of a codec. The talker runs ahead on the device, and its frames go to
//! the vocoder a chunk at a time.

use std::rc::Rc;

use lanecast_base::Reporter;
use lanecast_base::{Result, ensure, error};
use lanecast_io::source::Store;
use lanecast_ir::{Bindings, Graph, Sampling};
use lanecast_models::Role;
use lanecast_models::audio::speech::{Script, ScriptRequest, Synthesizer};
use lanecast_text::{GenerationConfig, Text};
use tokio::sync::Mutex;

use super::talker::{Spoken, Talker};
use super::vocoder::Vocoder;
use super::{SpeakOptions, voice};
use crate::task::runner::Runner;
use crate::task::{GenerateOptions, LoadOptions, OpenModel, Placement};

/// The most positions of a prompt in one step.
const PROMPT_CHUNK: usize = 128;

/// A stream may have this many chunks.
pub const ENDLESS: usize = 1 << 16;

pub struct CodecSpeaker {
    pub text: Text,
    model: Synthesizer,
    chunk_frames: usize,
    reporter: Reporter,
    /// Overlapping calls take turns.
    runners: Mutex<Runners>,
    pub placement: Placement,
}

struct Runners {
    voice: Runner,
    talker: Runner,
    vocoder: Runner,
}

/// A text and options that have passed every check.
pub struct CodecSpeech {
    script: Script,
    voice: Vec<f32>,
    sampling: Sampling,
    max_frames: usize,
}

impl OpenModel {
    pub(super) async fn load_codec(
        self,
        options: &LoadOptions,
        chunk_frames: usize,
        store: Rc<dyn Store>,
    ) -> Result<CodecSpeaker> {
        self.expect(Role::Speaker)?;
        self.text.tokenizer()?;
        let Self { text, file, mmproj, location, reporter, .. } = self;
        let mmproj = mmproj.ok_or_else(|| error!(NotFound, "{} needs its mmproj, and none was found", file.path))?;
        let mut model = Synthesizer::open(&file, &mmproj)?;
        drop(file);
        model.context = model.context.min(options.context.unwrap_or(usize::MAX));
        let graphs =
            [voice::graph(&model.voice)?, model.talker(options.for_building().cache)?, model.vocoder(chunk_frames)?];
        model.check_read()?;
        let device = &mut options.open_device(&graphs.each_ref(), store, &reporter).await?;
        let [for_voice, for_talker, for_vocoder] = reporter.parts(graphs.each_ref().map(Graph::weight_bytes));
        let [voice, talker, vocoder] = graphs;
        let bounds = Bindings::step(PROMPT_CHUNK.min(model.context), model.context);
        let runners = Runners {
            voice: Runner::load(voice, voice::bounds(&model.voice), device, options, &for_voice).await?,
            talker: Runner::load(talker, bounds, device, options, &for_talker).await?,
            vocoder: Runner::load(vocoder, Bindings::step(1, ENDLESS), device, options, &for_vocoder).await?,
        };
        model.context = runners.talker.bounds().past;
        location.keep().await?;
        Ok(CodecSpeaker {
            placement: Placement::of(device),
            text,
            model,
            chunk_frames,
            reporter,
            runners: runners.into(),
        })
    }
}

impl CodecSpeaker {
    pub fn context(&self) -> usize {
        self.model.context
    }

    pub async fn prepare(&self, text: &str, options: SpeakOptions) -> Result<CodecSpeech> {
        let SpeakOptions { recording, speaker, phonemes, language, speed, temperature, seed, max_frames } = options;
        ensure!(speaker.is_none(), InvalidArgument, "voice: must be a recording, as a data URL in base64, or default");
        ensure!(phonemes.is_none(), InvalidArgument, "phonemes: only a Piper voice takes them");
        ensure!(speed.is_none_or(|it| it == 1.0), InvalidArgument, "speed: only 1 is supported");
        ensure!(!text.trim().is_empty(), InvalidArgument, "there is no text to speak");
        ensure!(max_frames != Some(0), InvalidArgument, "the most frames must be at least 1");
        let voice = match recording {
            Some(file) => voice::samples(&file).await?,
            None => Vec::new(),
        };
        let voice_rows = voice::rows(&self.model.voice, &voice);
        let tokenizer = self.text.tokenizer()?;
        let script =
            self.model.script(&ScriptRequest { tokenizer, text, language: language.as_deref(), voice_rows })?;
        if let Some(warning) = script.warning {
            self.reporter.warn(warning.into());
        }
        let own = &self.text.defaults;
        let defaults = GenerationConfig::sampling(
            own.temperature.or(Some(script.temperature)),
            own.top_k.or(Some(50.0)),
            own.top_p.or(Some(1.0)),
            own.min_p,
        );
        let sampling = GenerateOptions { temperature, seed, ..GenerateOptions::default() }.sampling(&defaults)?;
        Ok(CodecSpeech { script, voice, sampling, max_frames: max_frames.unwrap_or(usize::MAX) })
    }

    pub async fn speak(&self, speech: CodecSpeech, emit: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let CodecSpeech { script, voice, sampling, mut max_frames } = speech;
        let runners = &mut *self.runners.lock().await;
        let voice = voice::embed(&mut runners.voice, &self.model.voice, &voice).await?;
        let vocoder = Vocoder {
            runner: &mut runners.vocoder,
            emit,
            frame_width: self.model.frame,
            chunk_frames: self.chunk_frames,
            chunk: Vec::new(),
        };
        let mut talker = Talker::new(&self.model, &script, sampling, vocoder);
        talker.open(&mut runners.talker, &voice).await?;
        for utterance in &script.utterances {
            let Spoken { frames, has_ended } = talker.speak(&mut runners.talker, utterance, max_frames).await?;
            max_frames -= frames;
            if max_frames == 0 {
                break;
            }
            if !has_ended {
                self.reporter.warn(format!("the speech had not ended after {frames} frames, and was cut"));
            }
        }
        Ok(())
    }
}
