//! The CPU backend's threads, and its share of the one that it is called on.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::num::NonZeroUsize;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use futures_lite::future::or;
use js_sys::Promise;
use lanecast_backend::threads::{Work, Workers};
use lanecast_base::{Result, error};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;
use web_time::Instant;

#[wasm_bindgen(raw_module = "../threads.js")]
extern "C" {
    #[wasm_bindgen(js_name = hasRelaxedSimd)]
    fn has_relaxed_simd() -> bool;

    #[wasm_bindgen(js_name = threadCount)]
    fn thread_count(exports: JsValue, asked: Option<usize>) -> usize;

    #[wasm_bindgen(js_name = startThreads)]
    fn start_threads(module: JsValue, exports: JsValue, stacks: &[usize]) -> Sharer;

    fn pause() -> Promise;
}

#[wasm_bindgen]
extern "C" {
    /// A function of the fields of `Work`.
    type Sharer;

    #[wasm_bindgen(method)]
    fn call(
        this: &Sharer,
        receiver: u32,
        runner: usize,
        job: usize,
        first: usize,
        count: usize,
        scratch: usize,
        pitch: usize,
    );
}

thread_local! {
    /// It counts until the threads have been started.
    pub static ASKED: Cell<Option<NonZeroUsize>> = const { Cell::new(None) };
    static SHARER: RefCell<Option<Sharer>> = const { RefCell::new(None) };
    /// When the event loop last had a turn.
    static RESUMED: Cell<Option<Instant>> = const { Cell::new(None) };
}

pub struct WebWorkers;

#[async_trait(?Send)]
impl Workers for WebWorkers {
    fn has_relaxed_simd(&self) -> bool {
        has_relaxed_simd()
    }

    fn wanted(&self) -> usize {
        thread_count(wasm_bindgen::exports(), ASKED.get().map(usize::from))
    }

    async fn start(&self, part: &str, stacks: &[usize]) -> Result<()> {
        SHARER.set(Some(start_threads(super::parts::fetch(part).await?, wasm_bindgen::exports(), stacks)));
        Ok(())
    }

    fn share(&self, &Work { runner, job, first, count, scratch, pitch }: &Work) -> bool {
        let share = |it: &Sharer| it.call(0, runner as usize, job.addr(), first, count, scratch.addr(), pitch);
        SHARER.with_borrow(|sharer| sharer.as_ref().map(share).is_some())
    }
}

/// Ends the work when `cancel` settles.
pub async fn unless<T>(cancel: Promise, work: impl Future<Output = Result<T>>) -> Result<T> {
    let cancelled = async {
        _ = JsFuture::from(cancel).await;
        Err(error!(Aborted, "the call was aborted"))
    };
    or(cancelled, work).await
}

/// The CPU backend never waits for the browser, so without these pauses no event would be handled. All calls keep to
/// one clock, or else a row of short ones would never pause.
pub async fn sharing_the_thread<T>(is_on_cpu: bool, work: impl Future<Output = T>) -> T {
    const TURN: Duration = Duration::from_millis(30);
    let mut work = pin!(work);
    loop {
        let turn = poll_fn(|context| match !is_on_cpu || RESUMED.get().is_some_and(|it| it.elapsed() < TURN) {
            true => work.as_mut().poll(context).map(Some),
            false => Poll::Ready(None),
        });
        if let Some(outcome) = turn.await {
            return outcome;
        }
        _ = JsFuture::from(pause()).await;
        RESUMED.set(Some(Instant::now()));
    }
}
