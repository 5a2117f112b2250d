//! What a host calls: open a model, load it, then generate, embed, run or measure.

mod bench;
mod embed;
mod engine;
mod generate;
mod inspect;
mod media;
mod onnx;
mod options;
mod outline;
mod repeats;
mod runner;
mod slots;
mod speak;
mod traces;
mod transcribe;

use std::rc::Rc;

pub use bench::{Benchmark, Workload};
pub use embed::Embedder;
use engine::Engine;
use futures::future::join;
pub use generate::*;
pub use inspect::{Inspection, inspect};
use lanecast_backend::{AdapterInfo, Device, Gpu};
use lanecast_base::{Code, Reporter, Result, ensure};
use lanecast_io::format::{self, ModelFile};
use lanecast_io::source::{Cache, Location, Store};
use lanecast_models::{Decoder, Role};
use lanecast_text::Text;
use media::{MultimodalEncoders, OpenEncoders};
pub use media::{Wanted, encode_audio, encode_image};
pub use onnx::{OnnxModel, OnnxSession, Tensor};
pub use options::*;
pub use outline::{Part, Summary};
pub use repeats::repeats;
use slots::Slots;
pub use speak::{CHUNK_FRAMES, SPEECH_RATE, SpeakOptions, Speaker, Speech};
pub use transcribe::{Dictation, Subtitles, Timing, TranscribeOptions, Transcriber, Transcript, Update};

/// A model whose header and tokenizer have been read, but no weights. A prompt can be checked now,
/// before a long download.
pub struct OpenModel {
    pub text: Text,
    pub(crate) role: Role,
    encoders: OpenEncoders,
    /// Of a model that speaks.
    mmproj: Option<ModelFile>,
    file: ModelFile,
    location: Location,
    reporter: Reporter,
}

pub struct Model {
    pub text: Text,
    pub summary: Summary,
    slots: Slots,
    multimodal: MultimodalEncoders,
    /// The most tokens of an image that can see each other.
    longest_image: usize,
    context: usize,
    logits_width: usize,
    vocabulary: usize,
    pub placement: Placement,
}

/// What a loaded model runs on. It is a model's last field, so that the device outlives its buffers.
#[derive(Clone)]
pub struct Placement {
    pub adapter: AdapterInfo,
    pub gpu: Option<Rc<Gpu>>,
}

impl Placement {
    fn of(device: &Device) -> Self {
        Self { adapter: device.info(), gpu: device.gpu().cloned() }
    }
}

impl OpenModel {
    pub async fn open(location: Location, reporter: &Reporter) -> Result<Self> {
        let read = async {
            let file = format::open(&location, lanecast_models::is_known, reporter).await?;
            let role = Role::of(&file, &location).await?;
            let (text, ()) = join(Text::of(&file, &location), lanecast_models::prefetch(&file, role)).await;
            Ok((text?, role, file))
        };
        let (text, role, file) = forget_if_damaged(&location, read.await).await?;
        Ok(Self {
            text,
            role,
            encoders: OpenEncoders::default(),
            mmproj: None,
            file,
            location,
            reporter: reporter.clone(),
        })
    }

    /// `store` keeps what is tested and measured of the GPU.
    pub async fn load(self, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Model> {
        options.check()?;
        if self.role != Role::PooledDecoder {
            self.expect(Role::Generator)?;
        }
        ensure!(options.pooling.is_none(), InvalidArgument, "pooling is for embedders, and this model generates text");
        let input_embeddings = self.encoders.input_embeddings(&self.file);
        let building = options.for_building();
        let build = |input_embeddings| {
            lanecast_models::decoder(
                &self.file,
                &self.location,
                lanecast_models::Options { input_embeddings, ..building },
            )
        };
        let built = async { build(input_embeddings.as_ref().map_err(Clone::clone)?.as_ref()).await };
        let decoder = match built.await {
            // The files may be sound, and only the wrong pair. So the decoder alone tells whether it is damaged.
            Err(error) if !matches!(input_embeddings, Ok(None)) => {
                return forget_if_damaged(&self.location, build(None).await).await.and(Err(error));
            }
            built => forget_if_damaged(&self.location, built).await?,
        };
        self.start(decoder, options, store).await
    }

    pub fn expect(&self, role: Role) -> Result<()> {
        let path = &self.file.path;
        let own = self.role.work();
        let wanted = role.work();
        ensure!(self.role == role, UnsupportedArchitecture, "{path} {own}; this needs a model that {wanted}");
        Ok(())
    }

    async fn start(self, decoder: Decoder, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Model> {
        let Self { text, encoders, file, location, reporter, .. } = self;
        // The vocabulary in a GGUF header is large, and wasm memory can only be reused, never returned.
        drop(file);

        let graph = options.quantized_decoder(&decoder)?;
        let device = options.open_device(&[&graph], store.clone(), &reporter).await?;
        let placement = Placement::of(&device);
        device.tune(&graph, &Cache::new(store, reporter.clone())).await;
        drop(graph);
        let wanted = options.context.unwrap_or(decoder.context);
        let beside = device.sibling();
        let [own, for_vision, for_audio] = match encoders.weight_bytes() {
            [0, 0] => [(); 3].map(|()| reporter.clone()),
            [vision, audio] => reporter.parts([decoder.graph.weight_bytes(), vision, audio]),
        };
        let (engine, summary) = Engine::load(decoder, device, options, &own).await?;
        let multimodal = encoders.load(&beside, options, [&for_vision, &for_audio]).await?;
        location.keep().await?;
        if engine.context() < wanted {
            reporter.warn(format!(
                "the context is {} tokens, not {wanted}: the model, the device or the memory limit allows no more",
                engine.context()
            ));
        }
        let context = engine.context();
        let logits_width = engine.logits_width;
        let vocabulary = engine.vocabulary;
        let longest_image = engine.longest_image();
        let slots = Slots::new(engine);
        Ok(Model { text, placement, summary, slots, multimodal, longest_image, context, logits_width, vocabulary })
    }
}

/// A model's text side alone. A `tokenizer.json` needs no weights beside it.
pub async fn open_text(location: Location, reporter: &Reporter) -> Result<Text> {
    let path = location.selector.clone().unwrap_or_default();
    if path.ends_with("tokenizer.json") {
        return Text::beside(&path, &location).await;
    }
    match format::open(&location, lanecast_models::is_known, reporter).await {
        Ok(file) => Text::of(&file, &location).await,
        Err(error) if error.code == Code::NotFound && (path.is_empty() || path.ends_with('/')) => {
            Text::beside(&path, &location).await
        }
        Err(error) => forget_if_damaged(&location, Err(error)).await,
    }
}

impl Model {
    /// The most tokens that a prompt and its reply can have together.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn logits_width(&self) -> usize {
        self.logits_width
    }
}

fn warn_if_software(device: &Device, reporter: &Reporter) {
    if let AdapterInfo { adapter, software: true, .. } = device.info() {
        reporter.warn(format!("{adapter} is a software adapter: it is very slow"));
    }
}

/// A damaged file must not stay in the cache, where it would outlive its repair on the server.
async fn forget_if_damaged<T>(location: &Location, outcome: Result<T>) -> Result<T> {
    if outcome.as_ref().is_err_and(format::is_damage) {
        location.forget().await;
    }
    outcome
}
