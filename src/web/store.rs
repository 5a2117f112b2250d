//! The weight cache, as pkg-template/src/store.ts keeps it.

use std::any::Any;

use async_trait::async_trait;
use js_sys::{Array, Function, Promise, Uint8Array};
use lanecast_base::{Result, error};
use lanecast_io::source::Store;
use wasm_bindgen::prelude::*;

use super::{message, settled};

#[wasm_bindgen(raw_module = "../store.js")]
extern "C" {
    fn store() -> ScriptStore;
}

#[wasm_bindgen]
extern "C" {
    type ScriptStore;

    #[wasm_bindgen(method)]
    fn get(this: &ScriptStore, path: &str) -> Promise;

    #[wasm_bindgen(method)]
    fn put(this: &ScriptStore, path: &str, parts: Array) -> Promise;

    #[wasm_bindgen(method)]
    fn list(this: &ScriptStore, folder: &str) -> Promise;

    #[wasm_bindgen(method)]
    fn remove(this: &ScriptStore, path: &str) -> Promise;

    #[wasm_bindgen(catch, method)]
    fn lock(this: &ScriptStore, path: &str, released: Promise) -> Result<Promise, JsValue>;
}

pub struct WeightCache;

async fn done(promise: Promise) -> Result<()> {
    settled::<JsValue>(promise).await.map(drop).map_err(|thrown| error!(Io, "{}", message(thrown)))
}

#[async_trait(?Send)]
impl Store for WeightCache {
    async fn get(&self, path: &str) -> Option<Vec<u8>> {
        settled::<Uint8Array>(store().get(path)).await.ok().map(|bytes| bytes.to_vec())
    }

    async fn put(&self, path: &str, parts: &[&[u8]]) -> Result<()> {
        // Copies, since a view of wasm memory is lost when that grows.
        done(store().put(path, parts.iter().map(|&part| Uint8Array::from(part)).collect())).await
    }

    async fn list(&self, folder: &str) -> Vec<(String, u64)> {
        let entries = settled::<Array>(store().list(folder)).await.unwrap_or_default();
        let entry = |pair: Array| Some((pair.get(0).as_string()?, pair.get(1).as_f64()? as u64));
        entries.iter().filter_map(|pair| entry(pair.unchecked_into())).collect()
    }

    async fn remove(&self, path: &str) -> Result<()> {
        done(store().remove(path)).await
    }

    async fn lock(&self, path: &str) -> Box<dyn Any> {
        let mut lock = Lock { release: None };
        let released = Promise::new(&mut |resolve, _| lock.release = Some(resolve));
        if let Ok(granted) = store().lock(path, released) {
            _ = done(granted).await;
        }
        Box::new(lock)
    }
}

struct Lock {
    release: Option<Function>,
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.release.as_ref().map(|release| release.call0(&JsValue::NULL));
    }
}
