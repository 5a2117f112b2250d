//! Opens what drafts for a model from files of its own: a smaller model, or Gemma 4's drafter.

use std::ops::ControlFlow;
use std::rc::Rc;

use async_trait::async_trait;
use lanecast_backend::Device;
use lanecast_base::{Reporter, Result, ensure, parts};
use lanecast_io::format::{self, ModelFile};
use lanecast_io::source::Location;
use lanecast_models::{Decoder, Head, Role};
use lanecast_text::{Prompt, Text};
use serde_json::Value;
use tokio::sync::Mutex;

use super::engine::{DraftModel, Engine, Reply, ReplySettings};
use super::{Draft, LoadOptions, OpenModel, forget_if_damaged};

pub enum OpenDraft {
    /// With its `config.json`, and where it is unless that is beside the model.
    Assistant(Box<ModelFile>, Value, Option<Box<Location>>),
    Model(Box<OpenModel>),
}

/// A draft model whose weights have yet to be loaded.
pub struct BuiltDraft {
    pub decoder: Decoder,
    location: Location,
}

struct LoadedDraft(Mutex<Engine>);

impl OpenModel {
    /// Makes the model at `location` propose tokens for this one.
    pub async fn with_draft(self, location: Location) -> Result<Self> {
        parts::drafts(async || self.open_draft(location).await).await
    }

    async fn open_draft(mut self, location: Location) -> Result<Self> {
        self.expect(Role::Generator)?;
        let is_known =
            |config: &Value| lanecast_models::is_known(config) || lanecast_models::is_assistant_config(config);
        let file = forget_if_damaged(&location, format::open(&location, is_known, &self.reporter).await).await?;
        let config = file.config(&location).await?;
        if lanecast_models::is_assistant(&file, &config) {
            self.draft = Some(OpenDraft::Assistant(file.into(), config, Some(location.into())));
            return Ok(self);
        }
        let other = Self::of(file, location, &self.reporter).await?;
        other.expect(Role::Generator)?;
        let name = other.location.name();
        let fits = have_same_tokens(&self.text, &other.text);
        ensure!(fits, InvalidArgument, "the draft model in {name} has another vocabulary than the model");
        self.draft = Some(OpenDraft::Model(other.into()));
        Ok(self)
    }

    /// Takes the drafter beside a GGUF, unless another has been named. The model can do without it.
    pub(super) async fn find_draft(&mut self, options: &LoadOptions) {
        if self.draft.is_some() || options.draft == Draft::Off || !lanecast_models::may_have_assistant(&self.file) {
            return;
        }
        let Ok(Some(path)) = format::mtp_path(&self.location, &self.file.path).await else { return };
        self.reporter.note(format!("taking {path} from {}", self.location.name()));
        match format::read(&self.location, path).await {
            Ok(file) => self.draft = Some(OpenDraft::Assistant(file.into(), Value::Null, None)),
            Err(error) => self.reporter.warn(format!("the model will draft without its head: {}", error.message)),
        }
    }
}

impl OpenDraft {
    /// Whether the caller has asked for it by name.
    pub fn is_named(&self) -> bool {
        !matches!(self, Self::Assistant(.., None))
    }

    /// The multi-token head that the model is built with.
    pub fn head(&self) -> Head<'_> {
        if let Self::Assistant(file, config, _) = self { Head::Assistant(file, config) } else { Head::None }
    }

    /// An assistant is a part of the model's own graph by now, so its files only join the model's.
    pub async fn build(self, options: &LoadOptions, beside: &mut Location) -> Result<Option<BuiltDraft>> {
        match self {
            Self::Assistant(.., location) => {
                beside.join(location.map(|it| *it));
                Ok(None)
            }
            Self::Model(other) => {
                let building = lanecast_models::Options { head: Head::None, ..options.for_building() };
                let decoder = lanecast_models::decoder(&other.file, &other.location, building).await;
                let decoder = forget_if_damaged(&other.location, decoder).await?;
                Ok(Some(BuiltDraft { decoder, location: other.location }))
            }
        }
    }
}

impl BuiltDraft {
    pub async fn load(self, device: Device, options: &LoadOptions, reporter: &Reporter) -> Result<Rc<dyn DraftModel>> {
        parts::drafts(async || {
            let engine = Engine::load(self.decoder, device, options, reporter).await?;
            self.location.keep().await?;
            Ok(Rc::new(LoadedDraft(engine.into())) as _)
        })
        .await
    }
}

/// Models of one family may still differ in a few special tokens. Without tokenizers there is no telling.
fn have_same_tokens(a: &Text, b: &Text) -> bool {
    let (Ok(a), Ok(b)) = (a.tokenizer(), b.tokenizer()) else { return true };
    let pairs = (0..1 << 15).map(|id| [a.bytes(id), b.bytes(id)]).filter(|pair| pair.iter().any(|it| !it.is_empty()));
    pairs.map(|[a, b]| if a == b { 1 } else { -9 }).sum::<i32>() >= 0
}

#[async_trait(?Send)]
impl DraftModel for LoadedDraft {
    async fn continuation(&self, prompt: Prompt, mut settings: ReplySettings) -> Result<Vec<u32>> {
        let engine = &mut *self.0.lock().await;
        settings.bias.retain(|&(token, _)| (token as usize) < engine.logits_width);
        let mut tokens = Vec::new();
        let mut accept = |token, _: &[f32]| {
            tokens.push(token);
            ControlFlow::Continue(())
        };
        let generate = async {
            engine.begin(&prompt).await?;
            engine.generate(&mut Reply::new(settings, &mut accept)).await
        };
        generate.await.or_else(|error| engine.clear().and(Err(error)))?;
        Ok(tokens)
    }
}
