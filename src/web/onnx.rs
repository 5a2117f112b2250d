//! The exports of the module behind `lanecast/onnx`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::rc::Rc;

use js_sys::{Array, Function, Promise, Uint8Array};
use lanecast::internal::{CheckOutcome, Data, HubOptions, Location, OnnxModel, OnnxSession, Place, Reporter};
use lanecast::{Backend, LoadOptions, Tensor};
use lanecast_backend::{Buffer, Device, ForeignBuffer};
use lanecast_base::{Result, error};
use serde::Deserialize;
use wasm_bindgen::prelude::*;

use super::threads::{ASKED, sharing_the_thread, unless};
use super::{Throws, describe, disk, files, host, json_of, parse, reporter, to_js};

thread_local! {
    /// All sessions and the page share it, so that a buffer can pass between them.
    static GPU: RefCell<Option<Device>> = const { RefCell::new(None) };
}

#[wasm_bindgen]
extern "C" {
    pub type Feed;

    #[wasm_bindgen(method, getter)]
    fn name(this: &Feed) -> String;

    #[wasm_bindgen(method, getter, js_name = type)]
    fn dtype(this: &Feed) -> JsValue;

    #[wasm_bindgen(method, getter)]
    fn dims(this: &Feed) -> Vec<usize>;

    /// Bytes, or a function that copies them into the `GPUBuffer` that it is given.
    #[wasm_bindgen(method, getter)]
    fn data(this: &Feed) -> JsValue;

    pub type ExternalFile;

    #[wasm_bindgen(method, getter)]
    fn path(this: &ExternalFile) -> String;

    #[wasm_bindgen(method, getter)]
    fn source(this: &ExternalFile) -> JsValue;
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SessionRequest {
    free_dimension_overrides: HashMap<String, u64>,
    threads: Option<NonZeroUsize>,
    #[serde(deserialize_with = "lanecast_io::format::config::nested")]
    options: Option<LoadOptions>,
}

/// Opens the shared device, and returns the browser's object for it.
#[wasm_bindgen(js_name = openDevice)]
pub async fn open_device(on_report: Function) -> Throws<JsValue> {
    let shared = Device::shared(Rc::new(super::store::WeightCache), &reporter(on_report)).await?;
    let device = shared.gpu().and_then(|gpu| gpu.device.as_webgpu()).map(JsValue::from).unwrap_or_default();
    GPU.set(Some(shared));
    Ok(device)
}

/// Whether the GPU has passed, and the report.
#[wasm_bindgen(js_name = checkDevice)]
pub async fn check_device(baseline: bool, only: String, on_report: Function, on_line: Function) -> Throws<Array> {
    let on_outcome = |outcome: &CheckOutcome| _ = on_line.call1(&JsValue::NULL, &outcome.to_string().into());
    let run = async || {
        let check =
            lanecast::internal::check_device(Backend::WebGpu, baseline, &only, &reporter(on_report), on_outcome)
                .await?;
        Ok(Array::of2(&check.passed.into(), &check.to_string().into()))
    };
    Ok(lanecast_base::parts::diagnostics(run).await?)
}

#[wasm_bindgen]
pub struct SessionHandle {
    session: OnnxSession,
    is_on_cpu: bool,
}

/// A source is an absolute URL, a blob or a file on disk. Unless the backend is `cpu`, `openDevice` comes first. Settling
/// `cancel` stops a call.
#[wasm_bindgen]
pub async fn create(
    source: JsValue,
    external: Vec<ExternalFile>,
    request: String,
    on_report: Function,
    cancel: Promise,
) -> Throws<SessionHandle> {
    let SessionRequest { free_dimension_overrides, threads, options } = parse(&request)?;
    let reporter = reporter(on_report);
    let options = options.unwrap_or_default();
    ASKED.set(threads);
    let open = async {
        let mut location = locate(source, &reporter).await?;
        for file in external {
            location.substitute(&file.path(), locate(file.source(), &reporter).await?);
        }
        OnnxModel::open(location, &free_dimension_overrides, &reporter).await
    };
    let model = unless(cancel, open).await?;
    let gpu = GPU.with_borrow(|gpu| gpu.as_ref().map(Device::sibling)).filter(|_| options.backend != Backend::Cpu);
    Ok(SessionHandle { is_on_cpu: gpu.is_none(), session: model.start_on(gpu.unwrap_or_else(Device::cpu), &options) })
}

async fn locate(source: JsValue, reporter: &Reporter) -> Result<Location> {
    match source.as_string() {
        Some(url) => Location::remote(&url, &host(HubOptions::default(), reporter)).await,
        None if source.is_instance_of::<web_sys::Blob>() => files::locate(&Array::of1(&source)),
        None => disk::locate(source.unchecked_into()),
    }
}

/// The caller makes one call at a time. `fetches` is JSON: for each output, its name and its place.
#[wasm_bindgen]
impl SessionHandle {
    pub fn ports(&self) -> JsValue {
        to_js(&self.session.ports)
    }

    pub async fn prepare(&mut self, fetches: String, cancel: Promise) -> Throws<()> {
        Ok(unless(cancel, self.session.prepare(&json_of::<Vec<(String, Place)>>(&fetches)?)).await?)
    }

    /// For each fetch its type, its shape, and its bytes or a `GPUBuffer` that is now the caller's.
    pub async fn run(&mut self, feeds: Vec<Feed>, fetches: String, cancel: Promise) -> Throws<Array> {
        let feeds = feeds.iter().map(|feed| Ok((feed.name(), tensor(feed)?))).collect::<Result<_>>()?;
        let fetches = json_of::<Vec<(String, Place)>>(&fetches)?;
        let outputs = unless(cancel, sharing_the_thread(self.is_on_cpu, self.session.run(feeds, &fetches))).await?;
        Ok(outputs
            .into_iter()
            .map(|output| Array::of3(&to_js(&output.dtype), &to_js(&output.shape), &hand_over(output.data)))
            .collect())
    }
}

fn tensor(feed: &Feed) -> Result<Tensor> {
    let unsupported = |_| {
        error!(
            InvalidArgument,
            "the input {:?} is of the type {}, which is not supported",
            feed.name(),
            feed.dtype().as_string().unwrap_or_default()
        )
    };
    let data = match feed.data().dyn_into::<Function>() {
        Err(bytes) => bytes.unchecked_into::<Uint8Array>().to_vec().into(),
        Ok(copy_to) => Data::Device(Rc::new(ForeignBuffer(Box::new(move |buffer| {
            let copied = copy_to.call1(&JsValue::NULL, &buffer.as_webgpu().map(JsValue::from).unwrap_or_default());
            copied
                .map(drop)
                .map_err(|thrown| error!(InvalidArgument, "a GPU buffer cannot be read: {}", describe(&thrown)))
        })))),
    };
    Ok(Tensor { dtype: serde_wasm_bindgen::from_value(feed.dtype()).map_err(unsupported)?, shape: feed.dims(), data })
}

fn hand_over(data: Data) -> JsValue {
    match data {
        Data::Device(buffer) => {
            let own = buffer.downcast::<Buffer>().ok().and_then(Rc::into_inner);
            own.and_then(|own| own.give_away().as_webgpu().map(JsValue::from)).unwrap_or_default()
        }
        on_host => Uint8Array::from(on_host.bytes().unwrap_or_default()).into(),
    }
}
