//! The exports of the module behind `lanecast/vectors`. `pkg-template/src/vectors/place.ts` has the imported types.

use std::rc::Rc;

use async_trait::async_trait;
use js_sys::{Array, Promise, Uint8Array};
use lanecast::Backend;
use lanecast::internal::gpu_for_index;
use lanecast_base::{Result, error};
use lanecast_io::source::File;
use lanecast_vectors::{Draft, Index, Item, Items, Log, Metric, Sink, Storage, Wanted};
use serde::Deserialize;
use wasm_bindgen::prelude::*;
use web_sys::Blob;

use super::files::BlobFile;
use super::store::WeightCache;
use super::{Throws, message, parse, settled, to_js};

#[wasm_bindgen]
extern "C" {
    pub type ScriptLog;

    #[wasm_bindgen(method)]
    fn list(this: &ScriptLog) -> Promise;

    #[wasm_bindgen(method)]
    fn create(this: &ScriptLog, snapshot: Uint8Array) -> Promise;

    #[wasm_bindgen(method)]
    fn open(this: &ScriptLog, number: f64) -> Promise;

    #[wasm_bindgen(method)]
    fn draft(this: &ScriptLog, after: f64) -> Promise;

    #[wasm_bindgen(method)]
    fn remove(this: &ScriptLog, number: f64) -> Promise;

    /// A sink has only `write`.
    pub type ScriptDraft;

    #[wasm_bindgen(method)]
    fn write(this: &ScriptDraft, bytes: Uint8Array) -> Promise;

    #[wasm_bindgen(method)]
    fn publish(this: &ScriptDraft, after: f64) -> Promise;

    #[wasm_bindgen(method)]
    fn close(this: &ScriptDraft) -> Promise;

    pub type ScriptItems;

    #[wasm_bindgen(method, getter)]
    fn length(this: &ScriptItems) -> usize;

    #[wasm_bindgen(method)]
    fn id(this: &ScriptItems, index: usize) -> String;

    #[wasm_bindgen(method)]
    fn vector(this: &ScriptItems, index: usize) -> Vec<f32>;

    #[wasm_bindgen(method)]
    fn metadata(this: &ScriptItems, index: usize) -> String;
}

/// `None` for `undefined`.
async fn stored<T: JsCast>(name: &str, promise: Promise) -> Result<Option<T>> {
    let value: JsValue = settled(promise).await.map_err(|thrown| error!(Io, "{name}: {}", message(thrown)))?;
    Ok((!value.is_undefined()).then(|| value.unchecked_into()))
}

async fn done(name: &str, promise: Promise) -> Result<()> {
    stored::<JsValue>(name, promise).await.map(drop)
}

/// A script's object, with the name for its errors.
struct Named<T>(String, T);

#[async_trait(?Send)]
impl Log for Named<ScriptLog> {
    fn name(&self) -> &str {
        &self.0
    }

    async fn list(&self) -> Result<Vec<u64>> {
        let numbers = stored::<Array>(&self.0, self.1.list()).await?.unwrap_or_default();
        Ok(numbers.iter().filter_map(|number| Some(number.as_f64()? as u64)).collect())
    }

    async fn create(&self, snapshot: &[u8]) -> Result<()> {
        done(&self.0, self.1.create(snapshot.into())).await
    }

    async fn open(&self, number: u64) -> Result<Option<Rc<dyn File>>> {
        let blob = stored(&self.0, self.1.open(number as f64)).await?;
        Ok(blob.map(|blob| Rc::new(BlobFile { name: format!("commit {number} of {}", self.0), blob }) as _))
    }

    async fn draft(&self, after: u64) -> Result<Option<Box<dyn Draft>>> {
        let draft = stored::<ScriptDraft>(&self.0, self.1.draft(after as f64)).await?;
        Ok(draft.map(|draft| Box::new(Named(self.0.clone(), draft)) as _))
    }

    async fn remove(&self, number: u64) -> Result<()> {
        done(&self.0, self.1.remove(number as f64)).await
    }
}

#[async_trait(?Send)]
impl Sink for Named<ScriptDraft> {
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        // A copy, since a view of wasm memory is lost when that grows.
        done(&self.0, self.1.write(bytes.into())).await
    }
}

#[async_trait(?Send)]
impl Draft for Named<ScriptDraft> {
    async fn publish(&mut self, after: u64) -> Result<bool> {
        Ok(stored::<JsValue>(&self.0, self.1.publish(after as f64)).await?.is_some_and(|it| it.is_truthy()))
    }

    async fn close(self: Box<Self>) {
        _ = done(&self.0, self.1.close()).await;
    }
}

impl Items for ScriptItems {
    fn count(&self) -> usize {
        self.length()
    }

    fn get(&self, index: usize) -> Item {
        Item { id: self.id(index), vector: self.vector(index), metadata: self.metadata(index) }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IndexOptions {
    dimensions: Option<usize>,
    storage: Option<Storage>,
    metric: Option<Metric>,
    #[serde(default)]
    backend: Backend,
}

/// It takes one call at a time.
#[wasm_bindgen]
pub struct IndexHandle(Index);

#[wasm_bindgen(js_name = openIndex)]
pub async fn open_index(name: String, log: ScriptLog, options: String) -> Throws<IndexHandle> {
    let IndexOptions { dimensions, storage, metric, backend } = parse(&options)?;
    let gpu = gpu_for_index(backend, Rc::new(WeightCache));
    Ok(IndexHandle(Index::open(Box::new(Named(name, log)), Wanted { dimensions, storage, metric }, gpu).await?))
}

#[wasm_bindgen]
impl IndexHandle {
    pub fn settings(&self) -> JsValue {
        to_js(&self.0.settings())
    }

    pub fn size(&self) -> usize {
        self.0.count()
    }

    pub async fn add(&mut self, items: ScriptItems) -> Throws<()> {
        Ok(self.0.add(&items).await?)
    }

    pub async fn remove(&mut self, ids: Vec<String>) -> Throws<usize> {
        Ok(self.0.remove(ids).await?)
    }

    pub async fn search(&mut self, vector: Vec<f32>, k: usize, filter: Option<String>) -> Throws<JsValue> {
        Ok(to_js(&self.0.search(&vector, k, filter.as_deref()).await?))
    }

    pub async fn ids(&mut self, filter: Option<String>) -> Throws<JsValue> {
        Ok(to_js(&self.0.ids(filter.as_deref()).await?))
    }

    #[wasm_bindgen(js_name = exportTo)]
    pub async fn export_to(&mut self, sink: ScriptDraft) -> Throws<()> {
        Ok(self.0.export(&mut Named("the snapshot".into(), sink)).await?)
    }

    #[wasm_bindgen(js_name = importFrom)]
    pub async fn import_from(&mut self, name: String, blob: Blob, replace: bool) -> Throws<()> {
        Ok(self.0.import(Rc::new(BlobFile { name, blob }), replace).await?)
    }
}
