//! Runs Whisper on one window of sound.

use std::ops::{ControlFlow, Range};

use lanecast_backend::{Device, Place, TensorMap};
use lanecast_base::Reporter;
use lanecast_base::{Result, ensure};
use lanecast_ir::names::{LOGITS, NEXT_TOKEN, SAMPLING, TOKENS};
use lanecast_ir::{Bindings, Graph, NO_TOKEN, Sampling};
use lanecast_kernels::VECTOR_TOKENS;
use lanecast_media::audio::{FeatureExtractor, HOP_LENGTH};
use lanecast_models::audio::whisper::{BANS, FEATURES, LOGPROB, TIMED, Whisper};

use super::silence::Loudness;
use super::{TICK, words};
use crate::task::LoadOptions;
use crate::task::runner::{Generator, PromptChunk, Runner, sized};

/// A text that never ends goes round in circles, and is sampled again with these.
const RETRY_TEMPERATURES: [f32; 2] = [0.4, 0.8];

pub struct WindowTranscriber {
    encoder: Runner,
    decoder: Runner,
    /// Made when words are first timed.
    aligner: Option<Runner>,
    device: Device,
    options: LoadOptions,
}

pub struct WindowOptions {
    /// The tokens before the start of the transcript.
    pub previous_text: Vec<u32>,
    pub language: Option<u32>,
    pub task: u32,
    pub temperature: f32,
    pub has_timestamps: bool,
}

/// For silence, it has no tokens.
#[derive(Default)]
pub struct WindowTranscript {
    pub language: Option<u32>,
    /// Without the end token.
    pub tokens: Vec<u32>,
    pub has_ended: bool,
    pub temperature: f32,
    pub avg_logprob: f32,
    pub no_speech_prob: f32,
    prompt: Vec<u32>,
    /// The encoder's outputs, on the device: the keys and values of the decoder's cross-attention.
    encoded: TensorMap,
}

/// Whisper's part in the generation loop. Its rules are ops, so a step needs no inputs.
#[derive(Default)]
struct Attempt {
    end_token: u32,
    tokens: Vec<u32>,
    total_logprob: f32,
}

impl Generator for Attempt {
    async fn accept(&mut self, _: &mut Runner, outputs: &TensorMap) -> Result<ControlFlow<()>> {
        let token: i32 = outputs.values(NEXT_TOKEN)?[0];
        ensure!(token != NO_TOKEN, NonFiniteLogits, "Whisper's logits are not finite; its weights are damaged");
        self.total_logprob += outputs.values::<f32>(LOGPROB)?[0];
        if token.cast_unsigned() == self.end_token {
            return Ok(ControlFlow::Break(()));
        }
        self.tokens.push(token.cast_unsigned());
        Ok(ControlFlow::Continue(()))
    }
}

impl WindowTranscriber {
    pub async fn load(
        model: &Whisper,
        graphs: [Graph; 2],
        mut device: Device,
        options: &LoadOptions,
        reporter: &Reporter,
    ) -> Result<Self> {
        let [for_encoder, for_decoder] = reporter.parts(graphs.each_ref().map(Graph::weight_bytes));
        let [encoder, decoder] = graphs;
        let bounds = Bindings::step(VECTOR_TOKENS, model.context);
        let encoder = Runner::load(encoder, Bindings::default(), &mut device, options, &for_encoder).await?;
        let decoder = Runner::load(decoder, bounds, &mut device, options, &for_decoder).await?;
        ensure!(
            decoder.bounds() == bounds,
            OutOfMemory,
            "the device or the memory limit has no room for Whisper's cache"
        );
        Ok(Self { encoder, decoder, aligner: None, device, options: options.clone() })
    }

    pub async fn transcribe(
        &mut self,
        model: &Whisper,
        samples: &[f32],
        options: &WindowOptions,
    ) -> Result<WindowTranscript> {
        let loudness = Loudness::of(samples);
        if loudness.is_silent() {
            return Ok(WindowTranscript::default());
        }
        let features = FeatureExtractor::Whisper.extract(samples, model.frames * HOP_LENGTH, model.mels);
        let features = TensorMap::new().with(FEATURES, &features);
        let encoded = self.encoder.run(Bindings::default(), &features, Place::Device).await?;

        // The logits after the start token tell the language, and whether anything is said.
        let special = &model.special_tokens;
        let mut prompt = [&options.previous_text[..], &[special.start]].concat();
        let inputs = encoded.clone().with(BANS, &special.bans()).with(TIMED, &[i32::from(options.has_timestamps)]);
        self.decoder.past.set(0);
        self.prefill(&prompt, inputs, 0.0, &[LOGITS]).await?;
        let logits: Vec<f32> = self.decoder.receive().await?.values(LOGITS)?;
        let logit = |token: &u32| logits[*token as usize];
        let no_speech = logit(&special.no_speech());
        let no_speech_prob = logits.iter().map(|other| (other - no_speech).exp()).sum::<f32>().recip();
        let likeliest = || special.languages.values().copied().max_by(|a, b| logit(a).total_cmp(&logit(b)));
        let language = options.language.or_else(likeliest);

        let cached = prompt.len();
        prompt.extend(language.into_iter().flat_map(|language| [language, options.task]));
        prompt.extend((!options.has_timestamps).then_some(special.no_timestamps));
        let mut transcript = WindowTranscript { language, no_speech_prob, prompt, encoded, ..Default::default() };
        let retries = RETRY_TEMPERATURES.into_iter().filter(|&higher| higher > options.temperature);
        for temperature in [options.temperature].into_iter().chain(retries) {
            self.decode(model, &mut transcript, cached, temperature).await?;
            if loudness.has_no_speech(no_speech_prob, transcript.avg_logprob) {
                transcript.tokens.clear();
                break;
            }
            if transcript.has_ended {
                break;
            }
        }
        Ok(transcript)
    }

    /// Submits what the decoder lacks of `prompt`. `inputs` go with the first step, and stay for the others.
    async fn prefill(&mut self, prompt: &[u32], inputs: TensorMap, temperature: f32, outputs: &[&str]) -> Result<()> {
        let sampling = Sampling { temperature, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };
        let mut inputs = inputs.with(SAMPLING, &sampling.encode());
        let chunk = |_: &mut Runner, positions: Range<usize>| {
            Ok(PromptChunk::whole(positions.clone(), std::mem::take(&mut inputs).with(TOKENS, &prompt[positions])))
        };
        self.decoder.prefill(prompt.len(), outputs, chunk).await
    }

    /// The cache has the first `cached` tokens of the prompt.
    async fn decode(
        &mut self,
        model: &Whisper,
        transcript: &mut WindowTranscript,
        cached: usize,
        temperature: f32,
    ) -> Result<()> {
        let outputs = &[NEXT_TOKEN, LOGPROB];
        self.decoder.past.set(cached.min(transcript.prompt.len() - 1));
        self.prefill(&transcript.prompt, TensorMap::new(), temperature, outputs).await?;
        let mut attempt = Attempt { end_token: model.special_tokens.end, ..Attempt::default() };
        transcript.has_ended = self.decoder.decode(model.context - 1, outputs, &mut attempt).await?.is_break();
        transcript.temperature = temperature;
        transcript.avg_logprob = attempt.total_logprob / (attempt.tokens.len() + 1) as f32;
        transcript.tokens = attempt.tokens;
        Ok(())
    }

    /// The sample at which each token ends, in a window of `length`.
    pub async fn align(&mut self, model: &Whisper, transcript: &WindowTranscript, length: usize) -> Result<Vec<usize>> {
        let aligner = match &mut self.aligner {
            Some(aligner) => aligner,
            none => {
                let quiet = Reporter::new(|_| {});
                let bounds = sized(model.context / 4);
                none.insert(Runner::load(model.aligner()?, bounds, &mut self.device, &self.options, &quiet).await?)
            }
        };
        let tokens = [&transcript.prompt[..], &transcript.tokens].concat();
        let inputs = transcript.encoded.clone().with(TOKENS, &tokens);
        let heads = aligner.run(sized(tokens.len()), &inputs, Place::Host).await?;
        // A head's weights are for the prompt too, and for the padding of the window.
        let ticks = (length.div_ceil(HOP_LENGTH) / 2).max(1);
        let heads = heads.iter().map(|(_, head)| {
            let weights: Vec<f32> = head.values();
            let rows = weights.chunks(model.frames / 2).skip(transcript.prompt.len());
            rows.flat_map(|row| &row[..ticks]).copied().collect()
        });
        Ok(words::align(heads, transcript.tokens.len()).into_iter().map(|tick| tick * TICK).collect())
    }
}
