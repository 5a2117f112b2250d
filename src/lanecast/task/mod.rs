//! What a host calls: open a model, load it, then generate, embed, run or measure.

mod backbone;
mod bench;
mod classify;
mod draft;
mod embed;
mod engine;
mod finetune;
mod generate;
mod inspect;
mod lora;
mod media;
mod onnx;
mod options;
mod outline;
mod prefixes;
mod repeats;
mod runner;
mod slots;
mod speak;
mod traces;
mod transcribe;
mod vectors;

use std::rc::Rc;

pub use backbone::Backbone;
pub use bench::{Benchmark, Workload};
pub use classify::Classifier;
use draft::OpenDraft;
pub use embed::{EmbedOptions, Embedder};
use engine::Blueprint;
pub use engine::DraftCounts;
pub use finetune::{Checkpoints, Dataset, Example, TrainOptions, Trainer, TrainingStep};
use futures::future::join;
pub use generate::*;
pub use inspect::{Inspection, inspect};
use lanecast_backend::{AdapterInfo, Device, Gpu};
use lanecast_base::{Code, Error, Reporter, Result, ensure, error, parts};
use lanecast_io::format::{self, ModelFile};
use lanecast_io::source::{Cache, Location, Store};
use lanecast_models::{Decoder, Head, Role};
use lanecast_text::Text;
use lora::{Base, Lora};
use media::{MultimodalEncoders, OpenEncoders};
pub use media::{Wanted, encode_audio, encode_image};
pub use onnx::{OnnxModel, OnnxSession, Tensor};
pub use options::*;
pub use outline::{Part, Summary};
pub use prefixes::Prefilled;
use prefixes::Prefixes;
pub use repeats::repeats;
use slots::Slots;
pub use speak::{CHUNK_FRAMES, SPEECH_RATE, SpeakOptions, Speaker, Speech};
pub use transcribe::{Dictation, Subtitles, Timing, TranscribeOptions, Transcriber, Transcript, Update};
pub use vectors::gpu_for_index;

/// Hears how much of a long job is done, and of how much.
pub type Progress<'a> = &'a mut dyn FnMut(usize, usize);

/// A model whose header and tokenizer have been read, but no weights. A prompt can be checked now,
/// before a long download.
pub struct OpenModel {
    pub text: Text,
    pub(crate) role: Role,
    encoders: OpenEncoders,
    /// Of a model that speaks.
    mmproj: Option<ModelFile>,
    draft: Option<OpenDraft>,
    /// Where its adapter is.
    lora: Option<Location>,
    file: ModelFile,
    location: Location,
    reporter: Reporter,
}

pub struct Model {
    pub text: Text,
    pub summary: Summary,
    slots: Slots,
    base: Base,
    prefixes: Prefixes,
    /// How many requests run at once.
    pub parallel: usize,
    drafts: bool,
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
        let file = format::open(&location, lanecast_models::is_known, reporter).await;
        Self::of(forget_if_damaged(&location, file).await?, location, reporter).await
    }

    async fn of(file: ModelFile, location: Location, reporter: &Reporter) -> Result<Self> {
        let read = async {
            let role = Role::of(&file, &location).await?;
            let (text, ()) = join(Text::of(&file, &location), lanecast_models::prefetch(&file, &location, role)).await;
            Ok((text?, role))
        };
        let (text, role) = forget_if_damaged(&location, read.await).await?;
        Ok(Self {
            text,
            role,
            encoders: OpenEncoders::default(),
            mmproj: None,
            draft: None,
            lora: None,
            file,
            location,
            reporter: reporter.clone(),
        })
    }

    /// `store` keeps what is tested and measured of the GPU.
    pub async fn load(mut self, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Model> {
        options.check()?;
        self.expect_decoder()?;
        ensure!(options.pooling.is_none(), InvalidArgument, "pooling is for embedders, and this model generates text");
        ensure!(
            options.memory_limit.is_none() || !matches!(self.draft, Some(OpenDraft::Model(_))),
            InvalidArgument,
            "a memory limit has room for one model, so it cannot go with a draft model"
        );
        self.find_draft(options).await;
        let head = self.draft.as_ref().map_or(options.for_building().head, OpenDraft::head);
        let is_named = self.draft.as_ref().is_some_and(OpenDraft::is_named);
        let input_embeddings = self.encoders.input_embeddings(&self.file);
        let build = |input_embeddings, head| {
            let building = lanecast_models::Options { input_embeddings, head, ..options.for_building() };
            lanecast_models::decoder(&self.file, &self.location, building)
        };
        let built = async {
            let input_embeddings = input_embeddings.as_ref().map_err(Clone::clone)?.as_ref();
            match build(input_embeddings, head).await {
                // A head that nobody has asked for must not keep the model from loading.
                Err(error) if !is_named && !matches!(head, Head::None) => {
                    let decoder = build(input_embeddings, Head::None).await?;
                    self.reporter.warn(format!("the model will draft without its head: {}", error.message));
                    Ok(decoder)
                }
                built => built,
            }
        };
        let decoder = match built.await {
            // The files may be sound, and only the wrong pair. So the decoder alone tells whether it is damaged.
            Err(error) if is_named || !matches!(input_embeddings, Ok(None)) => {
                return forget_if_damaged(&self.location, build(None, Head::None).await).await.and(Err(error));
            }
            built => forget_if_damaged(&self.location, built).await?,
        };
        self.start(decoder, options, store).await
    }

    /// Fails unless it does the same work as a model of that role.
    pub fn expect(&self, role: Role) -> Result<()> {
        let is_alike = self.role.work() == role.work() || role.generates() && self.role.generates();
        if is_alike { Ok(()) } else { Err(self.refusal(role)) }
    }

    /// Fails unless `load` takes it.
    pub fn expect_decoder(&self) -> Result<()> {
        if self.role == Role::PooledDecoder { Ok(()) } else { self.expect(Role::Generator) }
    }

    fn refusal(&self, wanted: Role) -> Error {
        let Self { role, file: ModelFile { path, .. }, .. } = self;
        let [own, wanted, remedy] = [role.work(), wanted.work(), role.remedy()];
        error!(UnsupportedArchitecture, "{path} {own}, and this needs a model that {wanted}; {remedy}")
    }

    /// Gives the error of a model that no request could be made of, before its download.
    pub async fn check_usable(&self, options: &LoadOptions) -> Result<()> {
        match (self.role, self.text.tokenizer()) {
            (Role::Graph, _) => Err(self.refusal(Role::Generator)),
            (Role::Voice, _) | (_, Ok(_)) => Ok(()),
            // A model that reads no text has no tokenizer either, which is then not the cause.
            (Role::Generator, Err(error)) => {
                lanecast_models::decoder(&self.file, &self.location, options.for_building()).await.and(Err(error))
            }
            (_, Err(error)) => Err(error),
        }
    }

    async fn start(self, decoder: Decoder, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Model> {
        let Self { text, encoders, draft, lora, file, mut location, reporter, .. } = self;
        let lora = match lora {
            Some(source) => Some(parts::adapters(async || Lora::open(source, &file, &location, options).await).await?),
            None => None,
        };
        let draft = match draft {
            Some(draft) => parts::drafts(async || draft.build(options, &mut location).await).await?,
            None => None,
        };
        let path = file.path.clone();
        // The vocabulary in a GGUF header is large, and wasm memory can only be reused, never returned.
        drop(file);

        let graph = options.quantized_decoder(&decoder)?;
        let device = options.open_device(&[&graph], store.clone(), &reporter).await?;
        let placement = Placement::of(&device);
        device.tune(&graph, &Cache::new(store.clone(), reporter.clone())).await;
        drop(graph);
        let wanted = options.context.unwrap_or(decoder.context);
        let beside = device.sibling();
        let [vision, audio] = encoders.weight_bytes();
        let [own, for_draft, for_vision, for_audio] =
            match draft.as_ref().map_or(0, |it| it.decoder.graph.weight_bytes()) {
                0 if vision + audio == 0 => [(); 4].map(|()| reporter.clone()),
                of_draft => reporter.parts([decoder.graph.weight_bytes(), of_draft, vision, audio]),
            };
        let (blueprint, summary) = Blueprint::new(decoder, &device, options).await?;
        let mut base = Base { blueprint, device, draft: None, location, path, options: options.clone() };
        let (engine, adapter) = base.engine(lora.as_ref(), &own).await?;
        if let Some(draft) = draft {
            engine.draft_with(base.draft.insert(draft.load(beside.sibling(), options, &for_draft).await?).clone());
        }
        let multimodal = encoders.load(&beside, options, [&for_vision, &for_audio]).await?;
        for location in [&base.location].into_iter().chain(lora.as_ref().map(|lora| &lora.files.location)) {
            location.keep().await?;
        }
        if engine.context() < wanted {
            reporter.warn(format!(
                "the context is {} tokens, not {wanted}: the model, the device or the memory limit allows no more",
                engine.context()
            ));
        }
        let identity = base.location.identity(&base.path).await?;
        let mut prefixes = Prefixes::new(identity, options, placement.gpu.is_some(), store, reporter);
        prefixes.adapter = adapter;
        Ok(Model {
            text,
            summary,
            prefixes,
            base,
            parallel: options.parallel(),
            drafts: options.draft != Draft::Off,
            multimodal,
            longest_image: engine.longest_image(),
            context: engine.context(),
            logits_width: engine.logits_width,
            vocabulary: engine.vocabulary,
            slots: Slots::new(engine, options.parallel())?,
            placement,
        })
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
