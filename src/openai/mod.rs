//! OpenAI's protocol, for the npm package and the server alike: JSON in, JSON out.

mod chat;
mod completions;
mod embeddings;
mod fields;
mod generation;
mod messages;

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use serde_json::Value;
use web_time::{SystemTime, UNIX_EPOCH};

use crate::error::{Result, bail};
use crate::source::Store;
use crate::task::{Embedder, LoadOptions, Model, OpenModel};
use embeddings::Embedding;
use fields::Fields;
use generation::Generation;

#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Endpoint {
    Chat,
    Completions,
    Embeddings,
}

/// One loaded model.
pub struct Service {
    name: String,
    pub(crate) loaded: Loaded,
}

pub(crate) enum Loaded {
    Generator(Box<Model>),
    Embedder(Box<Embedder>),
}

/// A request that has passed every check.
pub struct Call(Work);

enum Work {
    Generation(Box<Generation>),
    Embedding(Embedding),
}

impl Call {
    pub fn streams(&self) -> bool {
        matches!(&self.0, Work::Generation(generation) if generation.streams)
    }
}

impl Service {
    /// Responses call the model `name`.
    pub async fn load(opened: OpenModel, name: String, options: &LoadOptions, store: Rc<dyn Store>) -> Result<Self> {
        // Every response has text in it, so say so before the download.
        opened.text.tokenizer()?;
        let loaded = match opened.is_embedder() {
            true => Loaded::Embedder(opened.load_embedder(options, store).await?.into()),
            false => Loaded::Generator(opened.load(options, store).await?.into()),
        };
        Ok(Self { name, loaded })
    }

    /// Finds whatever is wrong with a request, so that errors come before a stream starts.
    pub async fn prepare(&self, endpoint: Endpoint, body: Value) -> Result<Call> {
        let fields = Fields::new(body, String::new())?;
        Ok(Call(match endpoint {
            Endpoint::Chat => Work::Generation(chat::prepare(self.generator()?, fields).await?.into()),
            Endpoint::Completions => Work::Generation(completions::prepare(self.generator()?, fields)?.into()),
            Endpoint::Embeddings => Work::Embedding(Embedding::prepare(self.embedder()?, fields)?),
        }))
    }

    /// Emits chunks if the call streams, and returns the whole response. Dropping the future cancels it.
    pub async fn answer(&self, call: Call, mut emit: impl FnMut(Value)) -> Result<Value> {
        match call.0 {
            Work::Generation(generation) => generation.run(self.generator()?, &self.name, &mut emit).await,
            Work::Embedding(embedding) => embedding.run(self.embedder()?, &self.name).await,
        }
    }

    /// Whether `prepare` may compile a grammar for this request.
    #[cfg(all(target_arch = "wasm32", feature = "web-text"))]
    pub(crate) fn may_constrain(body: &Value) -> bool {
        chat::demand_of(body).is_ok_and(|demand| demand.schema.is_some() || demand.calls != crate::text::Calls::Free)
    }

    fn generator(&self) -> Result<&Model> {
        match &self.loaded {
            Loaded::Generator(model) => Ok(model),
            Loaded::Embedder(_) => bail!(InvalidArgument, "{} makes embeddings, and cannot generate text", self.name),
        }
    }

    fn embedder(&self) -> Result<&Embedder> {
        match &self.loaded {
            Loaded::Embedder(embedder) => Ok(embedder),
            Loaded::Generator(_) => bail!(InvalidArgument, "{} generates text, and makes no embeddings", self.name),
        }
    }
}

fn now() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Another number at each call, even within one tick of a browser's clock. It is no secret.
fn fresh_number() -> u64 {
    thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });
    RandomState::new().hash_one((now(), CALLS.replace(CALLS.get() + 1)))
}

/// Nine letters and digits, which is the only form of a call's id that Mistral's templates take.
fn fresh_id() -> String {
    let number = fresh_number();
    (0..9).filter_map(|place| char::from_digit((number / 36u64.pow(place) % 36) as u32, 36)).collect()
}
