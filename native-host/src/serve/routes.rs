//! The routes: a body in, and out JSON, text, sound or server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{Stream, StreamExt, stream};
use lanecast::{Code, Endpoint, Error, Shape};
use serde_json::{Value, json};

use super::connection::lift_deadline;
use super::failure::Failure;
use super::form;
use super::queue::{Answer, Event, Queue};
use super::uploads::Uploads;

pub const HEALTH: &str = "/health";

struct Server {
    queue: Queue,
    uploads: Uploads,
    model: Value,
    timeout: Duration,
}

pub fn router(name: String, queue: Queue, max_body: u64, timeout: Duration) -> Router {
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let model = json!({"id": name, "object": "model", "created": created, "owned_by": "lanecast"});
    let models = json!({"object": "list", "data": [model]});
    let answering = |endpoint| post(move |State(server), headers, body| answer(server, endpoint, headers, body));
    Router::new()
        .route("/v1/chat/completions", answering(Endpoint::Chat))
        .route("/v1/responses", answering(Endpoint::Responses))
        .route("/v1/completions", answering(Endpoint::Completions))
        .route("/v1/embeddings", answering(Endpoint::Embeddings))
        .route("/v1/audio/transcriptions", answering(Endpoint::Transcriptions))
        .route("/v1/audio/translations", answering(Endpoint::Translations))
        .route("/v1/audio/speech", answering(Endpoint::Speech))
        .route("/v1/models", get(move || async move { respond(&models) }))
        .route("/v1/models/{*id}", get(retrieve))
        .route(HEALTH, get(health))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(lift_deadline))
        .with_state(Arc::new(Server { queue, uploads: Uploads::new(max_body, timeout), model, timeout }))
}

fn respond(body: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

async fn no_route(uri: Uri) -> Failure {
    Failure::new(StatusCode::NOT_FOUND, Code::NotFound, format!("{} is not a route of this server", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> Failure {
    let message = format!("{} does not take {method}", uri.path());
    Failure::new(StatusCode::METHOD_NOT_ALLOWED, Code::InvalidArgument, message)
}

async fn retrieve(State(server): State<Arc<Server>>, id: Result<Path<String>, PathRejection>) -> Response {
    if id.is_ok_and(|id| server.model["id"] == *id) {
        return respond(&server.model);
    }
    let message = format!("the only model here is {}", server.model["id"]);
    Failure::new(StatusCode::NOT_FOUND, Code::NotFound, message).into_response()
}

async fn health(State(server): State<Arc<Server>>) -> Result<Response, Failure> {
    Ok(respond(&json!({"status": "ok", "requests": server.queue.health()?})))
}

async fn answer(server: Arc<Server>, endpoint: Endpoint, headers: HeaderMap, body: Body) -> Result<Response, Failure> {
    let body = server.uploads.read(body).await?;
    let (body, file) = match endpoint {
        Endpoint::Transcriptions | Endpoint::Translations => {
            form::read(headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default(), body).await?
        }
        _ => (body, None),
    };
    let mut answer = server.queue.submit(endpoint, body, file)?;
    let last = match answer.next().await {
        // The comments keep a stream that waits for its turn from passing for a stalled one.
        Event::Begin(Shape::Events) => {
            let events = match endpoint {
                Endpoint::Responses => named_events(answer).left_stream(),
                _ => events(answer).right_stream(),
            };
            return Ok(Sse::new(events.map(Ok::<_, Infallible>))
                .keep_alive(KeepAlive::new().interval(server.timeout / 3))
                .into_response());
        }
        Event::Begin(Shape::Audio(kind)) => {
            return Ok(([(CONTENT_TYPE, kind)], Body::from_stream(audio(answer))).into_response());
        }
        Event::Begin(Shape::Whole) => answer.next().await,
        refusal => refusal,
    };
    let Event::End(outcome) = last else { return Err(Error::new(Code::Internal, "a whole answer had chunks").into()) };
    Ok(match outcome? {
        Value::String(text) => ([(X_CONTENT_TYPE_OPTIONS, "nosniff")], text).into_response(),
        json => respond(&json),
    })
}

/// A failure is the last.
fn chunks(answer: Answer) -> impl Stream<Item = Result<String, Failure>> {
    stream::try_unfold(answer, |mut answer| async {
        match answer.next().await {
            Event::Chunk(chunk, _) => Ok(Some((chunk, answer))),
            Event::End(Err(error)) => Err(error.into()),
            Event::End(Ok(_)) | Event::Begin(_) => Ok(None),
        }
    })
}

fn events(answer: Answer) -> impl Stream<Item = sse::Event> {
    let data = chunks(answer).map(|chunk| chunk.unwrap_or_else(|failure| failure.to_json().to_string()));
    data.chain(stream::iter(["[DONE]".to_owned()])).map(|data| sse::Event::default().data(data))
}

/// Those of a response are named by their type, and no `[DONE]` follows them.
fn named_events(answer: Answer) -> impl Stream<Item = sse::Event> {
    chunks(answer).enumerate().map(|(number, chunk)| {
        let event = match chunk {
            Ok(chunk) => serde_json::from_str(&chunk).unwrap_or_default(),
            Err(failure) => failure.to_event(number),
        };
        sse::Event::default().event(event["type"].as_str().unwrap_or_default()).data(event.to_string())
    })
}

/// A failure on the way breaks the connection, so that what has come cannot pass for the whole.
fn audio(answer: Answer) -> impl Stream<Item = Result<Vec<u8>, Error>> {
    stream::try_unfold(answer, |mut answer| async {
        match answer.next().await {
            Event::Chunk(chunk, _) => {
                let chunk: Value = serde_json::from_str(&chunk).unwrap_or_default();
                Ok(Some((
                    BASE64_STANDARD.decode(chunk["audio"].as_str().unwrap_or_default()).unwrap_or_default(),
                    answer,
                )))
            }
            Event::End(Err(error)) => Err(error),
            Event::End(Ok(_)) | Event::Begin(_) => Ok(None),
        }
    })
}
