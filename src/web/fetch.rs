//! HTTP through `fetch`, in a window or a worker.

use std::time::Duration;

use async_trait::async_trait;
use js_sys::{Promise, Uint8Array};
use lanecast_base::{Result, error};
use lanecast_io::source::{Http, HttpRequest, HttpResponse, ResponseBody, STALL};
use wasm_bindgen::prelude::*;
use web_sys::{AbortController, Headers, ReadableStreamDefaultReader, ReadableStreamReadResult, RequestInit};

use super::{describe, settled};

const HEADERS_READ: [&str; 9] = [
    "x-repo-commit",
    "x-linked-etag",
    "content-length",
    "content-range",
    "etag",
    "last-modified",
    "ratelimit",
    "retry-after",
    "x-error-code",
];

#[wasm_bindgen]
extern "C" {
    fn fetch(url: &str, init: &RequestInit) -> Promise;
}

pub struct Fetch;

#[async_trait(?Send)]
impl Http for Fetch {
    async fn send(&self, request: &HttpRequest) -> Result<HttpResponse> {
        send(request).await.map_err(|thrown| {
            // A browser may quote the address, with its secrets.
            let url = request.public_url();
            let cause = describe(&thrown).replace(&request.url, &url);
            let or_else = if super::node::node().is_some() { "" } else { ", or does not allow this origin (CORS)" };
            error!(Network, "{url} cannot be reached{or_else}: {cause}")
        })
    }

    async fn sleep(&self, duration: Duration) {
        gloo::timers::future::sleep(duration).await;
    }
}

async fn send(request: &HttpRequest) -> Result<HttpResponse, JsValue> {
    let init = RequestInit::new();
    let headers = Headers::new()?;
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

    let response: web_sys::Response = unless_stalled(fetch(&request.url, &init)).await?;
    body.reader = response.body().map(|stream| stream.get_reader().unchecked_into());
    let header = |name: &str| Some((name.to_owned(), response.headers().get(name).ok()??));
    Ok(HttpResponse {
        status: response.status(),
        redirected: response.redirected(),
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
impl ResponseBody for Download {
    async fn fill(&mut self, data: &mut Vec<u8>, length: usize) -> Result<()> {
        while let Some(reader) = self.reader.as_ref().filter(|_| data.len() < length) {
            if self.rest.length() == 0 {
                let next = unless_stalled::<ReadableStreamReadResult>(reader.read()).await;
                let next = next.map_err(|thrown| error!(Network, "{} broke off: {}", self.name, describe(&thrown)))?;
                if next.get_done() == Some(true) {
                    break;
                }
                self.rest = next.get_value().unchecked_into();
            }
            let start = data.len();
            let count = self.rest.length().min((length - data.len()) as u32);
            data.resize(start + count as usize, 0);
            self.rest.subarray(0, count).copy_to(&mut data[start..]);
            self.rest = self.rest.subarray(count, self.rest.length());
        }
        Ok(())
    }
}

async fn unless_stalled<T: JsCast>(promise: Promise) -> Result<T, JsValue> {
    let stalled = async {
        gloo::timers::future::sleep(STALL).await;
        Err(js_sys::Error::new(&format!("nothing came for {} s", STALL.as_secs())).into())
    };
    futures_lite::future::or(settled(promise), stalled).await
}

impl Drop for Download {
    fn drop(&mut self) {
        self.abort.abort();
    }
}
