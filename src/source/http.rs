//! The HTTP that a platform provides, and the retries on top of it.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;

use crate::error::{Code, Error, Result, error};

#[derive(Clone, Debug)]
pub struct Request {
    pub url: String,
    /// `HEAD` rather than `GET`.
    pub head: bool,
    pub range: Option<Range<u64>>,
    /// A bearer token. It must not follow a redirect to another origin.
    pub token: Option<String>,
}

impl Request {
    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let range = self.range.as_ref().map(|range| ("range", format!("bytes={}-{}", range.start, range.end - 1)));
        let token = self.token.as_ref().map(|token| ("authorization", format!("Bearer {token}")));
        range.into_iter().chain(token).collect()
    }

    /// The address without credentials or query, where secrets live.
    pub fn public_url(&self) -> String {
        super::url::public(&self.url)
    }
}

pub struct Response {
    pub status: u16,
    /// With lower-case names. Across origins a browser hides most of them.
    pub headers: Vec<(String, String)>,
    pub body: Box<dyn Body>,
}

#[async_trait(?Send)]
pub trait Body {
    /// The next `limit` bytes, or fewer at the end.
    async fn read(&mut self, limit: usize) -> Result<Vec<u8>>;
}

#[async_trait(?Send)]
pub trait Http {
    /// Follows redirects. Any status is a response; only no answer at all is an error.
    async fn send(&self, request: &Request) -> Result<Response>;

    async fn sleep(&self, duration: Duration);
}

impl Response {
    fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// What changes when the file does, as far as the server tells.
    pub(super) fn validator(&self) -> &str {
        self.header("etag").or(self.header("last-modified")).unwrap_or_default()
    }

    pub(super) fn content_length(&self) -> Option<u64> {
        self.header("content-length")?.parse().ok()
    }

    /// The first byte of a partial reply and the size of the whole, each where it is given.
    pub(super) fn content_range(&self) -> (Option<u64>, Option<u64>) {
        let parts = self.header("content-range").and_then(|value| value.strip_prefix("bytes ")?.split_once('/'));
        let (range, size) = parts.unwrap_or_default();
        (range.split('-').next().and_then(|first| first.parse().ok()), size.parse().ok())
    }

    /// The error for a status that the caller has no use for.
    pub(super) fn refusal(&self, request: &Request) -> Error {
        let (url, status) = (request.public_url(), self.status);
        match status {
            404 | 410 => error!(NotFound, "{url} was not found (HTTP {status})"),
            401 | 403 => error!(NotFound, "{url} does not exist or needs an access token (HTTP {status})"),
            _ => error!(Network, "{url} answered HTTP {status}"),
        }
    }
}

/// Runs `attempt` again, after a growing pause, while it fails for the network's sake.
pub(super) async fn retrying<T>(http: &dyn Http, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    for milliseconds in [200, 800, 3200] {
        match attempt().await {
            Err(error) if error.code == Code::Network => http.sleep(Duration::from_millis(milliseconds)).await,
            outcome => return outcome,
        }
    }
    attempt().await
}
