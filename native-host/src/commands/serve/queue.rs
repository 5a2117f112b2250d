//! Carries requests to the model's thread, and answers back. The model never waits for a client.

use std::pin::pin;
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use futures::future::{Either, select};
use futures::{StreamExt, stream};
use lanecast::internal::{Delivery, Delta, Endpoint, parse_json};
use lanecast::{Code, Error, Result};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::failure::{self, HttpError};
use crate::console;

/// The most bytes of a stream that wait for their reader.
const MAX_BACKLOG: u32 = 4 << 20;

/// A player reads speech no faster than it plays, and the last events of a response each repeat all of it.
const MAX_LONG_BACKLOG: u32 = 48 << 20;

/// The HTTP thread's end.
pub struct RequestQueue {
    jobs: UnboundedSender<QueuedRequest>,
    slots: Arc<Semaphore>,
    length: usize,
    fault: Arc<OnceLock<Error>>,
}

/// The model's end.
pub struct Jobs {
    jobs: UnboundedReceiver<QueuedRequest>,
    fault: Arc<OnceLock<Error>>,
}

struct QueuedRequest {
    endpoint: Endpoint,
    /// Parsed, it could take many times the memory.
    body: Vec<u8>,
    file: Option<Vec<u8>>,
    slot: OwnedSemaphorePermit,
    reply: Responder,
}

pub enum AnswerEvent {
    /// The request is valid.
    Begin(Delivery),
    /// With its share of the backlog.
    Chunk(Payload, #[expect(dead_code, reason = "held until the chunk is taken")] OwnedSemaphorePermit),
    End(Result<Value>),
}

/// A delta as it goes out, which takes far less memory than its JSON value.
pub enum Payload {
    /// `kind` is the `type` in its data, if it has one.
    Json {
        kind: String,
        data: String,
    },
    Audio(Vec<u8>),
}

pub struct Responder {
    events: UnboundedSender<AnswerEvent>,
    backlog: Arc<Semaphore>,
    limit: u32,
    overflow: Notify,
}

/// Dropping it cancels the request.
pub struct Answer(UnboundedReceiver<AnswerEvent>);

/// `length` counts the requests that run as well as those that wait.
pub fn new(length: usize) -> (RequestQueue, Jobs) {
    let (sender, receiver) = unbounded_channel();
    let fault = Arc::new(OnceLock::new());
    let queue = RequestQueue { jobs: sender, slots: Semaphore::new(length).into(), length, fault: fault.clone() };
    (queue, Jobs { jobs: receiver, fault })
}

impl RequestQueue {
    /// The number of requests in it, unless the device has failed for good.
    pub fn health(&self) -> Result<usize> {
        self.fault.get().cloned().map_or(Ok(self.length - self.slots.available_permits()), Err)
    }

    pub fn submit(&self, endpoint: Endpoint, body: Vec<u8>, file: Option<Vec<u8>>) -> Result<Answer, HttpError> {
        self.health()?;
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| {
            let message = format!("the queue is full, with {} requests; try again", self.length);
            HttpError::new(StatusCode::TOO_MANY_REQUESTS, "QUEUE_FULL", message)
        })?;
        let (events, answer) = unbounded_channel();
        let limit =
            if matches!(endpoint, Endpoint::Speech | Endpoint::Responses) { MAX_LONG_BACKLOG } else { MAX_BACKLOG };
        let reply =
            Responder { events, backlog: Semaphore::new(limit as usize).into(), limit, overflow: Notify::new() };
        // If the model is gone, the answer says so.
        _ = self.jobs.send(QueuedRequest { endpoint, body, file, slot, reply });
        Ok(Answer(answer))
    }
}

impl Answer {
    pub async fn next(&mut self) -> AnswerEvent {
        self.0.recv().await.unwrap_or_else(|| AnswerEvent::End(Err(Error::new(Code::Aborted, "the server is ending"))))
    }
}

impl Jobs {
    /// Polls all jobs together, so that the engine sees every one that could share a step.
    pub async fn run(self, answer: impl AsyncFn(Endpoint, Value, Option<Vec<u8>>, &Responder) -> Result<Value>) {
        let mut jobs = self.jobs;
        let fault = &self.fault;
        let answer = &answer;
        let run = move |QueuedRequest { endpoint, body, file, slot, reply }| async move {
            let work = async { answer(endpoint, parse(body)?, file, &reply).await };
            let outcome = reply.unless_abandoned(work).await;
            if let Err(error) = &outcome
                && error.code != Code::Aborted
                && failure::status(error.code).is_server_error()
            {
                console::say(&error.to_string());
                if matches!(error.code, Code::Gpu | Code::DeviceLost) {
                    _ = fault.set(error.clone());
                }
            }
            // First, so that the client's next request finds it free.
            drop(slot);
            _ = reply.events.send(AnswerEvent::End(outcome));
        };
        stream::poll_fn(|context| jobs.poll_recv(context)).for_each_concurrent(None, run).await;
    }
}

/// Frees the bytes before the work begins.
fn parse(body: Vec<u8>) -> Result<Value> {
    parse_json(&body)
}

impl Responder {
    pub fn begin(&self, delivery: Delivery) {
        _ = self.events.send(AnswerEvent::Begin(delivery));
    }

    pub fn send(&self, delta: Delta) {
        let payload = match delta {
            Delta::Json(json) => {
                Payload::Json { kind: json["type"].as_str().unwrap_or_default().into(), data: json.to_string() }
            }
            Delta::Audio(bytes) => Payload::Audio(bytes),
            Delta::Progress { .. } => return,
        };
        let bytes = match &payload {
            Payload::Json { data, .. } => data.len(),
            Payload::Audio(bytes) => bytes.len(),
        };
        match self.backlog.clone().try_acquire_many_owned(bytes.min(self.limit as usize) as u32) {
            Ok(share) => _ = self.events.send(AnswerEvent::Chunk(payload, share)),
            Err(_) => {
                // No later chunk may follow the gap.
                self.backlog.close();
                self.overflow.notify_one();
            }
        }
    }

    async fn unless_abandoned(&self, work: impl Future<Output = Result<Value>>) -> Result<Value> {
        let left = pin!(self.events.closed());
        let overflowed = pin!(self.overflow.notified());
        match select(select(left, overflowed), pin!(work)).await {
            Either::Right((outcome, _)) if !self.backlog.is_closed() => outcome,
            _ => Err(Error::new(Code::Aborted, format!("the client fell {} MiB behind", self.limit >> 20))),
        }
    }
}

#[test]
fn a_lost_device_fails_health_and_later_requests() {
    use futures::FutureExt;

    let (queue, jobs) = new(1);
    let mut model = pin!(jobs.run(async |_, body, _, _| match body == "lose" {
        true => Err(Error::new(Code::DeviceLost, "lost")),
        false => Err(Error::new(Code::OutOfMemory, "full")),
    }));
    let mut ask = |body: &str| {
        let answer = queue.submit(Endpoint::Chat, body.into(), None);
        model.as_mut().now_or_never();
        answer
    };
    let _answer = ask(r#""fill""#).unwrap();
    assert_eq!(queue.health().unwrap(), 0);
    let _answer = ask(r#""lose""#).unwrap();
    assert_eq!(queue.health().unwrap_err().code, Code::DeviceLost);
    assert!(ask("{}").is_err_and(|failure| failure.to_json()["error"]["code"] == "DEVICE_LOST"));
}
