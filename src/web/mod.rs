//! The wasm modules' exports. The typed APIs in `pkg-template/` are their only callers.
//!
//! A feature chooses the exports, and the linker drops whatever those do not reach.

#![cfg_attr(not(feature = "web-text"), allow(dead_code))]

#[cfg(feature = "web-text")]
mod disk;
mod fetch;
mod files;
pub mod grammar;
#[cfg(feature = "web-grammar")]
mod matcher;
#[cfg(feature = "web-onnx")]
mod onnx;
mod opfs;
pub mod pixels;
#[cfg(feature = "web-text")]
mod text;
pub mod unicode;

use std::rc::Rc;

use js_sys::{Function, Promise};
use serde::Serialize;
use serde::de::DeserializeOwned;
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

use crate::error::{Error, Result, error};
use crate::format::config;
use crate::{Host, HubOptions, Reporter};

fn host(hub: HubOptions, reporter: &Reporter) -> Host {
    Host { http: Rc::new(fetch::Fetch), store: Rc::new(opfs::Opfs), hub, reporter: reporter.clone() }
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

impl From<Error> for JsValue {
    fn from(error: Error) -> Self {
        to_js(&error)
    }
}

/// The result of a promise whose type the web platform guarantees.
async fn settled<T: JsCast>(promise: Promise) -> Result<T, JsValue> {
    JsFuture::from(promise).await.map(JsCast::unchecked_into)
}

fn describe(thrown: &JsValue) -> String {
    thrown.dyn_ref::<js_sys::Error>().map_or_else(|| format!("{thrown:?}"), |error| error.to_string().into())
}
