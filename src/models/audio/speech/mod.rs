//! Text to speech, from a GGUF and its `mmproj`. Each model is three graphs: a voice encoder embeds a recording, a
//! talker makes a frame at each step and feeds it to the next, and a vocoder turns chunks of frames into sound.
//!
//! A family is a folder with a `SpeechFamily`, and a row of `FAMILIES`. These models are read only from GGUF, so their
//! tensors have its names, except in the kit's own blocks.

mod codec;
mod pocket_tts;
mod qwen3_tts;
mod script;
mod talker;
mod voice;

use lanecast_base::{Result, bail, ensure};
use lanecast_io::format::gguf::{Gguf, Metadata};
use lanecast_io::format::{Content, ModelFile};
use lanecast_ir::{DType, Graph, Storage, dims};
use lanecast_media::audio::FeatureExtractor;
use lanecast_nn::{self as nn, Heads, Keys, Scope, Value, Weights, gguf};

pub use script::{Script, ScriptRequest, Utterance};
use talker::{Frame, TalkerBuilder};
pub use talker::{NOISE, ROWS, Row, VOICE, code};
pub use voice::VoiceEncoder;
use voice::VoiceNetwork;

use crate::column_of;

const FAMILIES: &[SpeechFamily] = &[qwen3_tts::QWEN3_TTS, pocket_tts::POCKET_TTS];

pub const RATE: usize = 24000;

/// The talker's output: a frame, and then a number that is positive if the speech ends.
pub const FRAME: &str = "frame";

/// The only input and the only output of the vocoder, and of the voice encoder.
pub const INPUT: &str = "input";
pub const OUTPUT: &str = "output";

/// No talker need hold more positions: it is eleven minutes.
const MAX_CONTEXT: usize = 1 << 13;

const ARCHITECTURES: &[&str] = &column_of!(FAMILIES.architecture);

/// Whether a file is a talker's.
pub fn is_known(metadata: &Metadata) -> Result<bool> {
    Ok(metadata.text("general.architecture")?.is_some_and(|name| ARCHITECTURES.contains(&name)))
}

/// What a talker's frames are made of.
#[derive(Clone, Copy, PartialEq)]
pub enum FrameKind {
    /// The codes of a vector quantizer, which the graph samples into the inputs [`code`].
    Codes,
    /// A continuous vector, which the graph makes from the input [`NOISE`].
    Latent,
}

struct SpeechFamily {
    frame_kind: FrameKind,
    /// What the talker's file calls it.
    architecture: &'static str,
    /// What the `mmproj` calls its voice encoder.
    projector_type: &'static str,
    /// See [`VoiceEncoder::extractor`].
    voice_extractor: Option<FeatureExtractor>,
    read: fn(&SpeechCheckpoint) -> Result<Box<dyn Networks>>,
    /// From the `mmproj`, and its keys under `clip.audio`.
    read_voice: fn(&Scope, &Keys) -> Result<Box<dyn VoiceNetwork>>,
}

/// What a family reads its configuration from.
struct SpeechCheckpoint<'a> {
    /// Of the talker's file.
    weights: Scope<'a>,
    keys: Keys<'a>,
    metadata: &'a Metadata,
    mmproj: Scope<'a>,
    /// Those under `clip.gen.audio`.
    mmproj_keys: Keys<'a>,
}

/// What a family's configuration can do.
trait Networks {
    /// How many codes or latent floats a frame has.
    fn frame_length(&self) -> usize;

    fn script(&self, request: &ScriptRequest) -> Result<Script>;

    /// From the embeddings of a step's positions to the frame that follows the last.
    fn talk(&self, talker: &TalkerBuilder, x: Value) -> Result<Frame>;

    /// From the next `[1, frames, frame_length]` of a stream to `[1, 1, samples]`.
    fn vocode(&self, mmproj: &Scope, frames: Value) -> Result<Value>;
}

pub struct Synthesizer {
    pub frame_kind: FrameKind,
    pub voice: VoiceEncoder,
    pub context: usize,
    pub width: usize,
    /// How many codes or latent floats a frame has.
    pub frame: usize,
    vocabulary: usize,
    weights: Weights,
    mmproj: Weights,
    networks: Box<dyn Networks>,
}

impl Synthesizer {
    pub fn open(file: &ModelFile, mmproj: &ModelFile) -> Result<Self> {
        match (&file.content, &mmproj.content, VoiceEncoder::open(mmproj)?) {
            (Content::Gguf(talker), Content::Gguf(codec), Some(voice))
                if talker.metadata.text("general.architecture")? == Some(voice.family.architecture) =>
            {
                Self::new(talker, codec, voice)
            }
            _ => bail!(InvalidModel, "{} is not the mmproj of {}", mmproj.path, file.path),
        }
    }

    fn new(talker: &Gguf, codec: &Gguf, voice: VoiceEncoder) -> Result<Self> {
        let weights = Weights::new("speech", talker.tensors.clone(), true);
        let mmproj = Weights::new("speech", codec.tensors.clone(), true);
        let checkpoint = SpeechCheckpoint {
            weights: weights.root(),
            keys: Keys::gguf(&talker.metadata, voice.family.architecture),
            metadata: &talker.metadata,
            mmproj: mmproj_root(&mmproj),
            mmproj_keys: Keys::gguf(&codec.metadata, "clip.gen.audio"),
        };
        let [vocabulary, width] = checkpoint.weights.sizes("embed_tokens.weight")?;
        ensure!(voice.width == width, InvalidModel, "the mmproj is {} wide, and the talker {width}", voice.width);
        let networks = (voice.family.read)(&checkpoint)?;
        let frame_kind = voice.family.frame_kind;
        let context = checkpoint.keys.count("max_position_embeddings", 1 << 26)?.min(MAX_CONTEXT);
        let frame = networks.frame_length();
        Ok(Self { frame_kind, voice, context, vocabulary, width, frame, weights, mmproj, networks })
    }

    pub fn script(&self, request: &ScriptRequest) -> Result<Script> {
        let script = self.networks.script(request)?;
        script.check(self.context, self.vocabulary).map(|()| script)
    }

    /// Once the talker and the vocoder are built.
    pub fn check_read(&self) -> Result<()> {
        self.weights.check_used_blocks_read()?;
        self.mmproj.check_used_blocks_read()
    }

    /// From [`ROWS`] and [`VOICE`] to [`FRAME`].
    pub fn talker(&self, cache: Storage) -> Result<Graph> {
        let mmproj = mmproj_root(&self.mmproj);
        let talker =
            TalkerBuilder { weights: self.weights.root(), mmproj, width: self.width, context: self.context, cache };
        talker.build(&*self.networks)
    }

    /// From the next `[1, frames, frame]` to their samples. `Symbol::Past` counts the chunks before them.
    pub fn vocoder(&self, frames: usize) -> Result<Graph> {
        nn::trace(Graph::default(), || {
            let frames = nn::input(INPUT, DType::F32, &dims![1, frames, self.frame])?;
            let samples = self.networks.vocode(&mmproj_root(&self.mmproj), frames)?;
            ensure!(samples.size(1).is(1), InvalidModel, "the vocoder makes more than one channel");
            nn::output(OUTPUT, samples.flatten()?);
            Ok(())
        })
    }
}

fn mmproj_root(weights: &Weights) -> Scope<'_> {
    weights.root().aliased(gguf::CODEC_TENSORS)
}

/// Those of the first of a transformer's layers. The files tell only how many heads of queries there are.
fn heads_of(transformer: &Scope, queries: usize) -> Result<Heads> {
    let [all_queries, _] = transformer.sizes("layers.0.self_attn.q_proj.weight")?;
    let [all_keys, _] = transformer.sizes("layers.0.self_attn.k_proj.weight")?;
    let width = Heads::dividing(all_queries, queries)?.width;
    Heads::new(queries, all_keys / width, width)
}
