//! Gets the chunks of one file, from the cache or else from the server, checking every reply.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use futures::lock::Mutex;
use lanecast_base::{Code, Result, ensure, error};

use super::tally::Tally;
use super::{Client, FileAbout, FileChunk};
use crate::source::cache::{self, CHUNK};
use crate::source::http::{HttpRequest, HttpResponse};
use crate::source::retry::{RequestFailure, retrying};

/// Of a file that can be neither cached nor asked for by range.
const MOST_CHUNKS_HELD: usize = (1 << 30) / CHUNK as usize;

pub struct Origin {
    pub client: Rc<Client>,
    request: HttpRequest,
    pub name: String,
    pub folder: String,
    version: String,
    /// The version that the cache has, and keeps until this one has loaded.
    earlier: Option<String>,
    size: OnceCell<u64>,
    /// A digest of the one that the replies with its bytes have.
    validator: OnceCell<String>,
    /// As `Response::hub_tag`.
    pub tag: OnceCell<String>,
    has_changed: Cell<bool>,
    /// Until a range has been honoured, requests take turns: each might bring the whole file.
    honours_ranges: Cell<bool>,
    turn: Mutex<()>,
    /// Chunks of a whole-file reply that the store refused.
    uncached: RefCell<HashMap<u64, FileChunk>>,
    tally: Tally,
}

impl Origin {
    /// `known` is what the cache says of this version.
    pub fn new(
        client: Rc<Client>,
        request: HttpRequest,
        folder: String,
        version: String,
        known: Option<&FileAbout>,
        earlier: Option<String>,
    ) -> Self {
        Self {
            tally: Tally::new(client.host.reporter.clone()),
            client,
            name: request.public_url(),
            folder,
            request,
            version,
            earlier,
            size: known.and_then(|about| about.size).map(OnceCell::from).unwrap_or_default(),
            validator: known.and_then(|about| about.validator.clone()).map(OnceCell::from).unwrap_or_default(),
            tag: known.and_then(|about| about.tag.clone()).map(OnceCell::from).unwrap_or_default(),
            has_changed: Cell::new(false),
            honours_ranges: Cell::new(false),
            turn: Mutex::new(()),
            uncached: RefCell::default(),
        }
    }

    /// Known once the file is open.
    pub fn size(&self) -> Option<u64> {
        self.size.get().copied()
    }

    pub fn path(&self, index: u64) -> String {
        format!("{}/{}-{index}", self.folder, self.version)
    }

    /// A mirror may tell it only in reply to `HEAD`. Without an answer, the file goes unchecked.
    pub async fn ask_for_tag(&self) {
        let response = self.client.host.http.send(&HttpRequest { head: true, ..self.request.clone() }).await;
        if let Some(tag) = response.as_ref().ok().and_then(HttpResponse::hub_tag) {
            _ = self.tag.set(tag.into());
        }
    }

    /// Learns the size by fetching the first chunk.
    pub async fn discover(&self, length_hint: Option<u64>) -> Result<()> {
        self.client.remember(self.path(0), self.download(0, length_hint).await?);
        match &self.earlier {
            Some(earlier) => self.client.cache.keep_versions(&self.folder, &[earlier, &self.version]).await,
            None => self.record(None).await,
        }
        Ok(())
    }

    /// Makes this the version that the cache has.
    pub async fn record(&self, sha256: Option<String>) {
        let version = self.version.clone();
        let size = self.size();
        let validator = self.validator.get().cloned();
        let tag = self.tag.get().cloned();
        let about = FileAbout { version, size, validator, tag, sha256, ..self.client.absence(&self.request) };
        self.client.cache.set_about(&self.folder, &about).await;
        self.client.cache.keep_versions(&self.folder, &[&self.version]).await;
    }

    pub async fn keep(&self) {
        self.client.host.reporter.finish();
        // A loaded model keeps its files, for an adapter that may come later.
        self.client.recent.take();
        if self.earlier.is_some() {
            self.record(None).await;
        }
    }

    pub async fn forget(&self) {
        match &self.earlier {
            Some(earlier) => self.client.cache.keep_versions(&self.folder, &[earlier]).await,
            None => _ = self.client.cache.remove(&self.folder).await,
        }
    }

    pub async fn chunk(self: Rc<Self>, index: u64) -> Result<FileChunk> {
        if let Some(chunk) = self.stored(index).await {
            return Ok(chunk);
        }
        let _turn = Some(self.turn.lock().await).filter(|_| !self.honours_ranges.get());
        let _lock = self.client.cache.lock(&self.path(index)).await;
        match self.stored(index).await {
            Some(chunk) => Ok(chunk),
            None => self.download(index, None).await,
        }
    }

    async fn stored(&self, index: u64) -> Option<FileChunk> {
        let held = self.uncached.borrow().get(&index).cloned();
        let is_whole = |data: &Vec<u8>| data.len() as u64 == self.range(index).end - index * CHUNK;
        let chunk = match held {
            Some(chunk) => chunk,
            None => Rc::new(self.client.cache.get(&self.path(index)).await.filter(is_whole)?),
        };
        self.tally.expect(self.size()?);
        self.tally.complete(index, chunk.len());
        Some(chunk)
    }

    /// Tells whether the cache took it. The model's name goes first, so that a download that is cut short, or removed
    /// while it runs, is listed under that.
    async fn store(&self, index: u64, chunk: &[u8]) -> bool {
        let Client { cache, model, .. } = &*self.client;
        self.tally.complete(index, 0);
        cache.name(&self.folder, model).await;
        cache.put(&self.path(index), chunk).await
    }

    fn range(&self, index: u64) -> Range<u64> {
        index * CHUNK..((index + 1) * CHUNK).min(self.size().unwrap_or(u64::MAX))
    }

    /// A reply that breaks off is followed by a request for the rest, for as long as each brings something.
    async fn download(&self, index: u64, length_hint: Option<u64>) -> Result<FileChunk> {
        let mut data = Vec::new();
        loop {
            let before = data.len();
            let attempt = async || match self.attempt(index, length_hint, &mut data).await {
                Err(failure) if failure.error.code == Code::Network && data.len() > before => Ok(None),
                outcome => outcome.map(Some),
            };
            let outcome = retrying(&self.client.host, attempt).await;
            if self.has_changed.get() {
                self.forget().await;
                return Err(self.change().error);
            }
            if let Some(chunk) = outcome? {
                return Ok(chunk);
            }
        }
    }

    async fn send(&self, range: Range<u64>) -> Result<HttpResponse> {
        self.client.host.http.send(&HttpRequest { range: Some(range), ..self.request.clone() }).await
    }

    /// `data` has what earlier attempts brought of the chunk.
    async fn attempt(
        &self,
        index: u64,
        length_hint: Option<u64>,
        data: &mut Vec<u8>,
    ) -> Result<FileChunk, RequestFailure> {
        let start = index * CHUNK + data.len() as u64;
        let mut response = self.send(start..self.range(index).end).await?;
        if response.status == 416 {
            // This server refuses a range that runs past the end, or the file has shrunk.
            if let Some(size) = response.content_range().1.or(length_hint) {
                self.settle(&self.size, size)?;
            }
            if self.size() == Some(0) {
                return Ok(FileChunk::default());
            }
            response = self.send(start..self.range(index).end).await?;
        }
        if !matches!(response.status, 200 | 206) {
            return Err(RequestFailure::refusal(&self.request, &response));
        }
        // A commit cannot change, though the servers behind the Hub may tag it differently.
        if !self.client.is_immutable {
            self.settle(&self.validator, cache::digest(response.validator()))?;
        }
        if response.status == 200 {
            return self.accept_whole(response, index).await;
        }
        self.honours_ranges.set(true);
        self.accept_part(response, start, length_hint, data).await?;
        let chunk = std::mem::take(data);
        self.store(index, &chunk).await;
        Ok(Rc::new(chunk))
    }

    async fn accept_part(
        &self,
        mut response: HttpResponse,
        start: u64,
        length_hint: Option<u64>,
        data: &mut Vec<u8>,
    ) -> Result<(), RequestFailure> {
        let name = &self.name;
        let index = start / CHUNK;
        let (first, size) = response.content_range();
        if first.is_some_and(|first| first != start) {
            return Err(error!(Network, "{name} sent another range than was asked for").into());
        }
        // Across origins Content-Range may be hidden. A reply that is shorter than was asked for ends the file.
        let end = response.content_length().map(|length| start + length);
        let size = match size.or(self.size()).or(end.filter(|&end| end < CHUNK)) {
            Some(size) => size,
            None => self.measure(length_hint).await?,
        };
        self.settle(&self.size, size)?;
        let wanted = self.range(index).end;
        if end.is_some_and(|end| end > wanted) {
            return Err(error!(Network, "{name} sent more bytes than were asked for").into());
        }
        let wanted = (wanted - index * CHUNK) as usize;
        data.reserve_exact(wanted - data.len());
        self.tally.expect(size);
        let filled = self.tally.fill(&mut *response.body, index, data, wanted).await;
        // Whatever went wrong after the last byte does not matter.
        filled.or_else(|error| if data.len() < wanted { Err(error) } else { Ok(()) })?;
        self.refuse_page(index, data)?;
        match data.len() {
            got if got == wanted => Ok(()),
            got => Err(error!(Network, "{name} sent {got} bytes where {wanted} were asked for").into()),
        }
    }

    /// The size, as the length of a reply to a range that has no end to speak of. The hint is a last resort: some
    /// servers give the compressed length for HEAD.
    async fn measure(&self, length_hint: Option<u64>) -> Result<u64> {
        let response = self.send(0..1 << 53).await?;
        let size = response.content_length().filter(|_| response.status == 206);
        size.or(length_hint.filter(|_| matches!(response.status, 206 | 416))).ok_or_else(|| {
            error!(Network, "{} does not tell its size; expose its Content-Range header to this origin", self.name)
        })
    }

    /// The server ignores ranges: take the whole file now, so that it is downloaded only once.
    async fn accept_whole(&self, mut response: HttpResponse, wanted: u64) -> Result<FileChunk, RequestFailure> {
        let mut size = 0;
        let mut found = FileChunk::default();
        self.tally.expect(response.content_length().unwrap_or(0));
        for index in 0.. {
            let mut data = Vec::with_capacity(CHUNK as usize);
            self.tally.fill(&mut *response.body, index, &mut data, CHUNK as usize).await?;
            self.refuse_page(index, &data)?;
            let chunk = Rc::new(data);
            size += chunk.len() as u64;
            if !chunk.is_empty() && !self.store(index, &chunk).await {
                self.hold(index, chunk.clone())?;
            }
            if index == wanted {
                found = chunk.clone();
            }
            if (chunk.len() as u64) < CHUNK {
                break;
            }
        }
        self.settle(&self.size, size)?;
        Ok(found)
    }

    fn hold(&self, index: u64, chunk: FileChunk) -> Result<()> {
        let mut held = self.uncached.borrow_mut();
        ensure!(
            held.len() < MOST_CHUNKS_HELD,
            OutOfMemory,
            "{} is over 1 GiB, its server ignores ranges, and it cannot be cached",
            self.name
        );
        held.insert(index, chunk);
        Ok(())
    }

    /// Records a fact about the file, which every later reply must repeat.
    fn settle<T: PartialEq + Clone>(&self, fact: &OnceCell<T>, seen: T) -> Result<(), RequestFailure> {
        self.has_changed.update(|changed| changed || *fact.get_or_init(|| seen.clone()) != seen);
        if self.has_changed.get() { Err(self.change()) } else { Ok(()) }
    }

    fn change(&self) -> RequestFailure {
        RequestFailure::lasting(error!(Network, "{} changed while it was loading; load it again", self.name))
    }

    /// Development servers answer for a missing file with their front page.
    fn refuse_page(&self, index: u64, data: &[u8]) -> Result<()> {
        ensure!(index > 0 || !is_html(data), NotFound, "{} is an HTML page, not the file", self.name);
        Ok(())
    }
}

fn is_html(data: &[u8]) -> bool {
    let starts = |tag: &str| {
        data.trim_ascii_start().get(..tag.len()).is_some_and(|start| start.eq_ignore_ascii_case(tag.as_bytes()))
    };
    starts("<!doctype html") || starts("<html")
}
