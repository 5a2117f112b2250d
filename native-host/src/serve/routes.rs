//! The routes: a body in, JSON or server-sent events out.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use futures::{Stream, StreamExt, stream};
use lanecast::{Code, Endpoint, Error};
use serde_json::{Value, json};

use super::connection::lift_deadline;
use super::failure::Failure;
use super::queue::{Answer, Event, Queue};

pub const HEALTH: &str = "/health";

struct Server {
    queue: Queue,
    max_body: u64,
    timeout: Duration,
}

pub fn router(name: String, queue: Queue, max_body: u64, timeout: Duration) -> Router {
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let model = json!({"id": name, "object": "model", "created": created, "owned_by": "lanecast"});
    let models = json!({"object": "list", "data": [model]});
    let answering = |endpoint| post(move |State(server), body| answer(server, endpoint, body));
    Router::new()
        .route("/v1/chat/completions", answering(Endpoint::Chat))
        .route("/v1/completions", answering(Endpoint::Completions))
        .route("/v1/embeddings", answering(Endpoint::Embeddings))
        .route("/v1/models", get(move || async move { respond(&models) }))
        .route(HEALTH, get(health))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(lift_deadline))
        .with_state(Arc::new(Server { queue, max_body, timeout }))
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

async fn health(State(server): State<Arc<Server>>) -> Result<Response, Failure> {
    Ok(respond(&json!({"status": "ok", "requests": server.queue.health()?})))
}

async fn answer(server: Arc<Server>, endpoint: Endpoint, body: Body) -> Result<Response, Failure> {
    let body = tokio::time::timeout(server.timeout, read(body, server.max_body)).await.map_err(|_| {
        let message = format!("the body did not arrive within {:?}", server.timeout);
        Failure::new(StatusCode::REQUEST_TIMEOUT, "BODY_TOO_SLOW", message)
    })??;
    let mut answer = server.queue.submit(endpoint, body)?;
    Ok(match answer.next().await {
        Event::End(outcome) => respond(&outcome?),
        // The comments keep a stream that waits for its turn from passing for a stalled one.
        _ => Sse::new(events(answer)).keep_alive(KeepAlive::new().interval(server.timeout / 3)).into_response(),
    })
}

async fn read(body: Body, limit: u64) -> Result<Vec<u8>, Failure> {
    let check = |size: u64| match size <= limit {
        true => Ok(()),
        false => {
            let message = format!("the body has more than {limit} bytes; see --max-body");
            Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "BODY_TOO_LARGE", message))
        }
    };
    check(body.size_hint().lower())?;
    let (mut pieces, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|cause| Error::new(Code::InvalidArgument, format!("the body is broken: {cause}")))?;
        check((bytes.len() + piece.len()) as u64)?;
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes)
}

fn events(answer: Answer) -> impl Stream<Item = Result<sse::Event, Infallible>> {
    let until_end = stream::unfold(Some(answer), |answer| async {
        let mut answer = answer?;
        match answer.next().await {
            Event::Chunk(chunk, _) => Some((chunk, Some(answer))),
            Event::End(Err(error)) => Some((Failure::from(error).to_json(), None)),
            Event::End(Ok(_)) | Event::Stream => None,
        }
    });
    until_end.chain(stream::iter(["[DONE]".to_owned()])).map(|data| Ok(sse::Event::default().data(data)))
}
