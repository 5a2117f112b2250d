//! Files on a server: fetched in chunks, a few ahead of the reader, and kept in the cache.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use futures::future::{FutureExt, LocalBoxFuture, Shared};
use serde::{Deserialize, Serialize};

use super::cache::{self, CHUNK, Cache};
use super::http::{Request, Response, retrying};
use super::{File, Host, Http};
use crate::error::{Code, Result, bail, ensure, error};

/// These two bound a load's memory, which in wasm never shrinks again.
const CHUNKS_AHEAD: usize = 2;
const CHUNKS_KEPT: usize = 3;

type Chunk = Rc<Vec<u8>>;
type Fetch = Shared<LocalBoxFuture<'static, Result<Chunk>>>;

/// What the files of one load share.
pub struct Client {
    pub http: Rc<dyn Http>,
    pub cache: Cache,
    /// The chunks read last, by cache path, newest first.
    recent: RefCell<VecDeque<(String, Chunk)>>,
}

/// One version of one file.
#[derive(Clone, Serialize, Deserialize)]
struct About {
    url: String,
    /// A digest of whatever the server changes when the file changes.
    version: String,
    /// `None` records that there is no such file.
    size: Option<u64>,
}

impl Client {
    pub fn new(host: &Host) -> Rc<Self> {
        let cache = Cache::new(host.store.clone(), host.reporter.clone());
        Rc::new(Self { http: host.http.clone(), cache, recent: RefCell::default() })
    }

    /// Opens the file at `request`. One that is `immutable` is not checked against the server once cached.
    pub async fn open(self: &Rc<Self>, request: Request, immutable: bool) -> Result<Option<Rc<dyn File>>> {
        let folder = cache::folder_of(&request.url);
        let cached: Option<About> = self.cache.about(&folder).await;
        let probe = match (immutable, &cached) {
            (true, _) => Probe::default(),
            (false, None) => retrying(&*self.http, async || self.probe(&request).await).await?,
            // With no answer from the server, the cached version serves.
            (false, Some(about)) => self.probe(&request).await.unwrap_or_else(|_| Probe::of(about)),
        };
        let current = cached.filter(|about| about.version == probe.version);
        let origin = Rc::new(Origin {
            client: self.clone(),
            name: request.public_url(),
            request,
            folder,
            version: probe.version.clone(),
            size: Cell::new(current.as_ref().and_then(|about| about.size)),
            validator: RefCell::default(),
            uncached: RefCell::default(),
        });
        if current.is_none() {
            self.cache.remove(&origin.folder).await;
            if !probe.absent {
                origin.discover(probe.length).await?;
            }
            let about = About { url: origin.name.clone(), version: probe.version, size: origin.size.get() };
            self.cache.set_about(&origin.folder, &about).await;
        }
        let file =
            |size| RemoteFile { origin: origin.clone(), size, expected: RefCell::default(), ahead: RefCell::default() };
        Ok(origin.size.get().map(|size| Rc::new(file(size)) as Rc<dyn File>))
    }

    async fn probe(&self, request: &Request) -> Result<Probe> {
        let mut response = self.http.send(&Request { head: true, ..request.clone() }).await?;
        let mut length = response.content_length();
        if !matches!(response.status, 200 | 404 | 410) {
            // Signed addresses and simple servers refuse HEAD.
            response = self.http.send(&Request { range: Some(0..1), ..request.clone() }).await?;
            length = if response.status == 200 { response.content_length() } else { response.content_range().1 };
        }
        match response.status {
            200 | 206 | 416 => {
                let version = cache::digest(&format!("{} {}", validator(&response), length.unwrap_or(0)));
                Ok(Probe { version, length, absent: false })
            }
            _ if response.refusal(request).code == Code::NotFound => {
                Ok(Probe { version: "absent".into(), length: None, absent: true })
            }
            _ => Err(response.refusal(request)),
        }
    }

    fn remember(&self, path: String, chunk: Chunk) {
        let mut recent = self.recent.borrow_mut();
        recent.retain(|(other, _)| *other != path);
        recent.truncate(CHUNKS_KEPT - 1);
        recent.push_front((path, chunk));
    }

    fn recall(&self, path: &str) -> Option<Chunk> {
        self.recent.borrow().iter().find(|(other, _)| other == path).map(|(_, chunk)| chunk.clone())
    }
}

#[derive(Default)]
struct Probe {
    version: String,
    /// Only a hint: some servers give the compressed length.
    length: Option<u64>,
    absent: bool,
}

impl Probe {
    fn of(about: &About) -> Self {
        Self { version: about.version.clone(), length: about.size, absent: about.size.is_none() }
    }
}

fn validator(response: &Response) -> &str {
    response.header("etag").or(response.header("last-modified")).unwrap_or_default()
}

/// Gets the chunks of one file, from the cache or else from the server.
struct Origin {
    client: Rc<Client>,
    request: Request,
    name: String,
    folder: String,
    version: String,
    size: Cell<Option<u64>>,
    /// Of the first partial reply; later ones must agree.
    validator: RefCell<Option<String>>,
    /// Chunks of a whole-file reply that the store refused, and that cannot be asked for by range.
    uncached: RefCell<HashMap<u64, Chunk>>,
}

impl Origin {
    fn path(&self, index: u64) -> String {
        format!("{}/{}-{index}", self.folder, self.version)
    }

    /// Learns the size, if the file exists, by fetching its first chunk.
    async fn discover(&self, length_hint: Option<u64>) -> Result<()> {
        match self.download(0, length_hint).await {
            Ok(chunk) => self.client.remember(self.path(0), chunk),
            Err(error) if error.code == Code::NotFound => self.size.set(None),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn chunk(self: Rc<Self>, index: u64) -> Result<Chunk> {
        if let Some(chunk) = self.uncached.borrow().get(&index) {
            return Ok(chunk.clone());
        }
        match self.client.cache.get(&self.path(index)).await {
            Some(data) if data.len() as u64 == self.range(index).end - index * CHUNK => Ok(Rc::new(data)),
            _ => self.download(index, None).await,
        }
    }

    fn range(&self, index: u64) -> Range<u64> {
        index * CHUNK..((index + 1) * CHUNK).min(self.size.get().unwrap_or(u64::MAX))
    }

    async fn download(&self, index: u64, length_hint: Option<u64>) -> Result<Chunk> {
        let send =
            async || self.client.http.send(&Request { range: Some(self.range(index)), ..self.request.clone() }).await;
        retrying(&*self.client.http, async || {
            let mut response = send().await?;
            if response.status == 416 && self.size.get().is_none() {
                // This server refuses a range that runs past the end.
                self.size.set(response.content_range().1.or(length_hint));
                if self.size.get() == Some(0) {
                    return Ok(Chunk::default());
                }
                response = send().await?;
            }
            match response.status {
                206 => self.accept_part(response, index, length_hint).await,
                200 => self.accept_whole(response, index).await,
                _ => Err(response.refusal(&self.request)),
            }
        })
        .await
    }

    async fn accept_part(&self, mut response: Response, index: u64, length_hint: Option<u64>) -> Result<Chunk> {
        let (name, start) = (&self.name, index * CHUNK);
        let (first, size) = response.content_range();
        ensure!(first.is_none_or(|first| first == start), Network, "{name} sent another range than was asked for");
        let unchanged =
            *self.validator.borrow_mut().get_or_insert_with(|| validator(&response).into()) == validator(&response);
        ensure!(unchanged, Network, "{name} changed while it was loading; load it again");

        let data = response.body.read(CHUNK as usize).await?;
        self.refuse_page(index, &data)?;
        let short = Some(data.len() as u64).filter(|&length| length < CHUNK);
        let Some(size) = size.or(self.size.get()).or(short).or(length_hint) else {
            bail!(Network, "{name} does not tell its size; expose its Content-Range header to this origin");
        };
        self.settle_size(size)?;
        let (got, wanted) = (data.len() as u64, self.range(index).end - start);
        ensure!(got == wanted, Network, "{name} sent {got} bytes where {wanted} were asked for");
        self.client.cache.put(&self.path(index), &data).await;
        Ok(Rc::new(data))
    }

    /// The server ignores ranges: take the whole file now, so that it is downloaded only once.
    async fn accept_whole(&self, mut response: Response, wanted: u64) -> Result<Chunk> {
        let (mut size, mut found) = (0, Chunk::default());
        for index in 0.. {
            let chunk = Rc::new(response.body.read(CHUNK as usize).await?);
            self.refuse_page(index, &chunk)?;
            size += chunk.len() as u64;
            if !chunk.is_empty() && !self.client.cache.put(&self.path(index), &chunk).await {
                self.uncached.borrow_mut().insert(index, chunk.clone());
            }
            if index == wanted {
                found = chunk.clone();
            }
            if (chunk.len() as u64) < CHUNK {
                break;
            }
        }
        self.settle_size(size)?;
        Ok(found)
    }

    fn settle_size(&self, size: u64) -> Result<()> {
        let unchanged = self.size.get().is_none_or(|known| known == size);
        ensure!(unchanged, Network, "{} changed while it was loading; load it again", self.name);
        self.size.set(Some(size));
        Ok(())
    }

    /// Development servers answer for a missing file with their front page.
    fn refuse_page(&self, index: u64, data: &[u8]) -> Result<()> {
        match index == 0 && is_html(data) {
            true => Err(error!(NotFound, "{} is an HTML page", self.name)),
            false => Ok(()),
        }
    }
}

pub fn is_html(data: &[u8]) -> bool {
    let starts = |tag: &str| {
        data.trim_ascii_start().get(..tag.len()).is_some_and(|start| start.eq_ignore_ascii_case(tag.as_bytes()))
    };
    starts("<!doctype html") || starts("<html")
}

struct RemoteFile {
    origin: Rc<Origin>,
    size: u64,
    /// Chunks that were announced and not yet asked for.
    expected: RefCell<BTreeSet<u64>>,
    ahead: RefCell<HashMap<u64, Fetch>>,
}

impl RemoteFile {
    async fn chunk(&self, index: u64) -> Result<Chunk> {
        let (client, path) = (&self.origin.client, self.origin.path(index));
        self.expected.borrow_mut().remove(&index);
        let chunk = match client.recall(&path) {
            Some(chunk) => chunk,
            None => self.fetch(index).await?,
        };
        client.remember(path, chunk.clone());
        Ok(chunk)
    }

    async fn fetch(&self, index: u64) -> Result<Chunk> {
        let start = |index| self.origin.clone().chunk(index).boxed_local().shared();
        let mut wanted = self.ahead.borrow_mut().remove(&index).unwrap_or_else(|| start(index));
        while self.ahead.borrow().len() < CHUNKS_AHEAD {
            let Some(next) = self.expected.borrow().range(index..).next().copied() else { break };
            self.expected.borrow_mut().remove(&next);
            self.ahead.borrow_mut().insert(next, start(next));
        }
        // There is no executor to spawn on, so the fetches ahead advance while this one is awaited.
        let mut others: Vec<_> = self.ahead.borrow().values().cloned().map(FutureExt::fuse).collect();
        poll_fn(|context| {
            let outcome = wanted.poll_unpin(context);
            others.iter_mut().for_each(|other| _ = other.poll_unpin(context));
            outcome
        })
        .await
    }
}

#[async_trait(?Send)]
impl File for RemoteFile {
    fn name(&self) -> &str {
        &self.origin.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    async fn read_within(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut data = Vec::with_capacity((range.end - range.start) as usize);
        for index in chunks_of(&range) {
            let start = index * CHUNK;
            let part = range.start.saturating_sub(start) as usize..(range.end - start).min(CHUNK) as usize;
            data.extend(&self.chunk(index).await?[part]);
        }
        Ok(data)
    }

    fn expect(&self, range: Range<u64>) {
        self.expected.borrow_mut().extend(chunks_of(&range));
    }

    async fn forget(&self) {
        self.origin.client.cache.remove(&self.origin.folder).await;
    }
}

fn chunks_of(range: &Range<u64>) -> Range<u64> {
    if range.is_empty() { 0..0 } else { range.start / CHUNK..range.end.div_ceil(CHUNK) }
}
