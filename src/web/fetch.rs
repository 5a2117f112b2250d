//! HTTP through `fetch`, in a window or a worker.

use std::time::Duration;

use async_trait::async_trait;
use js_sys::{Promise, Uint8Array};
use wasm_bindgen::prelude::*;
use web_sys::{AbortController, Headers, ReadableStreamDefaultReader, ReadableStreamReadResult, RequestInit};

use super::{describe, settled};
use crate::error::{Result, error};
use crate::source::{Body, Http, Request, Response};

const HEADERS_READ: [&str; 4] = ["content-length", "content-range", "etag", "last-modified"];

#[wasm_bindgen]
extern "C" {
    fn fetch(url: &str, init: &RequestInit) -> Promise;
}

pub struct Fetch;

#[async_trait(?Send)]
impl Http for Fetch {
    async fn send(&self, request: &Request) -> Result<Response> {
        send(request).await.map_err(|thrown| {
            let (url, cause) = (request.public_url(), describe(&thrown));
            error!(Network, "{url} cannot be reached, or does not allow this origin (CORS): {cause}")
        })
    }

    async fn sleep(&self, duration: Duration) {
        gloo::timers::future::sleep(duration).await;
    }
}

async fn send(request: &Request) -> Result<Response, JsValue> {
    let (init, headers) = (RequestInit::new(), Headers::new()?);
    let mut body = Download {
        name: request.public_url(),
        abort: AbortController::new()?,
        reader: None,
        rest: Uint8Array::default(),
    };
    request.headers().iter().try_for_each(|(name, value)| headers.set(name, value))?;
    init.set_method(if request.head { "HEAD" } else { "GET" });
    init.set_headers(&headers);
    // The HTTP cache would keep a second copy, and handles ranges badly.
    init.set_cache(web_sys::RequestCache::NoStore);
    init.set_credentials(web_sys::RequestCredentials::Omit);
    init.set_signal(Some(&body.abort.signal()));

    let response: web_sys::Response = settled(fetch(&request.url, &init)).await?;
    body.reader = response.body().map(|stream| stream.get_reader().unchecked_into());
    let header = |name: &str| Some((name.to_owned(), response.headers().get(name).ok()??));
    Ok(Response {
        status: response.status(),
        headers: HEADERS_READ.into_iter().filter_map(header).collect(),
        body: Box::new(body),
    })
}

struct Download {
    name: String,
    abort: AbortController,
    reader: Option<ReadableStreamDefaultReader>,
    /// What has arrived and was not yet asked for.
    rest: Uint8Array,
}

#[async_trait(?Send)]
impl Body for Download {
    async fn read(&mut self, limit: usize) -> Result<Vec<u8>> {
        let mut data = Vec::with_capacity(limit);
        while let Some(reader) = self.reader.as_ref().filter(|_| data.len() < limit) {
            if self.rest.length() == 0 {
                let next = settled::<ReadableStreamReadResult>(reader.read()).await;
                let next = next.map_err(|thrown| error!(Network, "{} broke off: {}", self.name, describe(&thrown)))?;
                if next.get_done() == Some(true) {
                    break;
                }
                self.rest = next.get_value().unchecked_into();
            }
            let (start, length) = (data.len(), self.rest.length().min((limit - data.len()) as u32));
            data.resize(start + length as usize, 0);
            self.rest.subarray(0, length).copy_to(&mut data[start..]);
            self.rest = self.rest.subarray(length, self.rest.length());
        }
        Ok(data)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.abort.abort();
    }
}
