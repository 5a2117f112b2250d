//! The multimodal encoders, which turn images and audio into a decoder's input embeddings.
//!
//! All else knows an encoder only as a [`MediaEncoder`], and [`Modality::open`] alone makes one.

mod audio_encoder;
mod embedding_cache;
mod mmproj;
mod prompt;
mod run;
mod vision_encoder;

use std::rc::Rc;

use async_trait::async_trait;
pub use audio_encoder::encode_audio;
use embedding_cache::EmbeddingCache;
use lanecast_backend::{Device, Place};
use lanecast_base::{Error, Reporter, Result, bail, ensure};
use lanecast_io::format::ModelFile;
use lanecast_io::source::Location;
use lanecast_media::image::Size;
use lanecast_models::InputEmbeddings;
use lanecast_text::{Attachment, CacheScope, Embeddings, Files, MediaTokens, Passage, Text};
use tokio::sync::Mutex;
pub use vision_encoder::encode_image;

use super::LoadOptions;
use super::traces::{Loader, SizedTraces};

/// For each encoder.
const KEPT_TRACES: usize = 2;

/// Which encoders to load.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub images: bool,
    pub audio: bool,
}

impl Wanted {
    pub const ALL: Self = Self { images: true, audio: true };
}

#[derive(Clone, Copy)]
enum Modality {
    Image,
    Audio,
}

impl Modality {
    const ALL: [Self; 2] = [Self::Image, Self::Audio];

    /// `None` if the file has no such encoder. `upscales` is [`LoadOptions::image_upscale`].
    async fn open(
        self,
        file: &ModelFile,
        location: &Location,
        upscales: Option<bool>,
    ) -> Result<Option<Box<dyn MediaEncoder>>> {
        match self {
            Self::Image => vision_encoder::open(file, location, upscales).await,
            Self::Audio => audio_encoder::open(file, location).await,
        }
    }

    /// The one of two things that is for this modality.
    fn choose<T>(self, image: T, audio: T) -> T {
        match self {
            Self::Image => image,
            Self::Audio => audio,
        }
    }

    fn files(self, files: &Files) -> &[Vec<u8>] {
        self.choose(&files.images, &files.audio)
    }
}

/// A vision or an audio encoder, without its weights. A file's *size* is an image's in pixels, or `[1, tokens]`.
#[async_trait(?Send)]
pub trait MediaEncoder {
    /// What a chat template writes for a file.
    fn template_tokens(&self) -> MediaTokens;

    /// Gives its model a chat template, if that needs one.
    fn complete(&self, _text: &mut Text) {}

    /// The token that its original processor gives the rows of a file.
    fn row_token(&self) -> &'static str;

    /// Those that the vocabulary must have.
    fn special_tokens(&self) -> Vec<String>;

    /// What the `decoder` needs to take its tokens.
    fn input_embeddings(&self, decoder: &ModelFile) -> Result<InputEmbeddings>;

    fn weight_bytes(&self) -> Result<u64>;

    /// What takes the placeholder's place, for a file of `size` that has `index` before it, of `count` of its kind.
    fn passages(&self, size: Size, index: usize, count: usize) -> Vec<Passage>;

    /// Decodes a file for its size.
    async fn measure(&self, file: &[u8]) -> Result<Size>;

    /// Brings in the weights, which the first file would otherwise.
    async fn prepare(&self, traces: &mut SizedTraces) -> Result<()>;

    /// A file's size and embeddings, unless it has more tokens than there is `room` for.
    async fn encode(&self, traces: &Mutex<SizedTraces>, file: &[u8], room: usize) -> Result<(Size, Embeddings)>;
}

/// For each modality an encoder, or the reason why there is none.
pub struct MultimodalEncoders<Encoder = LoadedEncoder>([Result<Encoder>; 2]);

/// Those of a model whose weights have not been read.
pub type OpenEncoders = MultimodalEncoders<Box<dyn MediaEncoder>>;

pub struct LoadedEncoder {
    encoder: Box<dyn MediaEncoder>,
    /// Overlapping calls take turns, a batch of tiles or a piece at a time.
    traces: Mutex<SizedTraces>,
    cache: EmbeddingCache,
}

impl<Encoder> Default for MultimodalEncoders<Encoder> {
    fn default() -> Self {
        Self(Modality::ALL.map(|modality| {
            let [what, encoder] = modality.choose(["images", "vision"], ["audio"; 2]);
            bail!(InvalidArgument, "the model takes no {what}: it has no {encoder} encoder, or was loaded without it")
        }))
    }
}

impl<Encoder> MultimodalEncoders<Encoder> {
    fn get(&self, modality: Modality) -> Result<&Encoder> {
        self.0[modality as usize].as_ref().map_err(Error::clone)
    }
}

impl OpenEncoders {
    /// What the decoder in `file` needs to take their tokens.
    pub fn input_embeddings(&self, file: &ModelFile) -> Result<Option<InputEmbeddings>> {
        let all = self.0.iter().flatten().map(|encoder| encoder.input_embeddings(file));
        let all = all.collect::<Result<Vec<_>>>()?;
        ensure!(
            all.iter().all(|own| own.width == all[0].width),
            InvalidModel,
            "the two encoders' tokens differ in width"
        );
        Ok(all.into_iter().next())
    }

    /// Of the vision and the audio encoder.
    pub fn weight_bytes(&self) -> [u64; 2] {
        self.0.each_ref().map(|encoder| encoder.as_ref().map_or(0, |encoder| encoder.weight_bytes().unwrap_or(0)))
    }

    pub async fn load(
        self,
        device: &Device,
        options: &LoadOptions,
        reporters: [&Reporter; 2],
    ) -> Result<MultimodalEncoders> {
        let mut loaded = MultimodalEncoders::default();
        for ((slot, encoder), reporter) in loaded.0.iter_mut().zip(self.0).zip(reporters) {
            *slot =
                encoder.map(|encoder| LoadedEncoder::new(encoder, device.sibling(), Place::Device, options, reporter));
            if let Ok(own) = slot {
                own.encoder.prepare(own.traces.get_mut()).await?;
            }
        }
        Ok(loaded)
    }
}

impl LoadedEncoder {
    fn new(
        encoder: Box<dyn MediaEncoder>,
        device: Device,
        place: Place,
        options: &LoadOptions,
        reporter: &Reporter,
    ) -> Self {
        let mut loader = Loader::new(device, options.clone(), reporter.clone());
        loader.place = place;
        loader.may_round = options.kv_cache.storage().is_coarse();
        let traces = SizedTraces::new(loader, KEPT_TRACES);
        Self { encoder, traces: traces.into(), cache: EmbeddingCache::default() }
    }

    /// `room` is the most tokens that it may have.
    async fn encode(&self, file: &[u8], room: usize, scope: CacheScope) -> Result<Rc<Attachment>> {
        let encode = self.encoder.encode(&self.traces, file, room);
        let attachment = self.cache.get(file, scope, encode).await?;
        check_room(attachment.embeddings.tokens(), room).map(|()| attachment)
    }
}

fn check_room(tokens: usize, room: usize) -> Result<()> {
    ensure!(tokens <= room, ContextOverflow, "it has {tokens} tokens, and the context has room for {room}");
    Ok(())
}
