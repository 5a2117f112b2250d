//! Names a model, and says how to fetch it.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use lanecast_base::Result;
use lanecast_base::{Report, Reporter};
use lanecast_io::source::Host;

use crate::native;
use crate::task::OpenModel;

/// Where a model comes from. Any string or path converts into one, so build it only to change how the model is fetched.
///
/// A name is a Hugging Face repository (`owner/name`, with an optional `@revision` and `:path` or `:quantization`),
/// a URL, a file or a folder. The variables `HF_ENDPOINT`, `HF_TOKEN`, `HF_HUB_OFFLINE` and `LANECAST_CACHE` apply.
///
/// ```
/// use lanecast::{EmbeddingModel, LoadOptions, ModelSource, Report};
///
/// let source = ModelSource::new("sentence-transformers/all-MiniLM-L6-v2").on_report(|report| {
///     if let Report::Progress { loaded, total, .. } = report {
///         eprintln!("{loaded} of {total} bytes");
///     }
/// });
/// let model = EmbeddingModel::load(source, &LoadOptions::default())?;
/// # Ok::<(), lanecast::Error>(())
/// ```
#[derive(Clone)]
pub struct ModelSource {
    pub(super) name: OsString,
    pub(super) mmproj: Option<OsString>,
    pub(super) draft: Option<OsString>,
    pub(super) lora: Option<OsString>,
    token: Option<String>,
    cache_dir: PathBuf,
    reporter: Reporter,
}

impl ModelSource {
    /// The model of this name. A path that exists wins over a repository.
    pub fn new(name: impl AsRef<OsStr>) -> Self {
        Self {
            name: name.as_ref().into(),
            mmproj: None,
            draft: None,
            lora: None,
            token: None,
            cache_dir: native::cache_dir(),
            reporter: Reporter::new(log_report),
        }
    }

    /// Names the file with a chat model's vision or audio encoder. By default that is the model's own, or the `mmproj`
    /// beside it.
    pub fn mmproj(self, name: impl AsRef<OsStr>) -> Self {
        Self { mmproj: Some(name.as_ref().into()), ..self }
    }

    /// Names a smaller model with the same vocabulary, or Gemma 4's drafter, to propose tokens for a chat model.
    pub fn draft(self, name: impl AsRef<OsStr>) -> Self {
        Self { draft: Some(name.as_ref().into()), ..self }
    }

    /// Names a LoRA adapter for a chat model: a folder of PEFT's, or a GGUF.
    pub fn lora(self, name: impl AsRef<OsStr>) -> Self {
        Self { lora: Some(name.as_ref().into()), ..self }
    }

    /// Sends the Hub this token, and not `HF_TOKEN`.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Keeps downloads in this folder, and not in the command line's cache.
    pub fn cache_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_dir: folder.into(), ..self }
    }

    /// Calls `listener` with the progress and the warnings of the load. Without one, warnings go to the `log` crate.
    pub fn on_report(self, listener: impl Fn(Report) + 'static) -> Self {
        Self { reporter: Reporter::new(listener), ..self }
    }

    pub(super) fn host(&self) -> Host {
        native::offer_cuda();
        let mut host = native::host(&self.cache_dir, &self.reporter.afresh());
        host.hub.token = self.token.clone().or(host.hub.token);
        host
    }

    pub(super) async fn open(&self, host: &Host) -> Result<OpenModel> {
        OpenModel::open(native::locate(&self.name, host).await?, &host.reporter).await
    }
}

impl<T: AsRef<OsStr>> From<T> for ModelSource {
    fn from(name: T) -> Self {
        Self::new(name)
    }
}

fn log_report(report: Report) {
    match report {
        Report::Progress { .. } => {}
        Report::Detail { message } => log::debug!("{message}"),
        Report::Note { message } => log::info!("{message}"),
        Report::Warning { message } => log::warn!("{message}"),
    }
}
