//! The routes: a body in, and out JSON, text, sound or server-sent events.

use std::convert::Infallible;
use std::future::ready;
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
use futures::{Stream, StreamExt, TryStreamExt, stream};
use lanecast::internal::{Delivery, Endpoint};
use lanecast::{Code, Error};
use serde_json::{Value, json};

use super::connection::lift_deadline;
use super::failure::HttpError;
use super::form;
use super::queue::{Answer, AnswerEvent, Payload, RequestQueue};
use super::uploads::Uploads;

pub const HEALTH: &str = "/health";

struct ServerState {
    queue: RequestQueue,
    uploads: Uploads,
    model: Value,
    timeout: Duration,
}

pub fn router(name: String, queue: RequestQueue, max_body: u64, timeout: Duration) -> Router {
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let model = json!({"id": name, "object": "model", "created": created, "owned_by": "lanecast"});
    let models = json!({"object": "list", "data": [model]});
    let answering = |endpoint| post(move |State(server), headers, body| answer(server, endpoint, headers, body));
    Router::new()
        .route("/v1/chat/completions", answering(Endpoint::Chat))
        .route("/v1/responses", answering(Endpoint::Responses))
        .route("/v1/completions", answering(Endpoint::Completions))
        .route("/v1/prefill", answering(Endpoint::Prefill))
        .route("/v1/embeddings", answering(Endpoint::Embeddings))
        .route("/v1/rerank", answering(Endpoint::Rerank))
        .route("/v1/classify", answering(Endpoint::Classify))
        .route("/v1/audio/transcriptions", answering(Endpoint::Transcriptions))
        .route("/v1/audio/translations", answering(Endpoint::Translations))
        .route("/v1/audio/speech", answering(Endpoint::Speech))
        .route("/v1/models", get(move || async move { respond(&models) }))
        .route("/v1/models/{*id}", get(retrieve))
        .route(HEALTH, get(health))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(lift_deadline))
        .with_state(Arc::new(ServerState { queue, uploads: Uploads::new(max_body, timeout), model, timeout }))
}

fn respond(body: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

async fn no_route(uri: Uri) -> HttpError {
    HttpError::new(StatusCode::NOT_FOUND, Code::NotFound, format!("{} is not a route of this server", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> HttpError {
    let message = format!("{} does not take {method}", uri.path());
    HttpError::new(StatusCode::METHOD_NOT_ALLOWED, Code::InvalidArgument, message)
}

async fn retrieve(State(server): State<Arc<ServerState>>, id: Result<Path<String>, PathRejection>) -> Response {
    if id.is_ok_and(|id| server.model["id"] == *id) {
        return respond(&server.model);
    }
    let message = format!("the only model here is {}", server.model["id"]);
    HttpError::new(StatusCode::NOT_FOUND, Code::NotFound, message).into_response()
}

async fn health(State(server): State<Arc<ServerState>>) -> Result<Response, HttpError> {
    Ok(respond(&json!({"status": "ok", "requests": server.queue.health()?})))
}

async fn answer(
    server: Arc<ServerState>,
    endpoint: Endpoint,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, HttpError> {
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
        AnswerEvent::Begin(Delivery::Events) => {
            let events = match endpoint {
                Endpoint::Responses => named_events(answer).left_stream(),
                _ => events(answer).right_stream(),
            };
            return Ok(Sse::new(events.map(Ok::<_, Infallible>))
                .keep_alive(KeepAlive::new().interval(server.timeout / 3))
                .into_response());
        }
        AnswerEvent::Begin(Delivery::Audio(kind)) => {
            return Ok(([(CONTENT_TYPE, kind)], Body::from_stream(audio(answer))).into_response());
        }
        AnswerEvent::Begin(Delivery::Whole) => answer.next().await,
        refusal => refusal,
    };
    let AnswerEvent::End(outcome) = last else {
        return Err(Error::new(Code::Internal, "a whole answer had chunks").into());
    };
    Ok(match outcome? {
        Value::String(text) => ([(X_CONTENT_TYPE_OPTIONS, "nosniff")], text).into_response(),
        json => respond(&json),
    })
}

/// A failure is the last.
fn payloads(answer: Answer) -> impl Stream<Item = Result<Payload, Error>> {
    stream::try_unfold(answer, |mut answer| async {
        match answer.next().await {
            AnswerEvent::Chunk(payload, _) => Ok(Some((payload, answer))),
            AnswerEvent::End(Err(error)) => Err(error),
            AnswerEvent::End(Ok(_)) | AnswerEvent::Begin(_) => Ok(None),
        }
    })
}

/// Each with its type.
fn json_chunks(answer: Answer) -> impl Stream<Item = Result<(String, String), HttpError>> {
    let json = |payload| if let Payload::Json { kind, data } = payload { Some((kind, data)) } else { None };
    payloads(answer).try_filter_map(move |payload| ready(Ok(json(payload)))).err_into()
}

fn events(answer: Answer) -> impl Stream<Item = sse::Event> {
    let data = json_chunks(answer).map(|chunk| match chunk {
        Ok((_, data)) => data,
        Err(failure) => failure.to_json().to_string(),
    });
    data.chain(stream::iter(["[DONE]".to_owned()])).map(|data| sse::Event::default().data(data))
}

/// Those of a response are named by their type, and no `[DONE]` follows them.
fn named_events(answer: Answer) -> impl Stream<Item = sse::Event> {
    json_chunks(answer).enumerate().map(|(number, chunk)| {
        let (kind, data) = chunk.unwrap_or_else(|failure| ("error".into(), failure.to_event(number).to_string()));
        sse::Event::default().event(kind).data(data)
    })
}

/// A failure on the way breaks the connection, so that what has come cannot pass for the whole.
fn audio(answer: Answer) -> impl Stream<Item = Result<Vec<u8>, Error>> {
    let audio = |payload| if let Payload::Audio(bytes) = payload { Some(bytes) } else { None };
    payloads(answer).try_filter_map(move |payload| ready(Ok(audio(payload))))
}
