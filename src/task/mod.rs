//! What a host calls: open a model, load it, then generate, embed, run or measure.

mod bench;
mod embed;
mod engine;
mod generate;
mod inspect;
mod lanes;
mod onnx;
mod options;
mod outline;
mod pace;
mod repeats;
mod switches;
mod vision;

use std::rc::Rc;

use crate::backend::{AdapterInfo, Device, Gpu};
use crate::error::{Code, Result, ensure};
use crate::format::{self, ModelFile};
use crate::models::encoder::Role;
use crate::models::vision::Encoder;
use crate::models::{self, Decoder};
use crate::report::Reporter;
use crate::source::{Cache, Location, Store};
use crate::text::Text;
pub use bench::{Benchmark, Workload};
pub use embed::Embedder;
use engine::Engine;
pub use generate::*;
pub use inspect::{Inspection, inspect};
use lanes::Lanes;
pub use onnx::{OnnxModel, OnnxSession, Tensor};
pub use options::*;
pub use outline::{Part, Summary};
pub use repeats::repeats;
use vision::Eyes;
pub use vision::encode;

/// A model whose header and tokenizer have been read, but no weights. A prompt can be checked now,
/// before a long download.
pub struct OpenModel {
    pub text: Text,
    role: Role,
    /// Or why there is none.
    vision: Result<Encoder>,
    file: ModelFile,
    location: Location,
    reporter: Reporter,
}

pub struct Model {
    pub text: Text,
    pub adapter: AdapterInfo,
    pub summary: Summary,
    lanes: Lanes,
    eyes: Result<Eyes>,
    context: usize,
    logits_width: usize,
    vocabulary: usize,
    gpu: Option<Rc<Gpu>>,
}

impl OpenModel {
    pub async fn open(location: Location, reporter: &Reporter) -> Result<Self> {
        let read = async {
            let file = format::open(&location, models::is_known, reporter).await?;
            Ok((Text::of(&file, &location).await?, Role::of(&file, &location).await?, file))
        };
        let (text, role, file) = forget_if_damaged(&location, read.await).await?;
        Ok(Self { text, role, vision: Err(vision::blind()), file, location, reporter: reporter.clone() })
    }

    /// `store` keeps what is measured of the GPU.
    pub async fn load(self, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Model> {
        options.check()?;
        ensure!(
            self.role != Role::Encoder,
            UnsupportedArchitecture,
            "{} is an encoder: it embeds text, and generates none",
            self.file.path
        );
        let insets = self.vision.as_ref().ok().map(|encoder| encoder.insets(&self.file)).transpose()?;
        let building = models::Options { insets: insets.as_ref(), ..options.for_building() };
        let decoder = match models::decoder(&self.file, &self.location, building).await {
            // The files may be sound, and only the wrong pair.
            Err(error) if insets.is_some() => return Err(error),
            built => forget_if_damaged(&self.location, built).await?,
        };
        self.start(decoder, options, store).await
    }

    async fn start(self, decoder: Decoder, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Model> {
        let Self { text, vision, file, reporter, .. } = self;
        // The vocabulary in a GGUF header is large, and wasm memory can only be reused, never returned.
        drop(file);

        let device = options.device(&reporter).await?;
        let (adapter, gpu) = (device.info(), device.gpu().cloned());
        warn_if_software(&device, &reporter);
        device.tune(&Cache::new(store, reporter.clone())).await;
        let wanted = options.context.unwrap_or(decoder.context);
        let for_eyes = device.sibling();
        let (engine, summary) = Engine::load(decoder, device, options, &reporter).await?;
        let eyes = match vision {
            Ok(encoder) => Ok(Eyes::new(encoder, for_eyes, options, &reporter).load().await?),
            Err(cause) => Err(cause),
        };
        if engine.context() < wanted {
            reporter.warn(format!(
                "the context is {} tokens, not {wanted}: the model, the device or the memory limit allows no more",
                engine.context()
            ));
        }
        let (context, logits_width, vocabulary) = (engine.context(), engine.logits_width, engine.vocabulary);
        Ok(Model { text, adapter, summary, lanes: Lanes::new(engine), eyes, context, logits_width, vocabulary, gpu })
    }
}

impl Text {
    /// A model's text side alone. A `tokenizer.json` needs no weights beside it.
    pub async fn open(location: Location, reporter: &Reporter) -> Result<Self> {
        let path = location.selector.clone().unwrap_or_default();
        if path.ends_with("tokenizer.json") {
            return Self::beside(&path, &location).await;
        }
        match format::open(&location, models::is_known, reporter).await {
            Ok(file) => Self::of(&file, &location).await,
            Err(error) if error.code == Code::NotFound && path.is_empty() => Self::beside("", &location).await,
            Err(error) => forget_if_damaged(&location, Err(error)).await,
        }
    }
}

impl Model {
    /// The most tokens that a prompt and its reply can have together.
    pub fn context(&self) -> usize {
        self.context
    }

    #[cfg(all(target_arch = "wasm32", feature = "web-text"))]
    pub(crate) fn gpu(&self) -> Option<Rc<Gpu>> {
        self.gpu.clone()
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
    let damaged = [Code::EmptyFile, Code::TruncatedFile, Code::UnknownFormat, Code::InvalidModel];
    if outcome.as_ref().is_err_and(|error| damaged.contains(&error.code)) {
        location.forget().await;
    }
    outcome
}
