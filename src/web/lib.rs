//! The wasm modules' exports. The typed APIs in `pkg-template/` are their only callers.
//!
//! A feature chooses the exports, and the linker drops whatever those do not reach.

#![cfg(target_arch = "wasm32")]
#![cfg_attr(not(feature = "text"), allow(dead_code))]

mod disk;
mod fetch;
mod files;
mod grammar;
#[cfg(feature = "grammar")]
mod grammar_exports;
mod node;
#[cfg(feature = "onnx")]
mod onnx;
mod parts;
mod pixels;
mod store;
#[cfg(feature = "text")]
mod text;
mod threads;
#[cfg(feature = "text")]
mod train;
mod unicode;
#[cfg(feature = "vectors")]
mod vectors;
mod webgpu;

use std::rc::Rc;

use js_sys::{Function, Promise};
use lanecast::internal::{Host, HubOptions, Reporter};
use lanecast_base::{Error, Result, error};
use lanecast_io::format::config;
use serde::Serialize;
use serde::de::DeserializeOwned;
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

/// Passes the browser's abilities to the layers below.
#[cfg(any(feature = "text", feature = "onnx", feature = "vectors"))]
#[wasm_bindgen(start, private)]
fn start() {
    lanecast_base::parts::FETCH.provide(|name| Box::pin(async { parts::fetch(name).await.map(drop) }));
    lanecast_backend::browser::BROWSER.provide(&webgpu::WebGpu);
    #[cfg(any(feature = "text", feature = "onnx"))]
    lanecast_backend::threads::WORKERS.provide(&threads::WebWorkers);
    #[cfg(feature = "text")]
    {
        lanecast_text::unicode::UNICODE.provide(unicode::UNICODE);
        lanecast_grammar::NEW_VOCABULARY.provide(grammar::vocabulary);
        lanecast_media::image::DECODE.provide(|file| Box::pin(pixels::decode(file)));
    }
}

fn host(hub: HubOptions, reporter: &Reporter) -> Host {
    Host { http: Rc::new(fetch::Fetch), store: Rc::new(store::WeightCache), hub, reporter: reporter.clone() }
}

fn reporter(on_report: Function) -> Reporter {
    Reporter::new(move |report| _ = on_report.call1(&JsValue::NULL, &to_js(&report)))
}

/// Requests come as JSON, whose parser notices a misspelt option and can name the field at fault.
fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    let request = config::parse(&json_of(json)?);
    request.map_err(|cause| error!(InvalidArgument, "{}", cause.trim_start_matches("options: ")))
}

fn json_of<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|cause| error!(InvalidArgument, "{cause}"))
}

fn to_js(value: &impl Serialize) -> JsValue {
    value.serialize(&serde_wasm_bindgen::Serializer::json_compatible()).unwrap_or_else(JsValue::from)
}

/// What an export throws.
pub struct Thrown(Error);

type Throws<T> = Result<T, Thrown>;

impl From<Error> for Thrown {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<Thrown> for JsValue {
    fn from(Thrown(error): Thrown) -> Self {
        to_js(&error)
    }
}

/// The result of a promise whose type the web platform guarantees.
async fn settled<T: JsCast>(promise: Promise) -> Result<T, JsValue> {
    JsFuture::from(promise).await.map(JsCast::unchecked_into)
}

/// Of an `Error`.
fn message(thrown: JsValue) -> String {
    thrown.unchecked_into::<js_sys::Error>().message().as_string().unwrap_or_default()
}

fn describe(thrown: &JsValue) -> String {
    thrown.dyn_ref::<js_sys::Error>().map_or_else(|| format!("{thrown:?}"), |error| error.to_string().into())
}
