//! The exports of the module behind `lanecast`.

use std::num::NonZeroUsize;
use std::rc::Rc;

use futures::{StreamExt, stream};
use js_sys::{Function, Promise, Uint8Array};
use lanecast::LoadOptions;
use lanecast::internal::{
    AdapterInfo, Delta, Endpoint, HubOptions, Loaded, Location, OpenModel, Reporter, Service, Summary, Task, Upload,
    Wanted, cached_models, remove_cached, remove_prefixes,
};
use lanecast_backend::Gpu;
use lanecast_base::{Result, error, parts};
use serde::{Deserialize, Serialize};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

use super::store::WeightCache;
use super::threads::{ASKED, sharing_the_thread, unless};
use super::{Throws, describe, disk, files, host, parse, reporter, to_js};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LoadRequest {
    /// What a relative URL is relative to. A worker's own address would be the wrong one.
    base_url: String,
    hf_endpoint: Option<String>,
    hf_token: Option<String>,
    threads: Option<NonZeroUsize>,
    task: Option<Task>,
    #[serde(deserialize_with = "lanecast_io::format::config::nested")]
    options: Option<LoadOptions>,
}

impl LoadRequest {
    pub fn parse(json: &str) -> Result<(Self, LoadOptions)> {
        let mut request: Self = parse(json)?;
        let options = request.options.take().unwrap_or_default();
        options.check()?;
        ASKED.set(request.threads);
        Ok((request, options))
    }

    pub async fn open(&self, source: JsValue, lora: JsValue, reporter: &Reporter) -> Result<OpenModel> {
        let opened = OpenModel::open(locate(source, self, reporter).await?, reporter).await?;
        self.task.map_or(Ok(()), |task| opened.expect(task.role()))?;
        if lora.is_truthy() { opened.with_lora(locate(lora, self, reporter).await?) } else { Ok(opened) }
    }
}

#[derive(Deserialize)]
struct CreateRequest {
    endpoint: Endpoint,
    body: serde_json::Value,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Description<'a> {
    adapter: &'a AdapterInfo,
    context: usize,
    takes_images: bool,
    takes_audio: bool,
}

#[derive(Serialize)]
struct ModelState<'a> {
    gpu_bytes: u64,
    wasm_bytes: u64,
    optimized: Option<&'a Summary>,
}

#[wasm_bindgen]
pub struct ModelHandle(Service, LoadRequest);

/// `source` is a name, a list of blobs or a folder. So is `mmproj`, or `false` for no encoders, or `undefined` for the
/// model's own. So are `draft` and `lora`, if there are such. Settling `cancel` stops the load.
#[wasm_bindgen]
pub async fn load(
    source: JsValue,
    mmproj: JsValue,
    draft: JsValue,
    lora: JsValue,
    request: String,
    on_report: Function,
    cancel: Promise,
) -> Throws<ModelHandle> {
    let (request, options) = LoadRequest::parse(&request)?;
    let reporter = reporter(on_report);
    let name = source.as_string().unwrap_or("local".into());
    let load = async {
        let mut opened = request.open(source, lora, &reporter).await?;
        if mmproj.is_truthy() {
            opened = opened
                .with_mmproj(Some(locate(mmproj, &request, &reporter).await?), Wanted::ALL, options.image_upscale)
                .await?;
        } else if mmproj.is_undefined() {
            opened = opened.with_mmproj(None, Wanted::ALL, options.image_upscale).await?;
        }
        if draft.is_truthy() {
            opened = opened.with_draft(locate(draft, &request, &reporter).await?).await?;
        }
        Service::load(opened, name, &options, Rc::new(WeightCache)).await
    };
    Ok(ModelHandle(unless(cancel, load).await?, request))
}

#[wasm_bindgen]
impl ModelHandle {
    pub fn describe(&self) -> JsValue {
        let loaded = &self.0.loaded;
        let takes = loaded.generator().map_or(Wanted { images: false, audio: false }, |model| model.takes());
        to_js(&Description {
            adapter: &loaded.placement().adapter,
            context: loaded.generator().map_or(loaded.context(), |model| model.context()),
            takes_images: takes.images,
            takes_audio: takes.audio,
        })
    }

    fn gpu(&self) -> Option<Rc<Gpu>> {
        self.0.loaded.placement().gpu.clone()
    }

    pub fn inspect(&self) -> JsValue {
        let pages = core::arch::wasm32::memory_size::<0>() as u64;
        to_js(&ModelState {
            gpu_bytes: self.gpu().map_or(0, |gpu| gpu.held_bytes()),
            wasm_bytes: pages << 16,
            optimized: self.0.loaded.generator().map(|model| &model.summary),
        })
    }

    /// The chunks and the response are JSON. `pull` promises the next bytes of a file, or `undefined` at its end.
    pub async fn create(
        &self,
        request: String,
        pull: Option<Function>,
        on_chunk: Function,
        cancel: Promise,
    ) -> Throws<String> {
        let CreateRequest { endpoint, body } = lanecast::internal::parse_json(request.as_bytes())?;
        let answer = async {
            if endpoint != Endpoint::Count && Service::may_constrain(&body) {
                super::grammar::load().await?;
            }
            let emit = |delta: Delta| _ = on_chunk.call1(&JsValue::NULL, &delta.into_json().to_string().into());
            let work = async { self.0.answer(self.0.prepare(endpoint, body, pull.map(upload)).await?, emit).await };
            sharing_the_thread(self.gpu().is_none(), work).await
        };
        Ok(unless(cancel, answer).await?.to_string())
    }

    /// `lora` is a source, or `undefined` for no adapter.
    #[wasm_bindgen(js_name = setLora)]
    pub async fn set_lora(&mut self, lora: JsValue, cancel: Promise) -> Throws<()> {
        let change = parts::adapters(async || {
            let source = if lora.is_truthy() { Some(locate(lora, &self.1, &Reporter::new(drop)).await?) } else { None };
            self.0.set_lora(source).await
        });
        Ok(unless(cancel, change).await?)
    }

    pub async fn bench(&mut self, request: String, cancel: Promise) -> Throws<JsValue> {
        let workload = parse(&request)?;
        let is_on_cpu = self.gpu().is_none();
        let Loaded::Generator(model) = &mut self.0.loaded else {
            return Err(error!(
                InvalidArgument,
                "only a model that generates text has a prefill and a decode to measure"
            )
            .into());
        };
        let measure = parts::diagnostics(async || Ok(to_js(&model.bench(workload).await?)));
        Ok(unless(cancel, sharing_the_thread(is_on_cpu, measure)).await?)
    }
}

#[wasm_bindgen(js_name = listCache)]
pub async fn list_cache() -> Throws<JsValue> {
    Ok(parts::catalog(async || Ok(to_js(&cached_models(Rc::new(WeightCache)).await))).await?)
}

#[wasm_bindgen(js_name = removeFromCache)]
pub async fn remove_from_cache(model: String, only_prefixes: bool, base_url: String) -> Throws<f64> {
    let model = absolute(model, &base_url)?;
    let remove = async || match only_prefixes {
        true => remove_prefixes(Rc::new(WeightCache), &model).await,
        false => remove_cached(Rc::new(WeightCache), &model).await,
    };
    Ok(parts::catalog(remove).await? as f64)
}

/// A repository's name stays as it is.
fn absolute(model: String, base_url: &str) -> Result<String> {
    if Location::is_repository(&model) {
        return Ok(model);
    }
    let url = web_sys::Url::new_with_base(&model, base_url);
    Ok(url.map_err(|_| error!(InvalidArgument, "{model} is neither a URL nor a Hub repository"))?.href())
}

async fn locate(source: JsValue, request: &LoadRequest, reporter: &Reporter) -> Result<Location> {
    let endpoint = request.hf_endpoint.clone().unwrap_or(HubOptions::default().endpoint);
    let hub = HubOptions { endpoint, token: request.hf_token.clone(), offline: false };
    let host = host(hub, reporter);
    let location = match source.as_string() {
        Some(model) => Location::remote(&absolute(model, &request.base_url)?, &host).await?,
        None if source.is_array() => files::locate(&source)?,
        None => disk::locate(source.unchecked_into())?,
    };
    Ok(location.with_hub(host))
}

fn upload(pull: Function) -> Upload {
    let next = |pull: Function| async {
        let failed = |thrown| error!(InvalidAudio, "the audio cannot be read: {}", describe(&thrown));
        let bytes =
            JsFuture::from(Promise::resolve(&pull.call0(&JsValue::NULL).map_err(failed)?)).await.map_err(failed)?;
        Ok(bytes.dyn_ref::<Uint8Array>().map(|bytes| (bytes.to_vec(), pull)))
    };
    stream::try_unfold(pull, next).boxed_local()
}
